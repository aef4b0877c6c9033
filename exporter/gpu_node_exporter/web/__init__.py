"""The HTTP side: /metrics, the status page, the probes, TLS and authentication."""
