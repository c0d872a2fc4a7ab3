{{ config(
    tags=['intraday'],
    materialized='incremental',
    incremental_strategy='insert_overwrite',
    partition_by='day',
    order_by=['partner', 'period_start'],
) }}

select
    toDate(period_start, '{{ run_input("timezone") }}') as day,
    period_start,
    cast(partner, 'LowCardinality(String)') as partner,
    sum(buckets.transaction_count) as transaction_count,
    cast(
        {{ counts_by('status', 'buckets.transaction_count', 'status' in source_mapping()) }},
        'Map(LowCardinality(String), UInt64)'
    ) as status_counts
from {{ ref('stg_transaction_buckets') }}(
    since = '{{ run_input("intraday_since") }}', until = '{{ run_input("intraday_until") }}'
) as buckets
group by period_start, buckets.partner
