models:
  - name: stg_transaction_buckets
    description: >
      The source's rows as they are now, counted by five minutes. It takes the span to read as parameters:
      `stg_transaction_buckets(since = '2026-07-14 10:00:00', until = '2026-07-14 11:00:00')`, in UTC.
    columns:
      - name: period_start
        description: '{{ doc("period_start") }}'
      - name: partner
        description: '{{ doc("partner") }}'
      - name: status
        description: The transactions' status; `(none)` when NULL, blank or not mapped.
      - name: transaction_count
        description: '{{ doc("transaction_count") }}'
