groups:
  - name: batchloom
    rules:
      - alert: BatchloomDown
        expr: up{job="batchloom"} == 0 or absent(up{job="batchloom"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A server does not answer scrapes, or none can be found.
      - alert: BatchloomNotReady
        expr: batchloom_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is stuck, has failed or is still loading an op."
      - alert: BatchloomInternalErrors
        # A series appears with its first error, which increase() alone would miss.
        expr: >-
          increase(batchloom_requests_total{status="INTERNAL"}[5m]) > 0
          or (batchloom_requests_total{status="INTERNAL"} unless batchloom_requests_total offset 5m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.op }} failed on {{ $labels.instance }}, whose log has the cause."
      - alert: BatchloomOverloaded
        expr: >-
          sum by (instance) (rate(batchloom_requests_total{status=~"UNAVAILABLE|DEADLINE_EXCEEDED"}[5m]))
          / sum by (instance) (rate(batchloom_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.instance }} are refused or expire."
      - alert: BatchloomShedding
        # Calls that are dropped before they are read never become requests, so the rule above misses them.
        expr: >-
          sum by (instance) (rate(batchloom_shed_calls_total[5m]) + rate(batchloom_expired_calls_total[5m]))
          > 0.05 * (sum by (instance) (rate(batchloom_requests_total[5m])) or 0 * sum by (instance) (batchloom_ready))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read its calls as fast as they arrive."
      - alert: BatchloomReloadFailed
        expr: batchloom_last_reload_ok == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} failed to reload and runs its old settings. Its log has the cause."
