{# Replaces the adapter's, because a model's own `engine` is fixed when the project is parsed, without a server. #}
{% macro engine_clause() %}
  engine = {{ run_input('engine_prefix') }}MergeTree()
{% endmacro %}
