select day, series
from {{ ref('daily_totals') }}
where {{ in_window() }} and dimension = 'partner' and arraySum(mapValues(type_counts)) != transaction_count
