with counted as (
    select day, series as brand, transaction_count
    from {{ ref('daily_totals') }}
    where dimension = 'brand'
)

{{ with_zero_days('counted', ['brand']) }}
