"""What StepTimer and the Lightning callback add to each step, with eight simulated GPUs.

python -m benchmarks.steps
"""

import importlib.util
import os
import statistics
import sys
import tempfile
import time
from types import SimpleNamespace

from prometheus_client import CollectorRegistry

import gpu_node_exporter as gne

STEPS, ROUNDS = 100_000, 5
LIMIT_MICROSECONDS = 100


def cost(step):
    """Microseconds of wall time a step, so that the background threads' turns count too."""
    means = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for _ in range(STEPS):
            step()
        means.append((time.perf_counter() - started) / STEPS * 1e6)
    return statistics.median(means)


def timer_cost(**options):
    def step():
        with timer.step():
            pass

    with gne.StepTimer(**options) as timer:
        return cost(step)


def callback_cost(every):
    """The hooks alone. The logger does nothing, since its cost depends on which one it is."""
    from gpu_node_exporter.training.lightning import GpuMonitor

    logged = {}
    trainer = SimpleNamespace(
        loggers=[SimpleNamespace(log_metrics=lambda figures, _: logged.update(last=figures))],
        log_every_n_steps=every,
        sanity_checking=False,
        is_global_zero=True,
        global_rank=0,
        global_step=0,
    )

    def step():
        monitor.on_train_batch_start(trainer, None, None, 0)
        monitor.on_train_batch_end(trainer, None, None, None, 0)

    gne.snapshot()
    monitor = GpuMonitor()
    monitor.setup(trainer)
    result = cost(step)
    monitor.teardown()
    if "train/gpu7/power_watts" not in logged["last"]:
        sys.exit("the callback logged no GPU figures")
    return result


def main():
    os.environ["GPU_NODE_EXPORTER_DEMO"] = "h100"
    with tempfile.TemporaryDirectory() as folder:
        costs = {
            "StepTimer": timer_cost(),
            "StepTimer, publishing": timer_cost(directory=folder, registry=CollectorRegistry()),
        }
    if importlib.util.find_spec("lightning"):
        costs["GpuMonitor, logging every 50th step"] = callback_cost(50)
        costs["GpuMonitor, logging every step"] = callback_cost(1)
    else:
        print("Lightning is not installed, so the callback is left out.")
    for name, microseconds in costs.items():
        print(f"{name:<40}{microseconds:6.1f} µs a step")
    if max(costs.values()) > LIMIT_MICROSECONDS:
        sys.exit(f"over the limit of {LIMIT_MICROSECONDS} µs")


if __name__ == "__main__":
    main()
