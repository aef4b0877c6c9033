"""The settings: each one's flag, variable, default and parser."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from gpu_node_exporter.host import filters
from gpu_node_exporter.registry import DEFAULT_COLLECTORS

VARIABLE_PREFIX = "GPU_NODE_EXPORTER_"
DEFAULT_PROFILE = "h100"

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_DURATION_PART = re.compile(r"(\d+\.?\d*|\.\d+)(ms|s|m|h|d)")
_LONGEST_DURATION = 366 * 86400


class Address(NamedTuple):
    """An empty host means every IPv4 and IPv6 address."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[([^\]\s]+)\]|([^:\[\]\s]*)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise ValueError("expected HOST:PORT, such as :9842, 127.0.0.1:9842 or [::1]:9842")
    return Address(match[1] or match[2], int(match[3]))


def parse_duration(text: str) -> float:
    """Seconds from `2.5`, `500ms` or `1m30s`."""
    try:
        seconds = float(text)
    except ValueError:
        parts = _DURATION_PART.findall(text)
        whole = "".join(number + unit for number, unit in parts) == text
        seconds = sum(float(n) * _SECONDS_PER_UNIT[u] for n, u in parts) if whole else math.nan
    if not 0 < seconds <= _LONGEST_DURATION:
        raise ValueError("expected a duration above zero and up to a year, such as 5s or 500ms")
    return seconds


def parse_gpus(text: str) -> tuple[str, ...] | None:
    """Indexes and UUIDs; None means every GPU."""
    if text.strip() == "all":
        return None
    chosen = []
    for item in map(str.strip, text.split(",")):
        if re.fullmatch(r"[0-9]{1,4}", item):
            chosen.append(str(int(item)))
        elif re.fullmatch(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", item, re.IGNORECASE):
            chosen.append("GPU-" + item[4:].lower())
        else:
            raise ValueError(f"{item!r} is neither an index nor a whole GPU-... UUID")
    return tuple(dict.fromkeys(chosen))


def parse_switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return text.lower() in ("1", "true", "yes", "on")


def _parse_demo(text: str) -> str | None:
    try:
        return DEFAULT_PROFILE if parse_switch(text) else None
    except ValueError:
        return text


def _parse_pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < 1:
        raise ValueError("expected a whole number of 1 or more")
    return int(text)


def _parse_path(text: str) -> Path:
    if not text:
        raise ValueError("expected a path")
    return Path(text).absolute()


def _parse_directory(text: str) -> Path:
    path = _parse_path(text)
    if not path.is_dir():
        raise ValueError("no such directory")
    return path


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text.lower()

    return parse


class Option(NamedTuple):
    """How a setting is given on the command line."""

    flag: str
    metavar: str
    parse: Callable[[str], object]
    help: str


def variable_for(flag: str) -> str:
    return VARIABLE_PREFIX + re.sub(r"[.-]", "_", flag.removeprefix("--")).upper()


def _setting(default: object, usage: str, parse: Callable[[str], object], help: str) -> Any:
    flag, metavar = usage.split()
    return field(default=default, metadata={"option": Option(flag, metavar, parse, help)})


def _pattern(default: str, flag: str, help: str) -> Any:
    return _setting(default, f"{flag} REGEX", _parse_pattern, help)


@dataclass(frozen=True)
class Settings:
    """Everything that can be configured. An empty pattern turns its filter off."""

    listen_address: Address = _setting(
        Address("", 9842), "--web.listen-address HOST:PORT", parse_address, "where to listen"
    )
    web_config_file: Path | None = _setting(
        None, "--web.config.file FILE", _parse_path, "TLS and basic auth, in exporter-toolkit YAML"
    )
    scrape_timeout: float = _setting(
        5.0, "--scrape.timeout DURATION", parse_duration, "the longest that a scrape may take"
    )
    node_name: str | None = _setting(
        None, "--node.name NAME", str, "this node's name, if it isn't the host name"
    )
    gpus: tuple[str, ...] | None = _setting(
        None, "--gpus LIST", parse_gpus, "only these GPUs: indexes or UUIDs, comma-separated"
    )
    release_file: Path | None = _setting(
        None, "--gpu.release-file FILE", _parse_path, "let go of the driver while this file exists"
    )
    read_timeout: float = _setting(
        3.0, "--gpu.read-timeout DURATION", parse_duration, "a GPU that takes longer is hung"
    )
    init_timeout: float = _setting(
        25.0, "--gpu.init-timeout DURATION", parse_duration, "how long NVML may take to start"
    )
    procfs: Path = _setting(
        Path("/proc"), "--path.procfs DIR", _parse_directory, "the host's /proc"
    )
    sysfs: Path = _setting(Path("/sys"), "--path.sysfs DIR", _parse_directory, "the host's /sys")
    rootfs: Path = _setting(Path("/"), "--path.rootfs DIR", _parse_directory, "the host's root")
    container_logs: Path = _setting(
        Path("/var/log/containers"),
        "--path.container-logs DIR",
        _parse_path,
        "the kubelet's log links, which name pods",
    )
    kubelet_socket: Path | None = _setting(
        None,
        "--kubelet.socket FILE",
        _parse_path,
        "the kubelet's pod-resources socket (needs root)",
    )
    relay_socket: Path | None = _setting(
        None, "--kubelet.relay-socket FILE", _parse_path, "the socket of the `relay` command"
    )
    workload_limit: int = _setting(
        256, "--workloads.limit N", _parse_count, "the most workloads to export, over all GPUs"
    )
    process_limit: int = _setting(
        256, "--processes.limit N", _parse_count, "the most processes to export, over all GPUs"
    )
    training_directory: Path | None = _setting(
        None, "--training.directory DIR", _parse_path, "where training jobs leave their step times"
    )
    mount_points_exclude: str = _pattern(
        filters.MOUNT_POINTS, "--filesystem.mount-points-exclude", "mount points to leave out"
    )
    fs_types_exclude: str = _pattern(
        filters.FS_TYPES, "--filesystem.fs-types-exclude", "filesystem types to leave out"
    )
    disk_exclude: str = _pattern(filters.DISKS, "--disk.device-exclude", "disks to leave out")
    disk_include: str = _pattern("", "--disk.device-include", "only these disks")
    network_exclude: str = _pattern(
        filters.INTERFACES, "--network.device-exclude", "interfaces to leave out"
    )
    network_include: str = _pattern("", "--network.device-include", "only these interfaces")
    compat: str = _setting(
        "none", "--compat NAME", _one_of("none", "dcgm"), "`dcgm` adds dcgm-exporter's series"
    )
    demo: str | None = _setting(
        None, "--demo [PROFILE]", _parse_demo, "simulated GPUs, from a profile's name or file"
    )
    log_level: str = _setting(
        "info",
        "--log.level LEVEL",
        _one_of("debug", "info", "warn", "warning", "error"),
        "debug, info, warn or error",
    )
    log_format: str = _setting("text", "--log.format NAME", _one_of("text", "json"), "text or json")
    collectors: frozenset[str] = DEFAULT_COLLECTORS


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Settings) if f.metadata}
