# Eight simulated H100s, and Grafana without a login. Needs Compose 2.24 or later:
#   docker compose -f compose.yaml -f compose.demo.yaml up

# A project of its own, so that simulated series never land in the real Prometheus's volume.
name: gpu-node-exporter-demo

services:
  exporter:
    environment:
      GPU_NODE_EXPORTER_DEMO: ${DEMO_PROFILE:-h100}
    pid: !reset null
    deploy:
      resources:
        reservations: !reset null
    # Docker Desktop's root isn't a shared mount, so it refuses rslave.
    volumes:
      - /:/host:ro

  grafana:
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
