"""Every collector: its name, where its code is, and whether it is on by default."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Literal, NamedTuple


class Entry(NamedTuple):
    """A collector. `source` says how it is built:

    - `host`: the first module's `create(settings)` returns it.
    - `driver`: the modules hold readings that the NVML worker takes.
    - `joined`: the first module's `create(settings, driver)` returns it; it combines what the
      worker read with what the host knows.
    """

    source: Literal["host", "driver", "joined"]
    modules: tuple[str, ...]
    help: str
    default: bool = True

    def load(self) -> list[ModuleType]:
        return [importlib.import_module(f"gpu_node_exporter.{name}") for name in self.modules]


def _driver(modules: str, help: str, default: bool = True) -> Entry:
    return Entry("driver", tuple(f"gpu.readings.{m}" for m in modules.split()), help, default)


def _host(module: str, help: str, default: bool = True) -> Entry:
    return Entry("host", (module,), help, default)


def _joined(module: str, help: str, default: bool = True) -> Entry:
    return Entry("joined", (module,), help, default)


COLLECTORS: dict[str, Entry] = {
    "gpu": _driver("memory load heat power", "GPU state, memory, load, heat, power and clocks"),
    "utilization": _driver("activity", "utilization between scrapes, and peaks"),
    "efficiency": _driver("efficiency", "SM, tensor, DRAM and PCIe activity (Hopper and newer)"),
    "health": _driver("health throttle", "ECC, row remapping, recovery action and throttling"),
    "xid": _driver("xid", "Xid events"),
    "pcie": _driver("pcie", "PCIe generation, width and replays"),
    "nvlink": _driver("nvlink fabric", "NVLink state, traffic and errors per GPU; fabric state"),
    "nvlink-links": _driver("nvlink_links", "NVLink figures for each link", default=False),
    "mig": _driver("mig", "MIG inventory, and memory per instance"),
    "mig-pipes": _driver("mig_pipes", "engine and FP pipe activity per MIG instance", False),
    "pci-bus": _host("host.pci_bus", "NVIDIA GPUs on the PCI bus"),
    "workloads": _joined("workloads.usage", "GPU use by pod, Slurm job or user"),
    "processes": _joined("workloads.processes", "GPU use by process", default=False),
    "allocations": _joined("workloads.allocations", "GPUs that the kubelet gave to pods"),
    "cpu": _host("host.cpu", "CPU time, utilization and load"),
    "cpu-cores": _host("host.cpu_cores", "CPU time for each core", default=False),
    "memory": _host("host.memory", "memory, swap and OOM kills"),
    "filesystem": _host("host.filesystem", "filesystem bytes and inodes"),
    "disk": _host("host.disk", "disk I/O"),
    "network": _host("host.network", "network traffic, errors and drops"),
    "infiniband": _host("host.infiniband", "InfiniBand and RoCE ports"),
    "pressure": _host("host.pressure", "pressure stall times"),
    "training": _host("training.collector", "step times that training jobs leave in a folder"),
}

DEFAULT_COLLECTORS = frozenset(name for name, entry in COLLECTORS.items() if entry.default)
