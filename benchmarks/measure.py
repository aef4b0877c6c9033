"""What the exporter benchmarks share: scraping as Prometheus does, and a process tree's cost."""

from __future__ import annotations

import gzip
import http.client
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

MIB = 2**20
PROMETHEUS_HEADERS = {
    "Accept": "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5",
    "Accept-Encoding": "gzip",
    "X-Prometheus-Scrape-Timeout-Seconds": "10",
}


class Client:
    """One kept-alive connection to a port on loopback."""

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)

    def scrape(self) -> str:
        self._connection.request("GET", "/metrics", headers=PROMETHEUS_HEADERS)
        reply = self._connection.getresponse()
        body = reply.read()
        if reply.status != 200:
            raise OSError(f"HTTP {reply.status}: {body[:200]!r}")
        return (gzip.decompress(body) if reply.getheader("content-encoding") else body).decode()

    def close(self) -> None:
        self._connection.close()


def series_in(text: str) -> int:
    return sum(not line.startswith("#") for line in text.splitlines())


def tree(*pids: int) -> list[psutil.Process]:
    roots = [psutil.Process(pid) for pid in pids]
    return [process for root in roots for process in (root, *root.children(recursive=True))]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """From each process's CPU clock, which has nanoseconds and counts threads that have ended."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


class Memory(NamedTuple):
    """In MiB. PSS falls when other programs map the same files; `alone` is the PSS without them."""

    pss: float
    alone: float


def memory(processes: Iterable[psutil.Process]) -> Memory:
    pss = anonymous = 0
    files: dict[tuple[str, ...], int] = {}
    mapping: tuple[str, ...] = ()
    resident = 0
    for process in processes:
        for line in Path(f"/proc/{process.pid}/smaps").read_text().splitlines():
            key, *rest = line.split()
            if not key.endswith(":"):
                mapping = tuple(rest[1:4])  # The offset, the device and the inode.
            elif key == "Rss:":
                resident = int(rest[0])
            elif key == "Pss:":
                pss += int(rest[0])
            elif key == "Anonymous:":
                anonymous += int(rest[0])
                files[mapping] = max(files.get(mapping, 0), resident - int(rest[0]))
    return Memory(pss / 1024, (anonymous + sum(files.values())) / 1024)
