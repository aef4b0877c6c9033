# An H100 node in trouble. The driver sees only seven of its eight cards, and GPUs 0 and 6 are well.
extends: h100
count: 7
pci_devices: 8
gpus:
  1:
    load: {pattern: steady}
    temperature: 89
    memory_temperature: 96
    throttle: [hw_slowdown, sw_thermal, hw_thermal]
  2:
    ecc_corrected: 1874
    ecc_uncorrected: 2
    remapped_rows: 1
    remap_pending: true
    recovery_action: 1
    xids_at_start: [48, 63, 45]
  3:
    # It gives its name, and is lost on the first reading.
    faults: [{call: "GetMigMode|Temperature|Utilization|Memory", error: 15}]
  4:
    nvlinks_down: 4
    nvlink_errors: 310
  5:
    pcie_width: 8
    pcie_replays: 4021
