"""Opens GPUs and takes the readings of the chosen collectors, in the worker."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from types import ModuleType

from gpu_node_exporter.errors import describe
from gpu_node_exporter.gpu.codes import NvmlError
from gpu_node_exporter.gpu.device import Device, Pass
from gpu_node_exporter.gpu.instances import mig_enabled
from gpu_node_exporter.gpu.nvml import Nvml
from gpu_node_exporter.gpu.protocol import Fault, Identity, Report, Setup, Unselected
from gpu_node_exporter.gpu.xid_listener import XidListener
from gpu_node_exporter.registry import COLLECTORS

_ARCHITECTURES = {
    2: "kepler",
    3: "maxwell",
    4: "pascal",
    5: "volta",
    6: "turing",
    7: "ampere",
    8: "ada",
    9: "hopper",
    10: "blackwell",
    13: "rubin",
}


def _modules(collectors: frozenset[str]) -> list[tuple[str, ModuleType]]:
    modules = [
        (name, module)
        for name, entry in COLLECTORS.items()
        if name in collectors and entry.source == "driver"
        for module in entry.load()
    ]
    # Collectors that join in the host's knowledge are fed by one module here.
    feeds = {"workloads": "processes", "processes": "processes", "allocations": "layout"}
    for feed, name in {feeds[n]: n for n in reversed(feeds) if n in collectors}.items():
        modules.append((name, importlib.import_module(f"{__package__}.readings.{feed}")))
    return modules


def _steps(
    collectors: frozenset[str], full: bool
) -> Iterator[tuple[str, Callable[[Device], None]]]:
    """What a read does, each step with the collector that it is for."""
    for name, module in _modules(collectors):
        if full:
            yield from ((name, reading.take) for reading in getattr(module, "READINGS", ()))
        for hook in ("read", "drain") if full else ("drain",):
            if hasattr(module, hook):
                yield name, getattr(module, hook)


class Reader:
    def __init__(self, nvml: Nvml, setup: Setup, send: Callable[[object], None]) -> None:
        self._nvml = nvml
        self._setup = setup
        self._send = send
        self._steps = {full: list(_steps(setup.collectors, full)) for full in (True, False)}
        self._devices: dict[int, tuple[Device, Identity]] = {}
        listens = setup.listen_for_xids and "xid" in setup.collectors
        self._listener = XidListener(nvml, send) if listens else None

    def read(self, index: int, full: bool) -> Report | Fault | Unselected:
        current = Pass(index, full, self._send if self._setup.trace else None)
        try:
            if index not in self._devices and not self._open(index, current):
                return Unselected(index)
            gpu, identity = self._devices[index]
            gpu.begin(current)
            if self._listener:
                current.collector = "xid"
                current.report.notes["listening"] = self._listener.watch(gpu, identity)
            current.answered = False  # Only readings show that the GPU is alive.
            self._take_readings(gpu)
        except NvmlError as error:
            return Fault(index, error.code)
        if current.last_error is not None and not current.answered:
            # A lost GPU can also show as an unknown error on every call.
            return Fault(index, current.last_error)
        return current.report

    def _take_readings(self, gpu: Device) -> None:
        current = gpu.now
        current.collector = "gpu"
        mig_enabled(gpu)  # A change of mode changes what is supported, so it is read first.
        for name, step in self._steps[current.full]:
            current.collector = name
            try:
                step(gpu)
            except NvmlError:
                raise
            except Exception as error:
                current.report.errors[name] = describe(error)

    def _open(self, index: int, current: Pass) -> bool:
        handle = self._nvml.call("nvmlDeviceGetHandleByIndex", index)
        uuid = self._nvml.text("nvmlDeviceGetUUID", handle)
        chosen = self._setup.gpus
        if chosen is not None and str(index) not in chosen and uuid not in chosen:
            return False
        self._send(Identity(index, uuid))
        gpu = Device(self._nvml, handle, current)
        pci, minor = gpu.ask("nvmlDeviceGetPciInfo"), gpu.ask("nvmlDeviceGetMinorNumber")
        identity = Identity(
            index,
            uuid,
            name=gpu.text("nvmlDeviceGetName") or "",
            pci_bus_id="" if pci is None else _bus_id(pci),
            minor="" if minor is None else str(minor),
            architecture=_ARCHITECTURES.get(gpu.ask("nvmlDeviceGetArchitecture"), ""),
            serial=gpu.text("nvmlDeviceGetSerial") or "",
            vbios=gpu.text("nvmlDeviceGetVbiosVersion") or "",
        )
        current.report.errors.clear()
        current.last_error = None
        self._devices[index] = gpu, identity
        self._send(identity)
        return True


def _bus_id(pci: object) -> str:
    # pynvml's own attribute access decodes strictly.
    raw: bytes = type(pci).__dict__["busId"].__get__(pci)
    return raw.decode(errors="backslashreplace")
