"""Running totals of a GPU's utilization. They live in the exporter, so they outlast workers."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import accumulate

from gpu_node_exporter.gpu.readings import activity
from gpu_node_exporter.metrics import Sample

_BUCKET_PERCENTS = (0, 10, 25, 50, 75, 90, 99, 100)
_BUCKET_LABELS = (*(str(percent / 100) for percent in _BUCKET_PERCENTS), "+Inf")
_OBSERVATIONS_PER_SECOND = 5
_PEAK_SECONDS = 60.0


class Peak:
    """The highest value of the last minute."""

    def __init__(self) -> None:
        # Falling values: one that is lower than a later one can never be the peak.
        self._candidates: deque[tuple[float, float]] = deque()

    def add(self, now: float, value: float) -> None:
        while self._candidates and self._candidates[-1][1] <= value:
            self._candidates.pop()
        self._candidates.append((now, value))
        self.value(now)

    def value(self, now: float) -> float | None:
        while self._candidates and self._candidates[0][0] < now - _PEAK_SECONDS:
            self._candidates.popleft()
        return self._candidates[0][1] if self._candidates else None


class ActivityTotals:
    def __init__(self) -> None:
        self._busy = 0.0
        self._observed = 0.0
        self._seconds_by_bucket = [0.0] * len(_BUCKET_LABELS)
        self._utilization_peak = Peak()
        self._memory_peak = Peak()

    def add(self, seen: activity.Activity) -> None:
        now = time.monotonic()
        for percent, seconds in (seen.spans or {}).items():
            self._busy += seconds * percent / 100
            self._observed += seconds
            self._seconds_by_bucket[bisect_left(_BUCKET_PERCENTS, percent)] += seconds
        levels = [*(seen.spans or ()), *([] if seen.gauge is None else [seen.gauge])]
        if levels:
            self._utilization_peak.add(now, max(levels) / 100)
        if seen.memory_used is not None:
            self._memory_peak.add(now, seen.memory_used)

    def samples(self, labels: Mapping[str, str], latest: activity.Activity) -> Iterator[Sample]:
        """Only the figures that `latest` shows to be readable still."""
        now = time.monotonic()
        if latest.memory_used is not None and (peak := self._memory_peak.value(now)) is not None:
            yield Sample(activity.MEMORY_PEAK, labels, peak)
        if latest.spans is None:
            return
        if (peak := self._utilization_peak.value(now)) is not None:
            yield Sample(activity.PEAK, labels, peak)
        yield Sample(activity.BUSY, labels, round(self._busy, 4))
        yield Sample(activity.OBSERVED, labels, round(self._observed, 4))
        counts = [round(s * _OBSERVATIONS_PER_SECOND) for s in accumulate(self._seconds_by_bucket)]
        for bound, count in zip(_BUCKET_LABELS, counts, strict=True):
            yield Sample(activity.HISTOGRAM, {**labels, "le": bound}, count, "_bucket")
        yield Sample(activity.HISTOGRAM, labels, counts[-1], "_count")
        total = round(self._busy * _OBSERVATIONS_PER_SECOND, 4)
        yield Sample(activity.HISTOGRAM, labels, total, "_sum")
