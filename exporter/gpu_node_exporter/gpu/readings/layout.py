"""The MIG devices that the kubelet's device ids can name."""

from __future__ import annotations

from gpu_node_exporter.gpu.device import Device
from gpu_node_exporter.gpu.instances import instances


def read(gpu: Device) -> None:
    gpu.now.report.notes["layout"] = {i.uuid: i.gpu_instance for i in instances(gpu)}
