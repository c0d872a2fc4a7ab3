{% test one_row_per(model, columns) %}
select {{ columns | join(', ') }}
from {{ model }}
where {{ in_window() }}
group by all
having count() > 1
{% endtest %}
