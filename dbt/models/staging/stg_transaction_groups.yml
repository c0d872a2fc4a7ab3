models:
  - name: stg_transaction_groups
    description: The source's rows on the days of this run, counted and under tallywatch's names.
    columns:
      - name: day
        description: '{{ doc("day") }}'
      - name: dimension
        description: "`partner` or `brand`."
      - name: series
        description: The partner's or brand's name; `(none)` when NULL or blank.
      - name: transaction_type
        description: '{{ doc("transaction_type") }} Brands are not split by type.'
      - name: transaction_count
        description: '{{ doc("transaction_count") }}'

unit_tests:
  - name: maps_the_window_and_names_null_and_blank
    model: stg_transaction_groups
    overrides:
      macros:
        source_mapping: {day: d, partner: type, type: series, brand: series}
        first_day: toDate('2026-03-01')
        last_day: toDate('2026-03-01')
    given:
      - input: source('payments', 'transactions')
        format: sql
        rows: |
          select * from values('d Date, type Nullable(String), series Nullable(Int8)',
            ('2026-03-01', 'Bank A', 1), ('2026-03-01', 'Bank A', 1), ('2026-03-01', NULL, NULL),
            ('2026-03-01', ' ', 1), ('2026-03-02', 'Bank A', 1))
    expect:
      rows:
        - {dimension: partner, series: Bank A, transaction_type: "1", transaction_count: 2}
        - {dimension: partner, series: (none), transaction_type: (none), transaction_count: 1}
        - {dimension: partner, series: (none), transaction_type: "1", transaction_count: 1}
        - {dimension: brand, series: "1", transaction_type: (none), transaction_count: 3}
        - {dimension: brand, series: (none), transaction_type: (none), transaction_count: 1}
