# docs/runbook.md says what to do about each alert.
groups:
  - name: runtally
    rules:
      - alert: RuntallyReplicaDown
        expr: up{job=~"runtally.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica does not answer its status port.
      - alert: RuntallyOutboxStalled
        expr: max(runtally_outbox_oldest_seconds) > 120
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Events are not reaching accounting, so runs cannot end.
      - alert: RuntallyOutboxDeep
        expr: max(runtally_outbox_events) > 10000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Accounting is not keeping up with the executors.
      - alert: RuntallyEventsRefused
        expr: sum(increase(runtally_outbox_refused_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Accounting refused an executor's events, so some totals are incomplete.
      - alert: RuntallyUsageRejected
        expr: sum(increase(runtally_usage_rejected_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Malformed usage was left out, so some totals are lower bounds.
      - alert: RuntallyFrequentTakeovers
        expr: sum(increase(runtally_takeovers_total[15m])) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Executors keep losing their runs.
      - alert: RuntallyRunsFailing
        expr: >-
          sum(increase(runtally_runs_ended_total{status="failed"}[30m]))
            > 5 + sum(increase(runtally_runs_ended_total[30m])) / 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most runs are failing.
      - alert: RuntallyQueueFull
        expr: >-
          sum(rate(runtally_rpcs_total{method="StartRun", status="RESOURCE_EXHAUSTED"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: New runs are being turned away.
      - alert: RuntallyRpcErrors
        expr: >-
          sum by (method) (rate(runtally_rpcs_total{status=~"INTERNAL|UNAVAILABLE"}[5m]))
            > 0.05 * sum by (method) (rate(runtally_rpcs_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of calls to a method fail on the server.
      - alert: RuntallySlowReads
        expr: >-
          histogram_quantile(0.95, sum by (method, le) (
            rate(runtally_rpc_seconds_bucket{method=~"GetRun|GetRunUsage|(Batch)?CheckBudget"}[5m])
          )) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Reads that runs wait for take over a second.
      - alert: RuntallyHighSpend
        expr: sum(increase(runtally_cost_usd_total[1h])) > 100
        labels: {severity: warning}
        annotations:
          summary: Over $100 was spent in the last hour.
