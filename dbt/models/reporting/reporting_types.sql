{{ config(tags=['reporting']) }}

select dimension, series, day, transaction_type, type_count as transaction_count
from {{ ref('daily_totals') }}
array join mapKeys(type_counts) as transaction_type, mapValues(type_counts) as type_count
