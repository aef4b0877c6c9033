apiVersion: 1
providers:
  - name: gpu-node-exporter
    folder: GPU
    type: file
    options:
      path: /etc/grafana/dashboards
