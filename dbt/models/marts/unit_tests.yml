unit_tests:
  - name: counts_the_window_and_keeps_the_rest_of_its_month
    model: daily_totals
    overrides:
      macros:
        is_incremental: true
        first_day: toDate('2026-03-02')
        last_day: toDate('2026-03-03')
    given:
      - input: ref('stg_transaction_groups')
        format: sql
        rows: |
          select * from values('day Date32, dimension String, series String, transaction_type String, transaction_count UInt64',
            ('2026-03-02', 'partner', 'A', 'card', 1), ('2026-03-02', 'partner', 'A', 'cash', 1),
            ('2026-03-02', 'partner', 'B', 'card', 1), ('2026-03-02', 'brand', 'Shop', '(none)', 3))
      - input: this
        format: sql
        rows: |
          select *, cast(map(), 'Map(String, UInt64)') as type_counts, '' as mapping_id, now64(6, 'UTC') as built_at
          from values('day Date, dimension String, series String, transaction_count UInt64',
            ('2026-02-28', 'partner', 'A', 6), ('2026-03-01', 'partner', 'A', 7), ('2026-03-03', 'partner', 'A', 8))
    expect:
      rows:
        - {day: 2026-03-01, dimension: partner, series: A, transaction_count: 7}
        - {day: 2026-03-02, dimension: partner, series: A, transaction_count: 2}
        - {day: 2026-03-02, dimension: partner, series: B, transaction_count: 1}
        - {day: 2026-03-02, dimension: brand, series: Shop, transaction_count: 3}
        - {day: 2026-03-02, dimension: built, series: "", transaction_count: 0}
        - {day: 2026-03-03, dimension: built, series: "", transaction_count: 0}

  - name: a_partner_has_zeros_from_its_first_day_on
    model: daily_transaction_counts
    given: &totals
      - input: ref('daily_totals')
        format: sql
        rows: |
          select * from values(
            'day Date, dimension String, series String, transaction_count UInt64, type_counts Map(String, UInt64)',
            ('2026-03-01', 'partner', 'A', 5, map('card', 5)), ('2026-03-03', 'partner', 'A', 3, map('card', 1, 'cash', 2)),
            ('2026-03-02', 'partner', 'B', 4, map('card', 4)), ('2026-03-02', 'brand', 'Shop', 4, map()),
            ('2026-03-03', 'built', '', 0, map()))
    expect:
      rows:
        - {day: 2026-03-01, partner: A, transaction_count: 5}
        - {day: 2026-03-02, partner: A, transaction_count: 0}
        - {day: 2026-03-03, partner: A, transaction_count: 3}
        - {day: 2026-03-02, partner: B, transaction_count: 4}
        - {day: 2026-03-03, partner: B, transaction_count: 0}

  - name: a_brand_has_zeros_from_its_first_day_on
    model: daily_brand_counts
    given: *totals
    expect:
      rows:
        - {day: 2026-03-02, brand: Shop, transaction_count: 4}
        - {day: 2026-03-03, brand: Shop, transaction_count: 0}

  - name: a_type_has_zeros_from_its_first_day_on
    model: daily_transaction_types
    given: *totals
    expect:
      rows:
        - {day: 2026-03-01, partner: A, transaction_type: card, transaction_count: 5}
        - {day: 2026-03-02, partner: A, transaction_type: card, transaction_count: 0}
        - {day: 2026-03-03, partner: A, transaction_type: card, transaction_count: 1}
        - {day: 2026-03-03, partner: A, transaction_type: cash, transaction_count: 2}
        - {day: 2026-03-02, partner: B, transaction_type: card, transaction_count: 4}
        - {day: 2026-03-03, partner: B, transaction_type: card, transaction_count: 0}
