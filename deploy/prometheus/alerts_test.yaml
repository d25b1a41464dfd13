rule_files: [alerts.yaml]
tests:
  - name: a healthy system with small blips raises nothing
    interval: 1m
    input_series:
      - series: up{job="runtally", pod="a"}
        values: 1x60
      - series: up{job="other"}
        values: 0x60
      - series: runtally_outbox_oldest_seconds
        values: 1x10 200 1x49
      - series: runtally_outbox_events
        values: 50x60
      - series: runtally_outbox_refused_total
        values: 3x60
      - series: runtally_usage_rejected_total
        values: 3x60
      - series: runtally_takeovers_total
        values: 0x20 2x40
      - series: runtally_runs_ended_total{status="failed"}
        values: 0+1x60
      - series: runtally_runs_ended_total{status="completed"}
        values: 0+9x60
      - series: runtally_rpcs_total{method="StartRun", status="OK"}
        values: 0+100x60
      - series: runtally_rpcs_total{method="StartRun", status="INTERNAL"}
        values: 0+1x60
      - series: runtally_rpcs_total{method="StartRun", status="RESOURCE_EXHAUSTED"}
        values: 0x10 1x50
      - series: runtally_rpc_seconds_bucket{method="GetRun", le="1.0"}
        values: 0+99x60
      - series: runtally_rpc_seconds_bucket{method="GetRun", le="2.5"}
        values: 0+100x60
      - series: runtally_rpc_seconds_bucket{method="GetRun", le="+Inf"}
        values: 0+100x60
      - series: runtally_cost_usd_total{model="m"}
        values: 0+1x60
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 1h
        exp_samples: []

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - series: up{job="runtally", pod="a"}
        values: 0x60
      - series: runtally_outbox_oldest_seconds
        values: 0+60x60
      - series: runtally_outbox_events
        values: 0+1000x60
      - series: runtally_outbox_refused_total
        values: 0x25 1x35
      - series: runtally_usage_rejected_total
        values: 0x25 1x35
      - series: runtally_takeovers_total
        values: 0+1x60
      - series: runtally_runs_ended_total{status="failed"}
        values: 0+9x60
      - series: runtally_runs_ended_total{status="completed"}
        values: 0+1x60
      - series: runtally_rpcs_total{method="StartRun", status="OK"}
        values: 0+100x60
      - series: runtally_rpcs_total{method="StartRun", status="INTERNAL"}
        values: 0+20x60
      - series: runtally_rpcs_total{method="StartRun", status="RESOURCE_EXHAUSTED"}
        values: 0+1x60
      - series: runtally_rpc_seconds_bucket{method="GetRun", le="1.0"}
        values: 0+50x60
      - series: runtally_rpc_seconds_bucket{method="GetRun", le="2.5"}
        values: 0+100x60
      - series: runtally_rpc_seconds_bucket{method="GetRun", le="+Inf"}
        values: 0+100x60
      - series: runtally_cost_usd_total{model="m"}
        values: 0+10x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="RuntallyReplicaDown"}', value: 1}
          - {labels: '{alertname="RuntallyOutboxStalled"}', value: 1}
          - {labels: '{alertname="RuntallyOutboxDeep"}', value: 1}
          - {labels: '{alertname="RuntallyEventsRefused"}', value: 1}
          - {labels: '{alertname="RuntallyUsageRejected"}', value: 1}
          - {labels: '{alertname="RuntallyFrequentTakeovers"}', value: 1}
          - {labels: '{alertname="RuntallyRunsFailing"}', value: 1}
          - {labels: '{alertname="RuntallyQueueFull"}', value: 1}
          - {labels: '{alertname="RuntallyRpcErrors"}', value: 1}
          - {labels: '{alertname="RuntallySlowReads"}', value: 1}
          - {labels: '{alertname="RuntallyHighSpend"}', value: 1}
