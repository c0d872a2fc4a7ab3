{{ config(tags=['reporting']) }}

select dimension, series, verdict, daily_count, r_squared, recall_30, alarms_per_year, ran_at
from {{ source('monitoring', 'backtests') }}
where ran_at = (select max(ran_at) from {{ source('monitoring', 'backtests') }})
