{{ config(tags=['reporting']) }}

select
    incident_id,
    dimension,
    series,
    cause,
    severity,
    indexOf(['critical', 'serious', 'minor'], severity) as severity_rank,
    state,
    opened_on,
    resolved_on,
    observed,
    expected,
    round(affected) as transactions_affected
from {{ source('monitoring', 'incidents') }}
