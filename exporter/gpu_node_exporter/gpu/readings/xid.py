"""Xid events. `gpu.xid_listener` hears them, and `gpu.collectors` counts them."""

from __future__ import annotations

from gpu_node_exporter.gpu.device import Device
from gpu_node_exporter.gpu.readings import gpu_metric

ERRORS = gpu_metric(
    "gpu_xid_errors_total",
    "Xid events since the exporter started. A series appears with its first event.",
    "xid",
    "severity",
)
LAST_SEEN = gpu_metric(
    "gpu_xid_last_timestamp_seconds",
    "When this Xid was last seen. Alert on this: increase() misses a series' first event.",
    "xid",
    "severity",
)
LISTENING = gpu_metric("gpu_xid_listening", "1 if this GPU's Xid events are being heard.")


def read(gpu: Device) -> None:
    gpu.now.add(LISTENING, gpu.now.report.notes.get("listening"))
