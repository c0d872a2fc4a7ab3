sources:
  - name: payments
    schema: "{{ env_var('TALLYWATCH_DBT_SOURCE_DATABASE', 'tallywatch') }}"
    quoting: {schema: true, identifier: true}
    tables:
      - name: transactions
        identifier: "{{ env_var('TALLYWATCH_DBT_SOURCE_TABLE', 'loaded_transactions') }}"
        description: The table named in tallywatch.yaml, or the one that `tallywatch load` fills. It is only ever read.
