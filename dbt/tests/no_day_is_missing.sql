-- A day that was never built would read as an outage of every partner.
select min(day) as first_day, max(day) as last_day, count() as built_days
from {{ ref('daily_totals') }}
where dimension = 'built'
having built_days != last_day - first_day + 1
