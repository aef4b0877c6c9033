"""Wires the chosen collectors, and the NVML supervisor if they need it, into one scraper."""

from __future__ import annotations

from collections.abc import Collection
from types import TracebackType

from gpu_node_exporter.collector import Collector
from gpu_node_exporter.config import Settings
from gpu_node_exporter.gpu.collectors import driver_collector
from gpu_node_exporter.gpu.supervisor import Supervisor
from gpu_node_exporter.invalid import InvalidReadings
from gpu_node_exporter.metrics import Snapshot
from gpu_node_exporter.registry import COLLECTORS
from gpu_node_exporter.scrape import Scraper


class Agent:
    """The running collectors. Its threads and worker belong to the process that made it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        invalid = InvalidReadings()
        self.driver = Supervisor(settings, invalid)
        collectors = {
            name: collector
            for name in COLLECTORS
            if name in settings.collectors and (collector := self._create(name))
        }
        self._scraper = Scraper(collectors, invalid=invalid, simulated=bool(settings.demo))
        if any(COLLECTORS[name].source != "host" for name in collectors):
            self.driver.start()

    @property
    def collectors(self) -> tuple[str, ...]:
        """The names of the collectors that run."""
        return self._scraper.names

    def scrape(self, timeout: float | None = None, only: Collection[str] | None = None) -> Snapshot:
        """Read now, from any thread. No fault makes this raise or outlast `timeout`."""
        return self._scraper.scrape(timeout or self.settings.scrape_timeout, only)

    def close(self) -> None:
        """Stop the worker and the threads, within a few seconds whatever the driver does."""
        self.driver.close()
        self._scraper.close()

    def __enter__(self) -> Agent:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _create(self, name: str) -> Collector | None:
        """None for a collector that has nothing to read with these settings."""
        entry = COLLECTORS[name]
        if entry.source == "driver":
            return driver_collector(name, self.driver)
        arguments = (self.driver,) if entry.source == "joined" else ()
        collector: Collector | None = entry.load()[0].create(self.settings, *arguments)
        return collector
