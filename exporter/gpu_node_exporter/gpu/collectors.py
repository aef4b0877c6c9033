"""The collectors that serve what the worker read."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator

from gpu_node_exporter.catalogue import specs_of
from gpu_node_exporter.collector import Collector, Incomplete, Scrape
from gpu_node_exporter.gpu import state_metrics, status, xid_codes
from gpu_node_exporter.gpu.activity_totals import ActivityTotals
from gpu_node_exporter.gpu.board import DriverState
from gpu_node_exporter.gpu.protocol import Identity, Report, Row, XidEvent
from gpu_node_exporter.gpu.readings import xid
from gpu_node_exporter.gpu.supervisor import Supervisor
from gpu_node_exporter.metrics import Sample

log = logging.getLogger(__name__)

_HIGHEST_XID = 999  # Also what the driver reports for an unknown one.


def gpu_labels(identity: Identity) -> dict[str, str]:
    return {"gpu": str(identity.gpu), "uuid": identity.uuid}


def raise_if_incomplete(state: DriverState, collector: str) -> None:
    """A GPU that is down doesn't count: `gpu_up` says that."""
    if state.status not in (status.OK, status.RELEASED):
        raise Incomplete(status.DRIVER_CAUSES[state.status], logged=True)
    if not state.complete:
        cause = "The driver did not answer for every GPU in time."
        raise Incomplete(cause, logged=collector != "gpu")
    for gpu in state.gpus:
        if gpu.report and collector in gpu.report.errors:
            raise Incomplete(f"GPU {gpu.identity.gpu}: {gpu.report.errors[collector]}")


class ReadingsCollector(Collector):
    """Serves the rows that the worker took for one collector."""

    inline = checked = True

    def __init__(self, name: str, driver: Supervisor) -> None:
        self._name = name
        self._driver = driver
        self._specs = {spec.name: spec for spec in specs_of(name)}
        self._last: dict[int, tuple[str, list[Row], list[Sample]]] = {}

    def collect(self, scrape: Scrape) -> Iterator[Sample]:
        state = self._driver.read(scrape)
        yield from self._own_samples(state)
        for identity, _, report in state.gpus:
            if report and (rows := report.rows.get(self._name)):
                yield from self._samples(identity, rows)
        raise_if_incomplete(state, self._name)
        if state.not_found and self._name == "gpu":
            raise Incomplete(f"--gpus names {', '.join(state.not_found)}, which the driver lacks.")

    def _samples(self, identity: Identity, rows: list[Row]) -> list[Sample]:
        """Most readings come out as they did last time, and their samples needn't be made again."""
        uuid, old_rows, old = self._last.get(identity.gpu, ("", [], []))
        if uuid == identity.uuid and rows == old_rows:
            return old
        labels = gpu_labels(identity)
        if uuid == identity.uuid and len(rows) == len(old_rows):
            pairs = zip(rows, old_rows, old, strict=True)
            samples = [
                same if row == was else self._sample(labels, row) for row, was, same in pairs
            ]
        else:
            samples = [self._sample(labels, row) for row in rows]
        self._last[identity.gpu] = identity.uuid, rows, samples
        return samples

    def _sample(self, labels: dict[str, str], row: Row) -> Sample:
        name, extra, value = row
        spec = self._specs[name]
        if extra:
            labels = labels | dict(zip(spec.labels[2:], extra, strict=True))
        return Sample(spec, labels, float(value))

    def _own_samples(self, state: DriverState) -> Iterator[Sample]:
        """What the exporter itself knows."""
        return iter(())


class _StateCollector(ReadingsCollector):
    def _own_samples(self, state: DriverState) -> Iterator[Sample]:
        return state_metrics.samples(state)


class _ActivityCollector(ReadingsCollector):
    def __init__(self, name: str, driver: Supervisor) -> None:
        super().__init__(name, driver)
        self._totals: dict[str, ActivityTotals] = {}
        self._lock = threading.Lock()
        driver.report_listeners.append(self._add)

    def _add(self, identity: Identity, report: Report) -> None:
        if "activity" in report.notes:
            with self._lock:
                if identity.uuid not in self._totals:
                    self._totals[identity.uuid] = ActivityTotals()
                self._totals[identity.uuid].add(report.notes["activity"])

    def _own_samples(self, state: DriverState) -> Iterator[Sample]:
        samples: list[Sample] = []
        with self._lock:
            for identity, _, report in state.gpus:
                if report and "activity" in report.notes:
                    totals = self._totals[identity.uuid]
                    samples += totals.samples(gpu_labels(identity), report.notes["activity"])
        return iter(samples)


class _XidCollector(ReadingsCollector):
    """Its counts stay while the GPU or the driver is down, which is when they matter most."""

    def __init__(self, name: str, driver: Supervisor) -> None:
        super().__init__(name, driver)
        self._seen: dict[tuple[str, int], tuple[int, XidEvent]] = {}
        driver.xid_listeners.append(self._add)

    def _add(self, event: XidEvent) -> None:
        key = (event.uuid, min(event.code, _HIGHEST_XID))
        count, last = self._seen.get(key, (0, None))
        self._seen[key] = (count + 1, event)
        if last is None or event.timestamp - last.timestamp > 60:
            meaning = xid_codes.look_up(event.code).meaning
            log.warning("GPU %d (%s): Xid %d: %s", event.gpu, event.uuid, event.code, meaning)

    def _own_samples(self, state: DriverState) -> Iterator[Sample]:
        indexes = {gpu.identity.uuid: gpu.identity.gpu for gpu in state.gpus}
        for (uuid, code), (count, last) in self._seen.copy().items():
            severity = xid_codes.look_up(code).severity
            labels = (str(indexes.get(uuid, last.gpu)), uuid, str(code), severity)
            yield xid.ERRORS.sample(count, *labels)
            yield xid.LAST_SEEN.sample(last.timestamp, *labels)


def driver_collector(name: str, driver: Supervisor) -> Collector:
    special = {"gpu": _StateCollector, "utilization": _ActivityCollector, "xid": _XidCollector}
    return special.get(name, ReadingsCollector)(name, driver)
