# promtool test rules config/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a proxy goes down, and so does another job
    interval: 1m
    input_series:
      - series: 'up{job="pgwlm",instance="a"}'
        values: 1 1 0x5
      - series: 'up{job="other",instance="b"}'
        values: 0x7
    alert_rule_test:
      - {alertname: PgwlmDown, eval_time: 2m, exp_alerts: []}
      - alertname: PgwlmDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: pgwlm, instance: a}
            exp_annotations:
              summary: "pgwlm at a does not answer"

  - name: the control connection drops briefly, then for good
    interval: 1m
    input_series:
      - series: 'pgwlm_control_connection_up{job="pgwlm",instance="a"}'
        values: 1 0 0 1 0x5
    alert_rule_test:
      - {alertname: PgwlmControlConnectionDown, eval_time: 2m, exp_alerts: []}
      - alertname: PgwlmControlConnectionDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: pgwlm, instance: a}
            exp_annotations:
              summary: "pgwlm cannot watch PostgreSQL, so rules on locks, CPU and disk are off"

  - name: a wait grows in a working queue and in a paused one
    interval: 1m
    input_series:
      - series: 'pgwlm_queue_oldest_wait_seconds{job="pgwlm",instance="a",queue="adhoc"}'
        values: 0+60x10
      - series: 'pgwlm_queue_oldest_wait_seconds{job="pgwlm",instance="a",queue="etl"}'
        values: 0+60x10
      - series: 'pgwlm_queue_paused{job="pgwlm",instance="a",queue="adhoc"}'
        values: 0x10
      - series: 'pgwlm_queue_paused{job="pgwlm",instance="a",queue="etl"}'
        values: 1x10
    alert_rule_test:
      - {alertname: PgwlmQueueStuck, eval_time: 5m, exp_alerts: []}
      - alertname: PgwlmQueueStuck
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, instance: a, queue: adhoc}
            exp_annotations:
              summary: "A statement has waited over 5 minutes in queue adhoc"

  - name: 10% wait long in one queue, and 1% in another
    interval: 1m
    input_series:
      - series: 'pgwlm_queue_wait_seconds_bucket{job="pgwlm",instance="a",queue="adhoc",le="30.0"}'
        values: 0+90x25
      - series: 'pgwlm_queue_wait_seconds_bucket{job="pgwlm",instance="a",queue="adhoc",le="60.0"}'
        values: 0+100x25
      - series: 'pgwlm_queue_wait_seconds_bucket{job="pgwlm",instance="a",queue="adhoc",le="+Inf"}'
        values: 0+100x25
      - series: 'pgwlm_queue_wait_seconds_bucket{job="pgwlm",instance="a",queue="bi",le="30.0"}'
        values: 0+99x25
      - series: 'pgwlm_queue_wait_seconds_bucket{job="pgwlm",instance="a",queue="bi",le="60.0"}'
        values: 0+100x25
      - series: 'pgwlm_queue_wait_seconds_bucket{job="pgwlm",instance="a",queue="bi",le="+Inf"}'
        values: 0+100x25
    alert_rule_test:
      - {alertname: PgwlmQueueWaitsLong, eval_time: 10m, exp_alerts: []}
      - alertname: PgwlmQueueWaitsLong
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, queue: adhoc}
            exp_annotations:
              summary: "Over 5% of statements in queue adhoc wait longer than 30 s"

  - name: a pause is forgotten
    interval: 1m
    input_series:
      - series: 'pgwlm_queue_paused{job="pgwlm",instance="a",queue="etl"}'
        values: 1x40
      - series: 'pgwlm_queue_paused{job="pgwlm",instance="a",queue="bi"}'
        values: 0x40
    alert_rule_test:
      - {alertname: PgwlmQueuePaused, eval_time: 20m, exp_alerts: []}
      - alertname: PgwlmQueuePaused
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, instance: a, queue: etl}
            exp_annotations:
              summary: "Queue etl has been paused for 30 minutes"

  - name: aborts are many in one queue, a small share in another, and few in a third
    interval: 1m
    input_series:
      - series: 'pgwlm_queries_total{job="pgwlm",instance="a",queue="adhoc",outcome="aborted"}'
        values: 0+5x20
      - series: 'pgwlm_queries_total{job="pgwlm",instance="a",queue="adhoc",outcome="completed"}'
        values: 0+20x20
      - series: 'pgwlm_queries_total{job="pgwlm",instance="a",queue="bi",outcome="aborted"}'
        values: 0+5x20
      - series: 'pgwlm_queries_total{job="pgwlm",instance="a",queue="bi",outcome="completed"}'
        values: 0+1000x20
      - series: 'pgwlm_queries_total{job="pgwlm",instance="a",queue="etl",outcome="aborted"}'
        values: 0+0.5x20
      - series: 'pgwlm_queries_total{job="pgwlm",instance="a",queue="etl",outcome="completed"}'
        values: 0+1x20
    alert_rule_test:
      - {alertname: PgwlmManyStatementsStopped, eval_time: 4m, exp_alerts: []}
      - alertname: PgwlmManyStatementsStopped
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, queue: adhoc}
            exp_annotations:
              summary: "Over 5% of statements in queue adhoc are aborted or refused"

  - name: statements keep going unmeasured in one queue, and once in another
    interval: 1m
    input_series:
      - series: 'pgwlm_unmeasured_queries_total{job="pgwlm",instance="a",queue="adhoc"}'
        values: 0+1x25
      - series: 'pgwlm_unmeasured_queries_total{job="pgwlm",instance="a",queue="bi"}'
        values: 0 1x24
    alert_rule_test:
      - {alertname: PgwlmRulesCannotMeasure, eval_time: 10m, exp_alerts: []}
      - alertname: PgwlmRulesCannotMeasure
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, instance: a, queue: adhoc}
            exp_annotations:
              summary: "Rules in queue adhoc lack a metric that they need"

  - name: logins fail often for one reason, and now and then for another
    interval: 1m
    input_series:
      - series: 'pgwlm_refused_logins_total{job="pgwlm",instance="a",reason="unreachable"}'
        values: 0+30x20
      - series: 'pgwlm_refused_logins_total{job="pgwlm",instance="a",reason="server"}'
        values: 0+1x20
    alert_rule_test:
      - {alertname: PgwlmLoginsRefused, eval_time: 8m, exp_alerts: []}
      - alertname: PgwlmLoginsRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, instance: a, reason: unreachable}
            exp_annotations:
              summary: "Logins keep being refused: unreachable"

  - name: a standby is promoted, and the old primary is stopped later
    interval: 1m
    input_series:
      - series: 'pgwlm_other_primaries{job="pgwlm",instance="a"}'
        values: 0 1 1 0
    alert_rule_test:
      - alertname: PgwlmTwoPrimaries
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, job: pgwlm, instance: a}
            exp_annotations:
              summary: "Two of the upstream's hosts run as primaries, so writes may be lost"
      - {alertname: PgwlmTwoPrimaries, eval_time: 3m, exp_alerts: []}

  - name: a bad file is mended at once, and later is not
    interval: 1m
    input_series:
      - series: 'pgwlm_config_last_reload_successful{job="pgwlm",instance="a"}'
        values: 1 0 0 1 0x10
    alert_rule_test:
      - {alertname: PgwlmReloadFailed, eval_time: 6m, exp_alerts: []}
      - alertname: PgwlmReloadFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, instance: a}
            exp_annotations:
              summary: "The last reload was refused, and an older configuration is in force"

  - name: a proxy is cut off, and another missed a reload
    interval: 1m
    input_series:
      - series: 'pgwlm_fleet_cut_off{job="pgwlm",instance="a"}'
        values: 1x12
      - series: 'pgwlm_fleet_differing_policies{job="pgwlm",instance="b"}'
        values: 2x12
    alert_rule_test:
      - {alertname: PgwlmFleetCutOff, eval_time: 1m, exp_alerts: []}
      - {alertname: PgwlmFleetPoliciesDiffer, eval_time: 5m, exp_alerts: []}
      - alertname: PgwlmFleetCutOff
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, instance: a}
            exp_annotations:
              summary: "pgwlm at a can't reach its fleet, so limits may be exceeded"
      - alertname: PgwlmFleetPoliciesDiffer
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, instance: b}
            exp_annotations:
              summary: "pgwlm at b has another policy than the rest of its fleet"

  - name: history is lost once
    interval: 1m
    input_series:
      - series: 'pgwlm_history_lost_total{job="pgwlm",instance="a"}'
        values: 0 0 40x20
    alert_rule_test:
      - {alertname: PgwlmHistoryLost, eval_time: 15m, exp_alerts: []}
      - alertname: PgwlmHistoryLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, instance: a}
            exp_annotations:
              summary: "Records are missing from the system tables"

  - name: the proxy and another program each fill a core
    interval: 1m
    input_series:
      - series: 'pgwlm_build_info{job="pgwlm",instance="a"}'
        values: 1x20
      - series: 'process_cpu_seconds_total{job="pgwlm",instance="a"}'
        values: 0+57x20
      - series: 'process_cpu_seconds_total{job="other",instance="b"}'
        values: 0+57x20
    alert_rule_test:
      - {alertname: PgwlmCpuSaturated, eval_time: 10m, exp_alerts: []}
      - alertname: PgwlmCpuSaturated
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, instance: a}
            exp_annotations:
              summary: "pgwlm at a uses nearly all of its one core"

  - name: open files grow towards the limit
    interval: 1m
    input_series:
      - series: 'pgwlm_build_info{job="pgwlm",instance="a"}'
        values: 1x20
      - series: 'process_open_fds{job="pgwlm",instance="a"}'
        values: 100+100x8 900x10
      - series: 'process_max_fds{job="pgwlm",instance="a"}'
        values: 1024x20
    alert_rule_test:
      - {alertname: PgwlmFileLimitNear, eval_time: 10m, exp_alerts: []}
      - alertname: PgwlmFileLimitNear
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, job: pgwlm, instance: a}
            exp_annotations:
              summary: "pgwlm at a is near its limit of open files"
