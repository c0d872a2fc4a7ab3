# `tallywatch metabase` builds these views. The daily run leaves them out, since they hold no rows of their own.
models:
  - name: reporting_monitors
    description: One row per monitor, for the last day on which it judged anything, or else the last that it scored.
    columns:
      - &monitor {name: monitor, description: The monitor's name.}
      - {name: last_day, description: That day.}
      - {name: days_ago, description: "By the server's clock: 1, or 2 before the morning's run, plus any delivery lag."}
      - {name: judged, description: The series that it found normal or in breach.}
      - {name: breached, description: Those in breach.}
      - {name: not_judged, description: "Those that it skipped, or is still learning."}

  - name: reporting_incidents
    description: One row per incident.
    columns:
      - {name: incident_id, description: What `tallywatch feedback` takes.}
      - &dimension {name: dimension, description: "What the series is, such as `partner`, `platform` or `brand`."}
      - &series {name: series, description: The series' name; `*` for the platform.}
      - {name: cause, description: "Such as `drop`, `spike` or `mix`."}
      - {name: severity, description: "`critical`, `serious` or `minor`."}
      - {name: severity_rank, description: 1 for the worst.}
      - {name: state, description: "`open`, or how it ended."}
      - {name: opened_on, description: Its first day.}
      - {name: resolved_on, description: The first day that is not part of it.}
      - &observed {name: observed, description: What the monitor measured.}
      - &expected {name: expected, description: What the monitor expected.}
      - {name: transactions_affected, description: "Missing, extra, failed or unusual, over all its days."}

  - name: reporting_series
    description: One row per series, for the last day on which anything was judged, or else the last scored.
    columns:
      - *dimension
      - *series
      - &day {name: day, description: '{{ doc("day") }}'}
      - {name: status, description: "The first of `breach`, `ok`, `learning` and `skipped` that any monitor gave it."}
      - &transaction_count {name: transaction_count, description: '{{ doc("transaction_count") }}'}
      - {name: reasons, description: What each monitor said that did not find it normal.}

  - name: reporting_scores
    description: One row per monitor, series and day or bucket.
    columns:
      - *monitor
      - *dimension
      - *series
      - {name: grain, description: "`day`, or a bucket's length, such as `5min`."}
      - {name: period_start, description: "The start of the day or bucket, in UTC."}
      - *day
      - *observed
      - *expected
      - {name: lower, description: The bottom of the usual range.}
      - {name: upper, description: The top of the usual range.}
      - {name: breach, description: "`observed` where it breached and otherwise NULL, to draw as marks."}
      - {name: status, description: "`ok`, `breach`, `learning` or `skipped`."}
      - {name: reason, description: Why the status is not `ok`.}

  - name: reporting_decomposition
    description: One row per series, day and part of the forecast. A day's parts add up to its count.
    columns:
      - *dimension
      - *series
      - *day
      - {name: part, description: "Such as `trend`, `weekly`, `holiday` or `residual`."}
      - {name: transactions, description: What it adds to the day.}

  - name: reporting_types
    description: One row per partner, day and type that had transactions.
    columns:
      - *dimension
      - *series
      - *day
      - {name: transaction_type, description: '{{ doc("transaction_type") }}'}
      - *transaction_count

  - name: reporting_backtest
    description: One row per series of the last backtest.
    columns:
      - *dimension
      - *series
      - {name: verdict, description: "Such as `good`, `blind` or `noisy`."}
      - {name: daily_count, description: Its mean transactions a day.}
      - {name: r_squared, description: The share of the counts' variance that the forecast explains.}
      - {name: recall_30, description: The share of injected one-day drops of 30% that breached.}
      - {name: alarms_per_year, description: Runs of breaches in the untouched history.}
      - {name: ran_at, description: When the backtest ran.}
