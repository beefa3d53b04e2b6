global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: batchloom
    # A service's name resolves to each of its containers, and to none while its profile is off.
    dns_sd_configs:
      - {names: [server, replica], type: A, port: 8501, refresh_interval: 5s}
