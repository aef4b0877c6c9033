"""Why clocks are held down, now and over time."""

from __future__ import annotations

from gpu_node_exporter.gpu.device import Device
from gpu_node_exporter.gpu.readings import call, constant, first, gpu_metric

ACTIVE = gpu_metric("gpu_throttle_active", "1 while this reason holds clocks down.", "reason")
SECONDS = gpu_metric(
    "gpu_throttle_seconds_total",
    "Time that this reason held clocks down. Before driver 575 heat has one reason, `thermal`.",
    "reason",
    bounds=(0, 1e9),
)

REASON_BITS = {
    "idle": 0x1,
    "application_clocks": 0x2,
    "power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "power_brake": 0x80,
}

_current = first(
    call("nvmlDeviceGetCurrentClocksEventReasons"),
    call("nvmlDeviceGetCurrentClocksThrottleReasons"),
)
_supported = first(
    constant("nvmlDeviceGetSupportedClocksEventReasons"),
    constant("nvmlDeviceGetSupportedClocksThrottleReasons"),
)


def _duration_fields(release: tuple[int, ...]) -> dict[str, int]:
    fields = {"power_cap": 74, "sync_boost": 76}
    if release < (575,):
        return fields | {"thermal": 75}
    # These ids moved in 580.82. On either side, the other range holds power-smoothing settings.
    start = 269 if release >= (580, 82) else 251
    return fields | {"sw_thermal": start, "hw_thermal": start + 1, "power_brake": start + 2}


def read(gpu: Device) -> None:
    mask = _current(gpu)
    if mask is not None and mask >= 2**20:
        gpu.now.reject(ACTIVE, mask)
    elif mask is not None:
        supported = _supported(gpu)
        for reason, bit in REASON_BITS.items():
            if supported is None or (int(supported) | int(mask)) & bit:
                gpu.now.add(ACTIVE, int(int(mask) & bit != 0), reason)
    for reason, field_id in _duration_fields(gpu.nvml.release).items():
        if (nanoseconds := gpu.field(field_id)) is not None:
            gpu.now.add(SECONDS, nanoseconds / 1e9, reason)
