{# A map from each name to its count, over the rows that meet a condition. sumMap on each row takes twice as long. #}
{% macro counts_by(name, count, condition) -%}
  arrayReduce(
      'sumMap',
      [groupArrayIf(cast({{ name }}, 'String'), {{ condition }})],
      [groupArrayIf({{ count }}, {{ condition }})]
  )
{%- endmacro %}
