# A GB10, which shares the host's memory and has no fan, power limit or real PCIe link. What it
# lacks follows users' reports; the figures are plausible, not from a capture.
driver: "580.95.05"
cuda: "13.0"
card:
  name: NVIDIA GB10
  architecture: 10
  load: {pattern: burst, period: 40, busy: 20}
  utilization: 96
  encoder: 0
  decoder: 0
  sample_buffer: empty_when_idle
  temperature: 62
  power_watts: 48
  idle_watts: 5
  sm_clock_mhz: 2411
  pcie_generation: 1
  pcie_max_generation: 1
  pcie_width: 1
  pcie_max_width: 16
  processes:
    - {pid: 4100020, memory_mib: 30720, utilization: 96, name: ollama, user: ollama}
