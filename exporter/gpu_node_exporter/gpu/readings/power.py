"""Power, energy and clocks."""

from __future__ import annotations

from gpu_node_exporter.gpu.readings import Reading, call, field, first, gpu_metric

_WATTS = (0, 10_000)

POWER = gpu_metric(
    "gpu_power_watts", "Board power; a mean over one second on most newer cards.", bounds=_WATTS
)
LIMIT = gpu_metric("gpu_power_limit_watts", "The power limit that is enforced.", bounds=_WATTS)
ENERGY = gpu_metric(
    "gpu_energy_joules_total", "Energy used since the driver was loaded.", bounds=(0, 1e13)
)
CLOCK = gpu_metric("gpu_clock_hertz", "Current clock speed.", "clock", bounds=(0, 50e9))

millijoules = first(field(83), call("nvmlDeviceGetTotalEnergyConsumption"))

READINGS = (
    Reading(POWER, call("nvmlDeviceGetPowerUsage"), per=1000),
    Reading(LIMIT, first(field(190), call("nvmlDeviceGetEnforcedPowerLimit")), per=1000),
    Reading(ENERGY, millijoules, per=1000),
    *(
        Reading(CLOCK, call("nvmlDeviceGetClockInfo", number), (clock,), times=1e6)
        for number, clock in enumerate(("graphics", "sm", "memory", "video"))
    ),
)
