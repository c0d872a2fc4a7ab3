{{ config(tags=['reporting']) }}

select dimension, series, day, part, transactions
from {{ source('monitoring', 'scores') }}
array join mapKeys(components) as part, mapValues(components) as transactions
where monitor = 'forecast' and grain = 'day'
