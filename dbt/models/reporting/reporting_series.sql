{{ config(tags=['reporting']) }}

with scores as (
    select * from {{ source('monitoring', 'scores') }} where grain = 'day'
),

last_judged as (
    select coalesce(maxOrNullIf(day, status in ('ok', 'breach')), max(day)) from scores
)

select
    dimension,
    series,
    day,
    multiIf(
        countIf(scores.status = 'breach') > 0, 'breach',
        countIf(scores.status = 'ok') > 0, 'ok',
        min(scores.status)
    ) as status,
    anyIf(observed, monitor = 'forecast') as transaction_count,
    arrayStringConcat(arraySort(groupArrayIf(monitor || ': ' || reason, reason != '')), ' ') as reasons
from scores
where day = (select * from last_judged)
group by dimension, series, day
