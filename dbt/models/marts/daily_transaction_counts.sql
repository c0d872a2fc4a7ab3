with counted as (
    select day, series as partner, transaction_count
    from {{ ref('daily_totals') }}
    where dimension = 'partner'
)

{{ with_zero_days('counted', ['partner']) }}
