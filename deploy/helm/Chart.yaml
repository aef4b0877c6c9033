apiVersion: v2
name: gpu-node-exporter
description: Prometheus exporter for NVIDIA GPU nodes, with alerts and Grafana dashboards
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
keywords: [gpu, nvidia, prometheus, monitoring]
