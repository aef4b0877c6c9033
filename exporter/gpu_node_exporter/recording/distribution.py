"""Mean, median, p95 and maximum of any number of values, in bounded memory."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from gpu_node_exporter.recording.figures import SCALE
from gpu_node_exporter.recording.summary import Stats

#: Quantiles are exact up to this many distinct values.
EXACT_VALUES = 1024
# Beyond that a value keeps this many leading bits, which is within 0.1 % of it.
_BITS = 10


def _rounded(value: int) -> int:
    spare = value.bit_length() - _BITS
    return value if spare <= 0 else (value + (1 << spare - 1)) >> spare << spare


class Distribution:
    """The result depends neither on the values' order nor on how they are split into calls."""

    def __init__(self) -> None:
        self._exact: Counter[int] = Counter()
        self._coarse: Counter[int] = Counter()
        self._sum = 0
        self._extremes: list[int] = []

    def add(self, values: Sequence[int]) -> None:
        self._exact.update(values)
        self._sum += sum(values)
        if len(self._exact) > EXACT_VALUES:
            self._coarsen()

    def stats(self) -> Stats:
        if self._coarse:
            self._coarsen()
        counts = self._coarse or self._exact
        values = sorted(counts)
        ranks = list(accumulate(counts[value] for value in values))
        lowest, highest = self._extremes or (values[0], values[-1])

        def quantile(percent: int) -> float:
            """Between the two nearest values, as numpy and spreadsheets compute it."""
            below, share = divmod((ranks[-1] - 1) * percent, 100)
            low, high = (values[bisect_right(ranks, r)] for r in (below, below + (share > 0)))
            hundredths = low * (100 - share) + high * share
            return min(max(hundredths, 100 * lowest), 100 * highest) / (100 * SCALE)

        mean = self._sum / (ranks[-1] * SCALE)
        return Stats(ranks[-1], mean, quantile(50), quantile(95), highest / SCALE)

    def _coarsen(self) -> None:
        seen = [*self._extremes, *self._exact]
        self._extremes = [min(seen), max(seen)]
        for value, count in self._exact.items():
            self._coarse[_rounded(value)] += count
        self._exact.clear()
