"""A card's figures at a given time. They depend on the clock alone, so every worker agrees."""

from __future__ import annotations

import math
import time

from gpu_node_exporter.simulator.profile import Profile
from gpu_node_exporter.simulator.schema import MigDevice, Process

SAMPLE_PERIOD = 1 / 6
MIB = 2**20


class Unsupported(Exception):
    """Ends a simulated call with an NVML return code, by default "not supported"."""

    def __init__(self, code: int = 3) -> None:
        self.code = code


def given(value: float | None) -> float:
    if value is None:
        raise Unsupported
    return value


class Gpu:
    """A card, or with `slot` one of its MIG devices. Times are on the monotonic clock."""

    def __init__(self, profile: Profile, index: int, slot: int | None = None) -> None:
        self.profile = profile
        self.index = index
        self.slot = slot
        self.card = profile.cards[index]
        self.now = time.monotonic()

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.profile.node.driver.split(".") if part.isdigit())

    @property
    def mig_device(self) -> MigDevice:
        if self.slot is None:
            raise Unsupported
        return (self.card.mig or [])[self.slot]

    def without_mig(self) -> None:
        if self.card.mig is not None:
            raise Unsupported

    def worked(self, until: float) -> float:
        """Seconds of work from the clock's zero."""
        load = self.card.load
        if load.pattern == "steady":
            return until
        return until // load.period * load.busy + min(until % load.period, load.busy)

    def level(self, seconds: float = SAMPLE_PERIOD, end: float | None = None) -> float:
        """The mean load over `seconds`, from 0 to 1."""
        end = self.now if end is None else end
        level = (self.worked(end) - self.worked(end - seconds)) / seconds
        if self.card.load.pattern == "training":
            ripple = math.sin(end / 2.3 + self.index) + math.sin(end / 7.1 + 2 * self.index)
            level *= 0.96 + 0.02 * ripple
        return round(level, 6)

    def utilization(self, end: float | None = None) -> int:
        self.without_mig()
        return round(given(self.card.utilization) * self.level(end=end))

    def warmth(self, loaded: int | None) -> int:
        """Heat follows the load slowly."""
        return round(given(loaded) * (0.6 + 0.4 * self.level(20)))

    def margin(self) -> int:
        return int(given(self.card.temperature_limit)) - self.warmth(self.card.temperature)

    def watts(self) -> float:
        loaded = given(self.card.power_watts)
        idle = min(self.card.idle_watts, loaded)
        return idle + (loaded - idle) * self.level(1)

    def joules(self) -> float:
        loaded = given(self.card.power_watts)
        idle = min(self.card.idle_watts, loaded)
        mean = 0.96 if self.card.load.pattern == "training" else 1
        return idle * self.now + (loaded - idle) * mean * self.worked(self.now)

    def is_idle(self) -> bool:
        return self.card.mig is None and not (self.card.utilization or 0) * self.level(3)

    def link_is_up(self, link: int) -> bool:
        self.without_mig()
        if link >= given(self.card.nvlinks):
            raise Unsupported(2)
        return link >= self.card.nvlinks_down

    def processes(self) -> list[Process]:
        if self.slot is not None:
            return [
                p for p in self.card.processes if p.gpu_instance == self.mig_device.gpu_instance
            ]
        if self.card.mig is not None:
            raise Unsupported(4)  # The parent's list is for privileged callers.
        return self.card.processes
