global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - recording.yaml
  - alerts.yaml

scrape_configs:
  # The rules find the exporter by this name.
  - job_name: gpu-node-exporter
    static_configs:
      - targets: ["exporter:9842"]
