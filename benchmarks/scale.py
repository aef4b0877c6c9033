"""Time and memory on a node ten times the size, with simulated GPUs and a made-up /proc.

It exits with 1 if either grows by more than the size does.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import Client, cpu_seconds, memory, series_in, tree
from tests.host.fake_host import FakeHost
from tests.support.exporter import Exporter
from tests.support.simulated import Node

SCRAPES = 30
PROCESSES_PER_GPU = 25
_NOISE = 1.2


class Result(NamedTuple):
    series: float
    exporter_cpu_ms: float
    worker_cpu_ms: float
    latency_ms: float
    memory_mib: float


def _build(folder: Path, size: int) -> tuple[FakeHost, Node]:
    host, node = FakeHost(folder), Node(folder, count=8 * size)
    volumes = [(f"/data/{n}", "xfs", f"/dev/vol{n}") for n in range(100 * size - 1)]
    host.set_mounts([("/", "ext4", "/dev/root"), *volumes])
    host.set_interfaces({f"eth{n}": n for n in range(100 * size)})
    for gpu in range(8 * size):
        pids = range(1000 + gpu * PROCESSES_PER_GPU, 1000 + (gpu + 1) * PROCESSES_PER_GPU)
        node.set_gpu(gpu, processes=[{"pid": p, "memory_mib": 500, "utilization": 3} for p in pids])
        for pid in pids:
            job = f"/system.slice/slurmstepd.scope/job_{gpu * 3 + pid % 3}"
            host.write(f"proc/{pid}/cgroup", f"0::{job}\n")
            host.write(f"proc/{pid}/status", f"Uid:\t{os.getuid()}\n")
            host.write(f"proc/{pid}/stat", f"{pid} (python) S {'0 ' * 30}")
    return host, node


def measure(size: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        host, node = _build(Path(folder), size)
        with (
            Exporter(folder, "--demo", node.path, *host.flags) as exporter,
            closing(Client(exporter.port)) as client,
        ):
            metrics = exporter.scrape_until(
                lambda m: len(m.select("gpu_sm_active_ratio")) == 8 * size
            )
            if not all(s.value for s in metrics.select("gpu_exporter_collector_success")):
                raise SystemExit(f"a collector failed:\n{exporter.log}")
            client.scrape()
            processes = tree(exporter.process.pid)
            before, latencies = [cpu_seconds([process]) for process in processes], []
            for _ in range(SCRAPES):
                time.sleep(0.5)
                started = time.perf_counter()
                text = client.scrape()
                latencies.append(time.perf_counter() - started)
            own, worker = (
                (cpu_seconds([process]) - start) / SCRAPES * 1000
                for process, start in zip(processes, before, strict=True)
            )
            latency = statistics.median(latencies) * 1000
            return Result(series_in(text), own, worker, latency, memory(processes).alone)


def main() -> int:
    small, large = measure(1), measure(10)
    print("1x is 8 GPUs, 200 processes, 100 mounts and 100 interfaces. CPU is per scrape, and the")
    print(f"worker's includes the simulator.\n\n{'':<18}{'1x':>9}{'10x':>9}{'growth':>8}")
    for name, one, ten in zip(Result._fields, small, large, strict=True):
        print(f"{name:<18}{one:>9.1f}{ten:>9.1f}{ten / one:>8.1f}")
    return int(any(ten > 10 * _NOISE * one for one, ten in zip(small, large, strict=True)))


if __name__ == "__main__":
    sys.exit(main())
