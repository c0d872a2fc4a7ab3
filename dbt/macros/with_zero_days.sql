{#
  The counts in the CTE `counted`, with a 0 for each day without rows, from each series' first day to the last day built.
  It is a union and not a join, so that join_use_nulls cannot change the result.
#}
{% macro with_zero_days(counted, series_columns) %}
{% set series = series_columns | join(', ') %}
select day, {{ series }}, sum(transaction_count) as transaction_count
from (
    select day, {{ series }}, transaction_count from {{ counted }}
    union all
    select toDate(day_number) as day, {{ series }}, 0 as transaction_count
    from (select {{ series }}, min(day) as first_day from {{ counted }} group by {{ series }})
    array join range(
        toUInt32(first_day),
        toUInt32(assumeNotNull((select max(day) from {{ ref('daily_totals') }} where dimension = 'built'))) + 1
    ) as day_number
)
group by day, {{ series }}
{% endmacro %}
