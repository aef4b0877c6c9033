"""Names pods and containers from the kubelet's log links, without opening a log.

POD_NAMESPACE_CONTAINER-ID.log -> /var/log/pods/NAMESPACE_POD_UID/CONTAINER/0.log
"""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple

from gpu_node_exporter.workloads.cgroups import Placement

_RESCAN_SECONDS = 0.5


class PodName(NamedTuple):
    namespace: str
    pod: str
    container: str


class _Link(NamedTuple):
    name: PodName
    pod_uid: str
    #: Only its start, or nothing, if the link's name was cut to 255 bytes.
    container_id: str


def _parse_link(entry: os.DirEntry[str]) -> _Link | None:
    stem = entry.name.removesuffix(".log")
    try:
        *_, folder, container, _ = os.readlink(entry.path).split("/")
        namespace, pod, uid = folder.split("_")
    except (OSError, ValueError):
        # A runtime may point the link at a log of its own. The link's name still tells.
        names, _, container_id = stem.rpartition("-")
        if names.count("_") != 2 or len(container_id) != 64:
            return None
        pod, namespace, container = names.split("_")
        return _Link(PodName(namespace, pod, container), "", container_id)
    container_id = stem[len(f"{pod}_{namespace}_{container}-") :]
    return _Link(PodName(namespace, pod, container), uid, container_id)


class PodNames:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._scanned_at = -_RESCAN_SECONDS
        self._error: OSError | None = None
        self._by_container: dict[str, PodName] = {}
        self._by_pod: dict[str, list[_Link]] = {}

    def find(self, place: Placement) -> PodName | None:
        """Raises OSError if the folder can't be listed."""
        if place.container_id not in self._by_container:
            self._scan()
        if name := self._by_container.get(place.container_id):
            return name
        links = self._by_pod.get(place.pod_uid, [])
        if not links:
            return None
        fitting = {link.name for link in links if place.container_id.startswith(link.container_id)}
        return fitting.pop() if len(fitting) == 1 else links[0].name._replace(container="")

    def _scan(self) -> None:
        if time.monotonic() - self._scanned_at >= _RESCAN_SECONDS:
            self._scanned_at, self._error = time.monotonic(), None
            try:
                with os.scandir(self._folder) as entries:
                    links = [link for entry in entries if (link := _parse_link(entry))]
            except OSError as error:
                links, self._error = [], error
            self._by_container = {
                x.container_id: x.name for x in links if len(x.container_id) == 64
            }
            self._by_pod = {}
            for link in links:
                self._by_pod.setdefault(link.pod_uid, []).append(link)
        if self._error:
            raise self._error.with_traceback(None)
