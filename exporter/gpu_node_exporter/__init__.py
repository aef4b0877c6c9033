"""GPU and host figures for NVIDIA nodes. Importing this package starts nothing."""

from gpu_node_exporter.version import __version__

__all__ = ["__version__"]
