"""The invented workloads of a simulator profile, for --demo."""

from __future__ import annotations

from gpu_node_exporter.errors import UserError
from gpu_node_exporter.simulator.profile import Profile, load_profile
from gpu_node_exporter.workloads.device_ids import Claim
from gpu_node_exporter.workloads.owners import Known, Owner

_last: tuple[Profile, dict[int, Known]] | None = None


def owners(name: str) -> dict[int, Known]:
    global _last
    try:
        profile = load_profile(name)
    except UserError:
        return _last[1] if _last else {}  # The worker also keeps the last good profile.
    if _last is None or _last[0] is not profile:
        known = {
            p.pid: Known(Owner(p.namespace, p.pod, p.container, p.slurm_job, p.user), p.name)
            for card in profile.cards
            for p in card.processes
            if p.pod or p.slurm_job or p.user
        }
        _last = profile, known
    return _last[1]


def claims(name: str) -> list[Claim]:
    """Each invented pod holds the device that it runs on."""
    profile, found = load_profile(name), []
    for index, card in enumerate(profile.cards):
        devices: dict[int | None, str] = {None: profile.uuid(index)}
        for slot, device in enumerate(card.mig or ()):
            devices[device.gpu_instance] = profile.mig_uuid(index, slot)
        found += [
            Claim(p.namespace, p.pod, p.container, "nvidia.com/gpu", devices[p.gpu_instance])
            for p in card.processes
            if p.pod and p.gpu_instance in devices
        ]
    return found
