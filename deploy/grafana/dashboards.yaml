apiVersion: 1
providers:
  - name: batchloom
    type: file
    options: {path: /etc/grafana/dashboards}
