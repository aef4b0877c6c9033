"""A fleet's series for benchmarks.fleet: recorded from the real exporter, then multiplied.

The past goes in through remote write. The present is served for Prometheus to scrape.
"""

from __future__ import annotations

import gzip
import http.server
import struct
import time
import urllib.request
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tests.host.fake_host import ACTIVE_PORT, FakeHost
from tests.support.exporter import Exporter

JOB = "gpu-node-exporter"
# Stands for the node's name in the labels that differ from node to node. It is as long as a name,
# so it can be replaced within encoded messages.
ANY_NODE = "node-XXXXX"
_PER_NODE = ("uuid", "serial", "pod", "slurm_job")
_RECORDED_SCRAPES = 16
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Labels = Mapping[str, str]


def node_name(number: int) -> str:
    return f"node-{number:05}"


def target_labels(node: str) -> dict[str, str]:
    return {"job": JOB, "instance": node, "node": node}


def profile_of(node: str) -> str:
    """One node in a hundred is failing, and one in ten is idle."""
    return "failing" if node.endswith("01") else "h100-idle" if node.endswith("2") else "h100"


class Series(NamedTuple):
    name: str
    labels: Labels
    recorded: Sequence[float]

    def value(self, tick: int, interval: int) -> float:
        """Gauges repeat the recording. Counters go on rising as they did in it."""
        laps, index = divmod(tick, len(self.recorded) - 1)
        if not self.name.endswith(("_total", "_bucket", "_sum", "_count")):
            return self.recorded[index]
        first, last = self.recorded[0], self.recorded[-1]
        return first + interval * (laps * (last - first) + self.recorded[index] - first)


def record(profile: str, folder: Path) -> list[Series]:
    """What the exporter serves, once a second, on a host with eight InfiniBand ports."""
    folder.mkdir()
    host = FakeHost(folder)
    for port in range(8):
        host.add_port(f"mlx5_{port}", ACTIVE_PORT)
    values: dict[tuple[str, tuple[tuple[str, str], ...]], list[float]] = {}
    with Exporter(folder, f"--demo={profile}", *host.flags) as exporter:
        exporter.scrape_until(lambda metrics: metrics.select("gpu_sm_active_ratio"))
        for second in range(_RECORDED_SCRAPES):
            host.set_cpu(user=200_000 + 180 * second, idle=1_000_000 + 120 * second)
            for sample in exporter.scrape().samples:
                labels = tuple(
                    (key, f"{text}-{ANY_NODE}" if key in _PER_NODE else text)
                    for key, text in sample.labels.items()
                    if text
                )
                values.setdefault((sample.name, labels), []).append(sample.value)
            time.sleep(1)
    return [Series(name, dict(labels), v) for (name, labels), v in values.items() if len(v) > 1]


# Remote write is encoded here, not by a library, so that a node's message can be made once and
# then copied: the other way would take hours for hundreds of millions of samples.
def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def encode(labels: Labels, points: Iterable[tuple[float, float]]) -> bytes:
    """One series of a WriteRequest, from its (seconds, value) pairs."""
    pairs = (_field(1, k.encode()) + _field(2, v.encode()) for k, v in sorted(labels.items()))
    samples = (struct.pack("<BdB", 9, v, 16) + _varint(round(t * 1000)) for t, v in points)
    return _field(1, b"".join([*(_field(1, p) for p in pairs), *(_field(2, s) for s in samples)]))


def remote_write(url: str, message: bytes) -> None:
    # Snappy's format allows one literal that holds everything.
    body = _varint(len(message)) + struct.pack("<BI", 0xFC, len(message) - 1) + message
    request = urllib.request.Request(f"{url}/api/v1/write", body, {"Content-Encoding": "snappy"})
    _DIRECT.open(request, timeout=300).close()


class Fleet:
    """`count` nodes, read every `interval` seconds since `start`."""

    def __init__(self, count: int, interval: int, start: int, folder: Path) -> None:
        self.nodes = [node_name(number) for number in range(count)]
        self.interval, self.start = interval, start
        self.series = {p: record(p, folder / p) for p in set(map(profile_of, self.nodes))}

    def past(self, ticks: range) -> Iterable[bytes]:
        """A remote write message for each node."""
        messages = {profile: self._message(profile, ticks) for profile in self.series}
        for node in self.nodes:
            yield messages[profile_of(node)].replace(ANY_NODE.encode(), node.encode())

    def _message(self, profile: str, ticks: range) -> bytes:
        return b"".join(
            encode(
                {"__name__": series.name, **series.labels, **target_labels(ANY_NODE)},
                ((self.time_of(tick), series.value(tick, self.interval)) for tick in ticks),
            )
            for series in [*self.series[profile], Series("up", {}, (1, 1))]
        )

    def time_of(self, tick: int) -> int:
        return self.start + tick * self.interval

    def tick_now(self) -> int:
        return int(time.time() - self.start) // self.interval

    def exposition(self, profile: str, tick: int) -> str:
        def line(series: Series) -> str:
            labels = ",".join(f'{key}="{text}"' for key, text in series.labels.items())
            return f"{series.name}{{{labels}}} {series.value(tick, self.interval)}\n"

        return "".join(map(line, self.series[profile]))

    def server(self) -> http.server.HTTPServer:
        """Serves each node's present at /NODE, on loopback."""
        exposition, tick_now = lru_cache(maxsize=8)(self.exposition), self.tick_now

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                node = self.path.lstrip("/")
                text = exposition(profile_of(node), tick_now()).replace(ANY_NODE, node)
                self.send_response(200)
                self.send_header("Content-Type", "text/plain; version=0.0.4")
                self.send_header("Content-Encoding", "gzip")
                self.end_headers()
                self.wfile.write(gzip.compress(text.encode(), 1))

            def log_message(self, *_: object) -> None:
                pass

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 1024

        return Server(("127.0.0.1", 0), Handler)
