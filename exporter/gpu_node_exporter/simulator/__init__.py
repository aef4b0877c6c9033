"""Simulated GPUs, in place of the library that pynvml loads."""

from __future__ import annotations


def install(profile: str) -> None:
    """Make pynvml, in this process, talk to the GPUs of `profile`."""
    import pynvml

    from gpu_node_exporter.simulator.library import Library

    pynvml.nvmlLib = Library(profile)
