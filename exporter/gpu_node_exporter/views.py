"""Typed views of a snapshot. A figure that couldn't be read is None."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpu_node_exporter.metrics import Snapshot


@dataclass(frozen=True)
class Gpu:
    index: int


@dataclass(frozen=True)
class Host:
    pass
