"""What a scrape's headers ask for. prometheus-client's own chooser ignores q-values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"

_SHORTEST_TIMEOUT = 0.05


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _offers(header: str) -> Iterator[tuple[str, float, dict[str, str]]]:
    """Each entry's name, weight and parameters."""
    for entry in header.lower().split(","):
        name, *rest = entry.split(";")
        pairs = (part.partition("=") for part in rest)
        parameters = {key.strip(): value.strip(' \t"') for key, _, value in pairs}
        weight = _number(parameters.get("q", "1"))
        yield name.strip(), weight if 0 <= weight <= 1 else 0.0, parameters


@lru_cache(maxsize=8)
def content_type(accept: str) -> str:
    """The format that the client likes best. Text is what every client can read."""
    best, best_weight = TEXT, 0.0
    for name, weight, parameters in _offers(accept):
        version = parameters.get("version", "1.0.0")
        if weight <= best_weight:
            continue
        if name == "application/openmetrics-text" and version in ("1.0.0", "0.0.1"):
            best, best_weight = OPENMETRICS, weight
        elif name in ("text/plain", "text/*", "*/*"):
            best, best_weight = TEXT, weight
    return best


@lru_cache(maxsize=8)
def accepts_gzip(accept_encoding: str) -> bool:
    weights = {name: weight for name, weight, _ in _offers(accept_encoding)}
    return weights.get("gzip", weights.get("*", 0)) > 0


def scrape_timeout(header: str, limit: float) -> float:
    """`limit`, or less if X-Prometheus-Scrape-Timeout-Seconds leaves less time to reply in."""
    seconds = _number(header)
    if not 0 < seconds < math.inf:
        return limit
    return min(limit, max(_SHORTEST_TIMEOUT, seconds - min(0.5, seconds / 5)))
