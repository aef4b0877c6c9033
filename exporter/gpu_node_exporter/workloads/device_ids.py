"""Matches the device ids that device plugins give the kubelet to GPUs and MIG instances."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpu_node_exporter.gpu.protocol import Identity

_SHARE_SUFFIX = re.compile(r"(::[0-9]+|/vgpu[0-9]+)\Z")
_GKE = re.compile(r"nvidia([0-9]{1,4})(?:/gi([0-9]{1,4}))?")
_LEGACY_MIG = re.compile(r"MIG-(GPU-[^/]+)/([0-9]{1,4})/[0-9]+")


class Claim(NamedTuple):
    """A device that the kubelet gave to a container."""

    namespace: str
    pod: str
    container: str
    resource: str
    device_id: str

    @property
    def is_gpu(self) -> bool:
        """Resources get renamed, so the id decides, unless it is only a number."""
        device = _SHARE_SUFFIX.sub("", self.device_id)
        if device.startswith(("GPU-", "MIG-")) or _GKE.fullmatch(device):
            return True
        return self.resource.startswith(("nvidia.com/gpu", "nvidia.com/mig", "gpu.nvidia.com"))


class Match(NamedTuple):
    gpu: Identity
    gpu_instance: int | None = None


class DeviceIndex:
    def __init__(self, gpus: Iterable[tuple[Identity, Mapping[str, int]]]) -> None:
        """`gpus` pairs each GPU with its GPU instance ids by MIG UUID."""
        self._by_id: dict[str, Match] = {}
        self._by_minor: dict[int, Identity] = {}
        for gpu, instances in gpus:
            self._by_id[str(gpu.gpu)] = Match(gpu)
            if gpu.uuid:
                self._by_id[gpu.uuid] = Match(gpu)
            self._by_id.update({uuid: Match(gpu, number) for uuid, number in instances.items()})
            if gpu.minor:
                self._by_minor[int(gpu.minor)] = gpu

    def match(self, device_id: str) -> Match | None:
        device = _SHARE_SUFFIX.sub("", device_id)
        if device in self._by_id:
            return self._by_id[device]
        # GKE names the device file, whose minor number is not NVML's index.
        if (gke := _GKE.fullmatch(device)) and (gpu := self._by_minor.get(int(gke[1]))):
            return Match(gpu, None if gke[2] is None else int(gke[2]))
        if (legacy := _LEGACY_MIG.fullmatch(device)) and legacy[1] in self._by_id:
            return Match(self._by_id[legacy[1]].gpu, int(legacy[2]))
        return None
