"""Time the rules and the Fleet dashboard in a real Prometheus that holds a large fleet.

It backfills the dashboard's default time range, then scrapes the fleet and evaluates the rules
for some minutes. It fails if a rule group takes half its interval or a query takes 2 s.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.fleet_load import JOB, Fleet, encode, remote_write, target_labels
from tests.alerts.lab import GROUPS, RULE_FILES, rule_errors
from tests.dashboards.grafana import View, panels
from tests.support.exporter import Metrics, fetch
from tests.support.programs import eventually
from tests.support.prometheus import Prometheus

GIB = 2**30
QUERY_LIMIT_SECONDS = 2.0
# Prometheus refuses samples that are an hour older than its newest.
SLICE_SECONDS = 1800
REPEATS = 3


def parse_arguments() -> argparse.Namespace:
    def positive(text: str) -> int:
        if not text.isdecimal() or not 0 < int(text) < 100_000:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 99999")
        return int(text)

    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    for flag, default, meaning in (
        ("--nodes", 1000, "8-GPU nodes"),
        ("--interval", 30, "seconds between scrapes, and between evaluations"),
        ("--history", 180, "minutes to backfill, and the dashboard's time range"),
        ("--live", 180, "seconds of scraping to measure"),
        ("--max-memory", 12, "stop if Prometheus holds more GiB than this"),
        ("--max-disk", 15, "stop if its folder holds more GiB than this"),
        ("--max-minutes", 40, "stop after this long"),
    ):
        parser.add_argument(flag, type=positive, default=default, help=f"{meaning} ({default})")
    options = parser.parse_args()
    if options.nodes < 3:
        parser.error("--nodes must be at least 3, for a busy, a failing and an idle one")
    if options.interval > 60:
        parser.error("the rules need an --interval of at most 60")
    if shutil.disk_usage(tempfile.gettempdir()).free < options.max_disk * GIB:
        parser.error(f"{tempfile.gettempdir()} has less than --max-disk free; set TMPDIR")
    return options


def folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.stat(f"{parent}/{name}").st_blocks * 512
            except FileNotFoundError:
                continue  # Prometheus deletes files as it goes.
    return total


@contextmanager
def bounded(server: psutil.Process, folder: Path, options: argparse.Namespace) -> Iterator[None]:
    """End the run, with its clean-up, when it passes a limit."""
    deadline = time.monotonic() + 60 * options.max_minutes

    def check(*_: object) -> None:
        for flag, passed in (
            ("--max-minutes", time.monotonic() > deadline),
            ("--max-memory", server.memory_info().rss > options.max_memory * GIB),
            ("--max-disk", folder_bytes(folder) > options.max_disk * GIB),
        ):
            if passed:
                sys.exit(f"Stopped at {flag}. Raise it, or lower --nodes or --history.")

    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, 3, 3)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def backfill(prometheus: Prometheus, fleet: Fleet) -> None:
    """Write the fleet's past, and its recorded series, until that has caught up with the clock."""
    tick = 0
    while fleet.tick_now() - tick > 1:
        ticks = range(tick, min(tick + SLICE_SECONDS // fleet.interval, fleet.tick_now()))
        for message in fleet.past(ticks):
            remote_write(prometheus.url, message)
        window = {"start": fleet.time_of(ticks[0]), "end": fleet.time_of(ticks[-1])}
        for rule in GROUPS["gpu-node-exporter.fleet"]:
            found = prometheus.api("query_range", query=rule["expr"], step=fleet.interval, **window)
            message = b"".join(recorded(rule["record"], series) for series in found["result"])
            remote_write(prometheus.url, message)
        # A slice of a few ticks takes longer than it lasts, so one short slice is the last.
        if len(ticks) * fleet.interval <= 120:
            break
        tick = ticks.stop
        print(f"Backfilled {tick * fleet.interval // 60} minutes", file=sys.stderr)


def recorded(name: str, series: dict[str, Any]) -> bytes:
    points = ((at, float(value)) for at, value in series["values"])
    return encode(series["metric"] | {"__name__": name}, points)


def go_live(
    prometheus: Prometheus, server: psutil.Process, config: Path, fleet: Fleet, port: int
) -> None:
    targets = [
        {
            "targets": [f"127.0.0.1:{port}"],
            "labels": target_labels(n) | {"__metrics_path__": f"/{n}"},
        }
        for n in fleet.nodes
    ]
    every = f"{fleet.interval}s"
    settings = {
        "global": {"scrape_interval": every, "evaluation_interval": every},
        "rule_files": RULE_FILES,
        "scrape_configs": [{"job_name": JOB, "static_configs": targets}],
    }
    config.write_text(json.dumps(settings))
    server.send_signal(signal.SIGHUP)
    # Each target's first scrape fills its cache, and costs more than the later ones.
    warm = f"count(count_over_time(scrape_duration_seconds[10m]) >= 2) == {len(fleet.nodes)}"
    eventually(lambda: prometheus.query(warm), timeout=600, interval=5)


@contextmanager
def reporting_cpu(title: str, server: psutil.Process) -> Iterator[None]:
    """Say how busy Prometheus was, and how busy the machine was with anything else."""

    def seconds() -> tuple[float, float, float, float]:
        machine = psutil.cpu_times()
        busy = sum(machine) - machine.idle - machine.iowait
        return time.monotonic(), sum(server.cpu_times()[:2]), time.process_time(), busy

    before = seconds()
    yield
    wall, theirs, ours, busy = (b - a for a, b in zip(before, seconds(), strict=True))
    print(
        f"{title}: Prometheus used {theirs / wall:.2f} cores, this benchmark {ours / wall:.2f} and "
        f"other programs {max(0, busy - theirs - ours) / wall:.2f}, of {psutil.cpu_count()}"
    )


def time_rules(prometheus: Prometheus, server: psutil.Process, seconds: int) -> float:
    """Print how long each group takes, and return the longest evaluation."""
    runs: dict[str, dict[str, float]] = {}
    memory = []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for group in prometheus.api("rules")["groups"]:
            runs.setdefault(group["name"], {})[group["lastEvaluation"]] = group["evaluationTime"]
        memory.append(server.memory_info().rss)
        time.sleep(5)
    if errors := rule_errors(prometheus):
        sys.exit(f"Rules failed: {errors}")
    print(f"\n{'Rule group':<44}{'median s':>10}{'longest s':>10}")
    for name, times in runs.items():
        print(f"{name:<44}{statistics.median(times.values()):>10.2f}{max(times.values()):>10.2f}")
    print(f"Resident memory: median {statistics.median(memory) / GIB:.1f} GiB, ", end="")
    print(f"highest {max(memory) / GIB:.1f} GiB")
    return max(max(times.values()) for times in runs.values())


def timed(view: View, target: dict[str, Any]) -> float:
    start = time.perf_counter()
    if not view.run(target):
        sys.exit(f"No data for {target['expr']}")
    return time.perf_counter() - start


def time_panels(open_view: Callable[[], View]) -> float:
    """Print each panel's slowest query, and return the longest run with the rules."""
    print(
        f"\n{'Fleet panel: its slowest query':<44}{'median s':>10}{'longest s':>10}{'no rules':>10}"
    )
    longest = 0.0
    for panel in panels("fleet"):
        view = open_view()
        if not view.values["recorded"]:
            sys.exit("The recorded series don't cover the time range")
        runs = [[timed(view, target) for _ in range(REPEATS)] for target in panel["targets"]]
        median, worst = max(map(statistics.median, runs)), max(map(max, runs))
        view.values["recorded"] = ""
        fallback = max(timed(view, target) for target in panel["targets"])
        print(f"{panel['title']:<44}{median:>10.2f}{worst:>10.2f}{fallback:>10.2f}")
        longest = max(longest, worst)
    return longest


def report_size(prometheus: Prometheus, fleet: Fleet) -> None:
    own = Metrics(fetch(f"{prometheus.url}/metrics"))
    ((_, up),) = prometheus.query("sum(up)")
    ((_, scraped),) = prometheus.query("sum(scrape_samples_scraped)")
    version = prometheus.api("status/buildinfo")["version"]
    print(f"\nPrometheus {version}: {up:.0f} of {len(fleet.nodes)} nodes up, ", end="")
    print(f"{scraped:,.0f} series scraped every {fleet.interval} s, ", end="")
    print(f"{own.value('prometheus_tsdb_head_series'):,.0f} in memory")


def report_disk(data: Path) -> None:
    """Only a block shows what samples take for good. One is cut after three hours of data."""
    blocks = [meta.parent for meta in data.glob("*/meta.json")]
    samples = sum(json.loads((b / "meta.json").read_text())["stats"]["numSamples"] for b in blocks)
    print(f"\nOn disk: {folder_bytes(data) / GIB:.1f} GiB with the write-ahead log", end="")
    size = sum(map(folder_bytes, blocks))
    print(f"; {size / samples:.2f} bytes a sample in blocks of {samples:,}" if samples else "")


def measure(folder: Path, options: argparse.Namespace) -> bool:
    seconds = 60 * options.history
    # The margin lets rates begin before the dashboard's time range does.
    fleet = Fleet(options.nodes, options.interval, int(time.time()) - seconds - 300, folder)
    with Prometheus(folder, [], "--web.enable-remote-write-receiver") as prometheus:
        (server,) = psutil.Process().children()
        with bounded(server, folder, options), fleet.server() as nodes:
            threading.Thread(target=nodes.serve_forever, daemon=True).start()
            backfill(prometheus, fleet)
            go_live(prometheus, server, folder / "prometheus/config.yml", fleet, nodes.server_port)
            report_size(prometheus, fleet)
            with reporting_cpu("Scraping and rules", server):
                rules = time_rules(prometheus, server, options.live)
            step = max(options.interval, seconds // 720)
            with reporting_cpu("During the queries", server):
                query = time_panels(
                    lambda: View(prometheus, "fleet", seconds, step, fleet.interval)
                )
            report_disk(folder / "prometheus/data")
            nodes.shutdown()
    return rules < options.interval / 2 and query < QUERY_LIMIT_SECONDS


def main() -> None:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))
    with tempfile.TemporaryDirectory(prefix="fleet-") as folder:
        if not measure(Path(folder), options):
            sys.exit("Too slow: see the longest times above")


if __name__ == "__main__":
    main()
