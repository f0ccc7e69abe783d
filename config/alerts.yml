# Prometheus alert rules for pgwlm. docs/monitoring.md says what to do about each.
# After a change: promtool test rules config/alerts.test.yml
groups:
  - name: pgwlm
    rules:
      - alert: PgwlmDown
        expr: up{job="pgwlm"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "pgwlm at {{ $labels.instance }} does not answer"

      - alert: PgwlmControlConnectionDown
        expr: pgwlm_control_connection_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "pgwlm cannot watch PostgreSQL, so rules on locks, CPU and disk are off"

      - alert: PgwlmQueueStuck
        expr: |
          pgwlm_queue_oldest_wait_seconds > 300
          unless on (instance, queue) pgwlm_queue_paused == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A statement has waited over 5 minutes in queue {{ $labels.queue }}"

      - alert: PgwlmQueueWaitsLong
        expr: |
          histogram_quantile(0.95,
            sum by (job, queue, le) (rate(pgwlm_queue_wait_seconds_bucket[5m]))
          ) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of statements in queue {{ $labels.queue }} wait longer than 30 s"

      - alert: PgwlmQueuePaused
        expr: pgwlm_queue_paused == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }} has been paused for 30 minutes"

      - alert: PgwlmManyStatementsStopped
        expr: |
          sum by (job, queue) (increase(pgwlm_queries_total{outcome=~"aborted|refused"}[10m])) > 10
          and
          sum by (job, queue) (rate(pgwlm_queries_total{outcome=~"aborted|refused"}[10m]))
            / sum by (job, queue) (rate(pgwlm_queries_total[10m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of statements in queue {{ $labels.queue }} are aborted or refused"

      - alert: PgwlmRulesCannotMeasure
        expr: increase(pgwlm_unmeasured_queries_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Rules in queue {{ $labels.queue }} lack a metric that they need"

      - alert: PgwlmLoginsRefused
        expr: rate(pgwlm_refused_logins_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Logins keep being refused: {{ $labels.reason }}"

      - alert: PgwlmTwoPrimaries
        expr: pgwlm_other_primaries > 0
        labels: {severity: critical}
        annotations:
          summary: "Two of the upstream's hosts run as primaries, so writes may be lost"

      - alert: PgwlmReloadFailed
        expr: pgwlm_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The last reload was refused, and an older configuration is in force"

      - alert: PgwlmHistoryLost
        expr: increase(pgwlm_history_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Records are missing from the system tables"

      - alert: PgwlmFleetCutOff
        expr: pgwlm_fleet_cut_off == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "pgwlm at {{ $labels.instance }} can't reach its fleet, so limits may be exceeded"

      - alert: PgwlmFleetPoliciesDiffer
        expr: pgwlm_fleet_differing_policies > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "pgwlm at {{ $labels.instance }} has another policy than the rest of its fleet"

      # The proxy is one event loop, so one core is all that it can use.
      - alert: PgwlmCpuSaturated
        expr: rate(process_cpu_seconds_total[5m]) > 0.85 and on (job, instance) pgwlm_build_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "pgwlm at {{ $labels.instance }} uses nearly all of its one core"

      - alert: PgwlmFileLimitNear
        expr: process_open_fds / process_max_fds > 0.8 and on (job, instance) pgwlm_build_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "pgwlm at {{ $labels.instance }} is near its limit of open files"
