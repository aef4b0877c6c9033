"""Registration with the NVSwitch fabric, without which CUDA won't start on such a node."""

from __future__ import annotations

import ctypes
from typing import Any

from gpu_node_exporter.gpu.device import Device
from gpu_node_exporter.gpu.readings import gpu_metric

STATE = gpu_metric("gpu_fabric_state", "1 for the state of the fabric registration.", "state")
HEALTHY = gpu_metric(
    "gpu_fabric_healthy", "1 if the registration succeeded and the driver sees no fabric fault."
)

_STATES = {1: "not_started", 2: "in_progress", 3: "completed"}
_UNHEALTHY_SUMMARIES = (2, 3)
# The symbol, pynvml's struct and its version constant, newest first.
_WAYS = (
    ("nvmlDeviceGetGpuFabricInfoV", "c_nvmlGpuFabricInfo_v3_t", "nvmlGpuFabricInfo_v3"),
    ("nvmlDeviceGetGpuFabricInfoV", "c_nvmlGpuFabricInfo_v2_t", "nvmlGpuFabricInfo_v2"),
    ("nvmlDeviceGetGpuFabricInfo", "c_nvmlGpuFabricInfo_t", None),
)


def _query(gpu: Device, symbol: str, struct: str, version: str | None) -> Any:
    info = getattr(gpu.nvml.binding, struct)()
    if version:
        info.version = getattr(gpu.nvml.binding, version)
    gpu.nvml.call(symbol, gpu.handle, ctypes.byref(info))
    return info


def read(gpu: Device) -> None:
    for symbol, struct, version in _WAYS:
        if not hasattr(gpu.nvml.binding, struct):
            continue
        info = gpu.attempt((symbol, struct), _query, gpu, symbol, struct, version)
        if info is None:
            continue
        # The state is one byte in C, though pynvml declares four.
        if state := _STATES.get(info.state & 0xFF):
            gpu.now.add(STATE, 1, state)
        if state == "completed":
            faulty = info.status or getattr(info, "healthSummary", 0) in _UNHEALTHY_SUMMARIES
            gpu.now.add(HEALTHY, int(not faulty))
        return
