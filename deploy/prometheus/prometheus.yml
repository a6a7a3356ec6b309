global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: narrowcast
    static_configs:
      - targets: ["narrowcast:8002"]
