"""NVML, kept in a child process.

In the exporter: `supervisor`, `process`, `inventory`, `probe`, `collectors`.
In the worker: `worker`, `reader`, `device`, `nvml`, and the modules of `readings`.
"""
