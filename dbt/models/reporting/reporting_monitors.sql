{{ config(tags=['reporting']) }}

with scores as (
    select * from {{ source('monitoring', 'scores') }} where grain = 'day'
)

select
    monitor,
    day as last_day,
    today() - last_day as days_ago,
    countIf(status in ('ok', 'breach')) as judged,
    countIf(status = 'breach') as breached,
    count() - judged as not_judged
from scores
where (monitor, day) in (
    select monitor, coalesce(maxOrNullIf(day, status in ('ok', 'breach')), max(day)) from scores group by monitor
)
group by monitor, day
