"""Keeps the unused parts of two libraries out of the daemon's memory.

Their `__init__` only re-exports, and for that loads a command line, a process manager, an HTTP
client and a second server. We import from the modules inside them.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys


def defer_package_inits() -> None:
    _defer("prometheus_client", {})
    _defer("uvicorn", {"Config": "uvicorn.config"})


def _defer(package: str, shortcuts: dict[str, str]) -> None:
    """Register `package` as imported. Its `__init__` runs if a name is missing after all."""
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    if spec is None or (loader := spec.loader) is None:
        return
    module = sys.modules[package] = importlib.util.module_from_spec(spec)

    def look_up(name: str) -> object:
        if name in shortcuts:
            return getattr(importlib.import_module(shortcuts[name]), name)
        del vars(module)["__getattr__"]
        loader.exec_module(module)
        return getattr(module, name)

    vars(module)["__getattr__"] = look_up
