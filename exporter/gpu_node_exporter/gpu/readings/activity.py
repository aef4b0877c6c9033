"""Utilization and memory between scrapes. The running totals are in `gpu.activity_totals`."""

from __future__ import annotations

import ctypes
import struct
from typing import NamedTuple

from gpu_node_exporter.gpu.codes import Code, NvmlError
from gpu_node_exporter.gpu.device import Device
from gpu_node_exporter.gpu.fields import decode_value
from gpu_node_exporter.gpu.readings import gpu_metric
from gpu_node_exporter.gpu.readings.load import UTILIZATION, gauge_percent
from gpu_node_exporter.gpu.readings.memory import memory_of
from gpu_node_exporter.gpu.sample_buffer import SampleTimeline, Spans
from gpu_node_exporter.metrics import GPU_LABELS, RATIO, MetricSpec

BUSY = gpu_metric(
    "gpu_busy_seconds_total", "Observed time in which a kernel ran, from the driver's samples."
)
OBSERVED = gpu_metric(
    "gpu_observed_seconds_total",
    "Time for which utilization is known. Divide the rate of busy seconds by the rate of this.",
)
HISTOGRAM = MetricSpec(
    "gpu_utilization_samples_ratio",
    "Utilization, with one observation for each 200 ms of observed time.",
    GPU_LABELS,
    histogram=True,
)
PEAK = gpu_metric(
    "gpu_utilization_max_ratio", "Highest utilization sample of the last minute.", bounds=RATIO
)
MEMORY_PEAK = gpu_metric(
    "gpu_memory_used_max_bytes", "Most used memory in the last minute, read every few seconds."
)

_SAMPLE = struct.Struct("=QQ")  # nvmlSample_t
_UNSIGNED_INT, _UNSIGNED_INT_SAMPLE = 1, struct.Struct("=QI4x")  # What it is documented to hold.
_UTILIZATION_SAMPLES = 1
_ROOM = 1024
_buffer = ctypes.create_string_buffer(_ROOM * _SAMPLE.size)


class Activity(NamedTuple):
    """`spans` is None where utilization can't be read at all, as under MIG."""

    spans: Spans | None
    gauge: float | None
    memory_used: int | None


def _samples(gpu: Device) -> list[tuple[int, float]]:
    kind, count = ctypes.c_uint(), ctypes.c_uint(_ROOM)
    arguments = (ctypes.c_ulonglong(0), ctypes.byref(kind), ctypes.byref(count), _buffer)
    try:
        gpu.nvml.direct("nvmlDeviceGetSamples", gpu.handle, _UTILIZATION_SAMPLES, *arguments)
    except NvmlError as error:
        if error.code == Code.NOT_FOUND:
            return []
        raise
    filled = memoryview(_buffer)[: min(count.value, _ROOM) * _SAMPLE.size]
    if kind.value == _UNSIGNED_INT:
        return list(_UNSIGNED_INT_SAMPLE.iter_unpack(filled))
    decoded = (
        (stamp, decode_value(kind.value, bits)) for stamp, bits in _SAMPLE.iter_unpack(filled)
    )
    return [(stamp, value) for stamp, value in decoded if value is not None]


def activity_of(gpu: Device) -> Activity:
    samples = gpu.attempt(("nvmlDeviceGetSamples",), _samples, gpu)
    gauge = gauge_percent(gpu)
    if gauge is not None and not gpu.now.check(UTILIZATION, gauge / 100):
        gauge = None
    spans = gpu.state(SampleTimeline).advance(gpu.now.started, samples, gauge)
    possible = {p: seconds for p, seconds in spans.items() if gpu.now.check(UTILIZATION, p / 100)}
    memory = gpu.once(memory_of)
    known = samples is not None or gauge is not None
    return Activity(possible if known else None, gauge, memory.used if memory else None)


def drain(gpu: Device) -> None:
    gpu.now.report.notes["activity"] = gpu.once(activity_of)
