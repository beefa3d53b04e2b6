rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="batchloom", instance="well"}', values: 1x20}
      - {series: 'up{job="batchloom", instance="ill"}', values: 1x10 0x9}
      - {series: 'batchloom_ready{instance="well"}', values: 0 1x19}
      - {series: 'batchloom_ready{instance="ill"}', values: 1x10 0x9}
      - {series: 'batchloom_requests_total{instance="well", op="top_k", status="OK"}', values: 0+100x20}
      - {series: 'batchloom_requests_total{instance="well", op="top_k", status="UNAVAILABLE"}', values: 0+1x20}
      - {series: 'batchloom_requests_total{instance="ill", op="top_k", status="OK"}', values: 0+100x20}
      - {series: 'batchloom_requests_total{instance="ill", op="top_k", status="UNAVAILABLE"}', values: 0+10x20}
      - {series: 'batchloom_requests_total{instance="ill", op="top_k", status="INTERNAL"}', values: _x12 1x8}
      - {series: 'batchloom_shed_calls_total{instance="well"}', values: 0+1x20}
      - {series: 'batchloom_expired_calls_total{instance="well"}', values: 0+1x20}
      - {series: 'batchloom_shed_calls_total{instance="ill"}', values: 0+4x20}
      - {series: 'batchloom_expired_calls_total{instance="ill"}', values: 0+4x20}
      - {series: 'batchloom_last_reload_ok{instance="well"}', values: 1x8 0 0 1x9}
      - {series: 'batchloom_last_reload_ok{instance="ill"}', values: 1x10 0x9}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="BatchloomDown", instance="ill"}', value: 1}
          - {labels: '{alertname="BatchloomNotReady", instance="ill"}', value: 1}
          - {labels: '{alertname="BatchloomInternalErrors", instance="ill"}', value: 1}
          - {labels: '{alertname="BatchloomOverloaded", instance="ill"}', value: 1}
          - {labels: '{alertname="BatchloomShedding", instance="ill"}', value: 1}
          - {labels: '{alertname="BatchloomReloadFailed", instance="ill"}', value: 1}
