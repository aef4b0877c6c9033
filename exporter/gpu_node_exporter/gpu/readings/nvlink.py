"""NVLink, summed for each GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gpu_node_exporter.gpu.device import Device
from gpu_node_exporter.gpu.readings import COUNT, gpu_metric
from gpu_node_exporter.metrics import MetricSpec

LINKS = gpu_metric("gpu_nvlinks", "NVLinks that are up, down or sleeping.", "state", bounds=(0, 64))
TRANSMIT = gpu_metric("gpu_nvlink_transmit_bytes_total", "Data sent on all links.", bounds=COUNT)
RECEIVE = gpu_metric("gpu_nvlink_receive_bytes_total", "Data received on all links.", bounds=COUNT)
ERRORS = gpu_metric(
    "gpu_nvlink_errors_total",
    "Errors on all links. The types depend on the generation.",
    "type",
    bounds=COUNT,
)

#: Fields for each direction: payload in KiB, and Blackwell's count in bytes.
TRANSMIT_FIELDS = (138, 202)
RECEIVE_FIELDS = (139, 204)

_COUNT_FIELD = 91
_STATE_FIELD = 165
_ALL_LINKS = 0xFFFFFFFF
_STATES = {0: "down", 1: "up", 2: "sleeping", 3: "up"}
_HOPPER_ERRORS = {"replay": 161, "recovery": 162, "crc": 163}
_BLACKWELL_ERRORS = {
    "receive": 208,
    "integrity": 211,
    "discard": 212,
    "recovery_failed": 214,
    "recovery": 215,
    "symbol": 221,
}
_OLDER_TOTALS = {"replay": 52, "recovery": 59, "crc": 38}
_BLACKWELL = 10


class _History:
    def __init__(self) -> None:
        self.links = 0
        self.states: list[str | None] = []
        self.counts: dict[int, dict[int, float]] = {}


def link_states(gpu: Device) -> list[str | None]:
    """Each link's state, or None where it can't be read."""
    history = gpu.state(_History)
    count = gpu.field(_COUNT_FIELD)
    if count is None or not gpu.now.check(LINKS, count):
        return []
    history.links = max(history.links, int(count))
    values = per_link(gpu, _STATE_FIELD, history.links)
    states = [
        _STATES.get(gpu.ask("nvmlDeviceGetNvLinkState", link) if value is None else int(value))
        for link, value in enumerate(values)
    ]
    if states.count("down") < history.states.count("down"):
        gpu.forget()  # A link refuses its counters while it is down.
    history.states = states
    return states


def per_link(gpu: Device, field_id: int, links: int) -> list[float | None]:
    return gpu.fields(_scoped(field_id, links))


@functools.cache
def _scoped(field_id: int, links: int) -> tuple[tuple[int, int], ...]:
    return tuple((field_id, link) for link in range(links))


def error_fields(gpu: Device) -> dict[str, int]:
    architecture = gpu.constant("nvmlDeviceGetArchitecture") or 0
    return _BLACKWELL_ERRORS if _BLACKWELL <= architecture < 100 else _HOPPER_ERRORS


def _total(gpu: Device, spec: MetricSpec, field_id: int, links: Sequence[object]) -> float | None:
    # A link that stops answering keeps its last count, or the sum would look like a reset.
    counts = gpu.state(_History).counts.setdefault(field_id, {})
    fresh = {
        link: value
        for link, value in enumerate(per_link(gpu, field_id, len(links)))
        if value is not None and (not value or gpu.now.check(spec, value))
    }
    counts.update(fresh)
    return sum(counts.values()) if fresh else None


def read(gpu: Device) -> None:
    states = gpu.once(link_states)
    if not any(states):
        return
    for state in ("up", "down", "sleeping"):
        gpu.now.add(LINKS, states.count(state), state)
    for spec, (kibibytes, per_link_bytes) in (
        (TRANSMIT, TRANSMIT_FIELDS),
        (RECEIVE, RECEIVE_FIELDS),
    ):
        if (total := gpu.field(kibibytes, _ALL_LINKS)) is not None:
            gpu.now.add(spec, total * 1024)
        elif gpu.refuses("field", kibibytes, _ALL_LINKS):
            gpu.now.add(spec, _total(gpu, spec, per_link_bytes, states))
    for kind, field_id in error_fields(gpu).items():
        total = _total(gpu, ERRORS, field_id, states)
        if total is None and kind in _OLDER_TOTALS and gpu.refuses("field", field_id, 0):
            total = gpu.field(_OLDER_TOTALS[kind])
        gpu.now.add(ERRORS, total, kind)
