"""Memory errors and their repair, the driver's advice, and the performance state."""

from __future__ import annotations

from gpu_node_exporter.gpu.device import Device
from gpu_node_exporter.gpu.readings import (
    COUNT,
    FLAG,
    Reading,
    Source,
    call,
    field,
    first,
    gpu_metric,
)

_ROWS = (0, 1_000_000)

ECC = gpu_metric(
    "gpu_ecc_errors_total", "Memory errors since the driver was loaded.", "type", bounds=COUNT
)
REMAPPED = gpu_metric(
    "gpu_remapped_rows_total", "Memory rows replaced, by kind of error.", "type", bounds=_ROWS
)
REMAP_PENDING = gpu_metric(
    "gpu_row_remap_pending", "1 if a row waits for a GPU reset to be replaced.", bounds=FLAG
)
REMAP_FAILED = gpu_metric("gpu_row_remap_failed", "1 if replacing a row has failed.", bounds=FLAG)
RETIRED = gpu_metric(
    "gpu_retired_pages_total",
    "Memory pages taken out of use, by kind of error (before Ampere).",
    "type",
    bounds=_ROWS,
)
RETIRED_PENDING = gpu_metric(
    "gpu_retired_pages_pending", "1 if a page waits for a GPU reset to be retired.", bounds=FLAG
)
RECOVERY = gpu_metric(
    "gpu_recovery_action", "1 for the action that the driver recommends (from 565).", "action"
)
PERFORMANCE_STATE = gpu_metric(
    "gpu_performance_state", "P-state, from 0 (fastest) to 15.", bounds=(0, 15)
)
LICENSED = gpu_metric("gpu_vgpu_licensed", "1 if this vGPU guest holds a license.", bounds=FLAG)

_RECOVERY_FIELD = 230
_RECOVERY_ACTIONS = dict(
    enumerate(
        (
            "none",
            "gpu_reset",
            "node_reboot",
            "drain_p2p",
            "drain_and_reset",
            "recover_imex",
            "bus_reset",
            "system_reboot",
        )
    )
)
_UNKNOWN_PERFORMANCE_STATE = 32
_VGPU_GUEST = 2


def _ecc(field_id: int, error_type: int) -> Source:
    direct = call("nvmlDeviceGetTotalEccErrors", error_type, 0)
    batched = first(field(field_id), direct)
    # Before driver 565 the fields disagree with nvidia-smi.
    return lambda gpu: batched(gpu) if gpu.nvml.release >= (565,) else direct(gpu)


def _remap(position: int) -> Source:
    return first(field(142 + position), call("nvmlDeviceGetRemappedRows", part=position))


def _performance_state(gpu: Device) -> float | None:
    state: float | None = gpu.ask("nvmlDeviceGetPerformanceState")
    return None if state == _UNKNOWN_PERFORMANCE_STATE else state


def _licensed(gpu: Device) -> float | None:
    if gpu.constant("nvmlDeviceGetVirtualizationMode") != _VGPU_GUEST:
        return None
    grid = gpu.ask("nvmlDeviceGetGridLicensableFeatures")
    if grid is None or not grid.isGridLicenseSupported:
        return None
    return any(f.featureState for f in grid.gridLicensableFeatures[: grid.licensableFeaturesCount])


READINGS = (
    Reading(ECC, _ecc(3, 0), ("corrected",)),
    Reading(ECC, _ecc(4, 1), ("uncorrected",)),
    Reading(REMAPPED, _remap(0), ("corrected",)),
    Reading(REMAPPED, _remap(1), ("uncorrected",)),
    Reading(REMAP_PENDING, _remap(2)),
    Reading(REMAP_FAILED, _remap(3)),
    Reading(RETIRED, field(29), ("corrected",)),
    Reading(RETIRED, field(30), ("uncorrected",)),
    Reading(RETIRED_PENDING, field(31)),
    Reading(PERFORMANCE_STATE, _performance_state),
    Reading(LICENSED, _licensed),
)


def read(gpu: Device) -> None:
    action = gpu.field(_RECOVERY_FIELD)
    if action is None:
        return
    if 0 <= action < 64:  # NVIDIA keeps adding actions.
        gpu.now.add(RECOVERY, 1, _RECOVERY_ACTIONS.get(int(action), f"unknown_{int(action)}"))
    else:
        gpu.now.reject(RECOVERY, action)
