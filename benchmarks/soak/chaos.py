"""Breaks and mends a simulated node, in an order that the seed decides."""

from __future__ import annotations

import random
from collections import Counter
from pathlib import Path

from tests.support.simulated import Node

GPUS = 3
WATTS = 500


class Chaos:
    def __init__(self, folder: Path, seed: int) -> None:
        self.node = Node(folder, count=GPUS, card={"power_watts": WATTS})
        self.done: Counter[str] = Counter()
        self._random = random.Random(seed)
        self._deck: list[str] = []
        self._xids: list[list[int]] = [[] for _ in range(GPUS)]
        self._serial = 0

    def strike(self) -> None:
        """Each kind of fault comes once before any comes again."""
        if not self._deck:
            self._deck = [name for name in dir(self) if name.startswith("_do_")]
            self._random.shuffle(self._deck)
        name = self._deck.pop()
        self.done[name.removeprefix("_do_")] += 1
        getattr(self, name)(self._random.randrange(GPUS))

    def mend(self) -> None:
        self.node.set(faults=[])
        for gpu in range(GPUS):
            self.node.set_gpu(gpu, faults=[])

    def _some_call(self) -> str:
        return self._random.choice(["", "Power", "FieldValues", "Memory", "Temperature"])

    def _do_hang(self, gpu: int) -> None:
        fault = {"call": self._some_call(), "hang": True, "blocks_all": self._random.random() < 0.5}
        self.node.set_gpu(gpu, faults=[fault])

    def _do_crash(self, gpu: int) -> None:
        self.node.set_gpu(gpu, faults=[{"call": self._some_call(), "crash": True}])

    def _do_lost_gpu(self, gpu: int) -> None:
        self.node.set_gpu(gpu, faults=[{"error": self._random.choice([15, 999])}])

    def _do_driver_reload(self, _: int) -> None:
        version = self._random.choice(["580.95.05", "590.48.01"])
        self.node.set(faults=[{"error": self._random.choice([9, 18])}], driver=version)

    def _do_mig_change(self, gpu: int) -> None:
        instances = self._random.sample(range(7, 14), self._random.choice([0, 0, 1, 3]))
        shape = {"profile": "1g.10gb", "memory_total_mib": 9984, "utilization": 50}
        mig = [shape | {"gpu_instance": number} for number in instances]
        self.node.set_gpu(gpu, mig=mig or None, processes=[])

    def _do_process_churn(self, _: int) -> None:
        for gpu in range(GPUS):
            processes = []
            for _ in range(self._random.randrange(5)):
                self._serial += 1
                figures = {"pid": 4100000 + self._serial % 50, "memory_mib": 100, "utilization": 40}
                processes.append(figures | {"namespace": "soak", "pod": f"job-{self._serial}"})
            self.node.set_gpu(gpu, processes=processes)

    def _do_xid(self, gpu: int) -> None:
        self._xids[gpu].append(self._random.choice([13, 31, 45]))
        self.node.set_gpu(gpu, xids=self._xids[gpu])
