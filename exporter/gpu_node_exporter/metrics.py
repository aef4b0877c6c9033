"""Metric specs, samples, and the immutable snapshot that every part passes on.

The NVML worker imports this module, so it must stay light.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from gpu_node_exporter.views import Gpu, Host

Bounds = tuple[float, float]

NON_NEGATIVE: Bounds = (0.0, sys.float_info.max)
RATIO: Bounds = (0.0, 1.0)

GPU_LABELS = ("gpu", "uuid")


def clean_label(text: str) -> str:
    """Make `text` valid UTF-8. Bytes that aren't become `\\xNN`, so distinct names stay apart."""
    if text.isascii():
        return text
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace").decode("utf-8")


class MetricSpec(NamedTuple):
    """One metric family. A value outside `bounds` is impossible, and is dropped and counted."""

    name: str
    help: str
    labels: tuple[str, ...] = ()
    bounds: Bounds = NON_NEGATIVE
    histogram: bool = False

    @property
    def kind(self) -> Literal["counter", "gauge", "histogram"]:
        if self.histogram:
            return "histogram"
        return "counter" if self.name.endswith("_total") else "gauge"

    def allows(self, value: float) -> bool:
        return self.bounds[0] <= value <= self.bounds[1]

    def sample(self, value: float, *label_values: str) -> Sample:
        """A sample with a value for each of `labels`, in their order."""
        labels = dict(zip(self.labels, map(clean_label, label_values), strict=True))
        return Sample(self, labels, value)


class Sample(NamedTuple):
    """One series' value. `suffix` tells a histogram's `_bucket`, `_sum` and `_count` apart."""

    spec: MetricSpec
    labels: Mapping[str, str]
    value: float
    suffix: str = ""


class Snapshot:
    """What one scrape read. A figure that couldn't be read has no sample."""

    def __init__(
        self, timestamp: float, samples: Iterable[Sample], errors: Mapping[str, str] | None = None
    ) -> None:
        self._timestamp = timestamp
        self._samples = tuple(samples)
        self._errors = dict(errors or {})

    @property
    def timestamp(self) -> float:
        """When the read began, in seconds since the epoch."""
        return self._timestamp

    @property
    def samples(self) -> tuple[Sample, ...]:
        return self._samples

    @property
    def errors(self) -> Mapping[str, str]:
        """The cause for each collector that failed, wholly or in part."""
        return dict(self._errors)

    @cached_property
    def families(self) -> Mapping[str, list[Sample]]:
        """The samples by metric name."""
        families: defaultdict[str, list[Sample]] = defaultdict(list)
        for sample in self._samples:
            families[sample.spec.name].append(sample)
        return dict(families)

    def select(self, name: str, /, **labels: str) -> list[Sample]:
        """The samples of metric `name` that carry all of `labels`."""
        wanted = labels.items()
        return [s for s in self.families.get(name, ()) if wanted <= s.labels.items()]

    def value(self, name: str, /, **labels: str) -> float | None:
        """The first such sample's value, or None."""
        return next((sample.value for sample in self.select(name, **labels)), None)

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        """Typed figures for each GPU, in nvidia-smi's order."""
        from gpu_node_exporter import views

        return views.gpus(self)

    @cached_property
    def host(self) -> Host:
        """Typed figures for the host."""
        from gpu_node_exporter import views

        return views.host(self)

    def as_dict(self) -> dict[str, float]:
        """The figures as one flat mapping, for any logger."""
        from gpu_node_exporter import views

        return views.flatten(self)

    def __str__(self) -> str:
        from gpu_node_exporter import views

        return views.one_line(self)
