sources:
  - name: monitoring
    description: What tallywatch's Python writes. The reporting views only read it.
    schema: "{{ env_var('TALLYWATCH_DBT_DATABASE', 'tallywatch') }}"
    quoting: {schema: true}
    tables:
      - name: scores
      - name: incidents
      - name: backtests
