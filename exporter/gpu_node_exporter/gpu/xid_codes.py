"""What each Xid code means, and whose fault it usually is."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Xid(NamedTuple):
    meaning: str
    severity: Literal["application", "info", "warning", "critical"]
    action: str


_FIX_JOB = "Restart the job. Suspect the GPU only if different jobs get it."
_RESET = "Drain the node and reset the GPU."
_RESET_AND_REPORT = "Drain the node, reset the GPU, and report it to the vendor."

XIDS: dict[int, Xid] = {
    13: Xid("A kernel raised an exception", "application", _FIX_JOB),
    31: Xid("A kernel used a bad address", "application", _FIX_JOB),
    32: Xid("The command stream was malformed", "application", _FIX_JOB),
    43: Xid("A channel was stopped after a fault", "application", "None; the GPU is healthy."),
    45: Xid("Work was torn down", "info", "Follow the Xid that came with it, if any."),
    48: Xid("Uncorrectable memory error", "critical", _RESET),
    54: Xid("A power cable is not connected", "critical", "Inspect the card's power cables."),
    62: Xid("An internal microcontroller stopped", "critical", _RESET),
    63: Xid("A memory row or page was marked for remapping", "info", "Reset the GPU when idle."),
    64: Xid("Remapping a memory row or page failed", "critical", _RESET_AND_REPORT),
    68: Xid("The video decoder faulted", "application", _FIX_JOB),
    69: Xid("The graphics engine refused a command", "application", _FIX_JOB),
    74: Xid("NVLink fault", "critical", "Drain the node, reset the GPU, and check the link."),
    79: Xid("The GPU fell off the PCIe bus", "critical", "Reboot, and report it to the vendor."),
    92: Xid("Many corrected memory errors", "warning", "Watch it, and tell the vendor."),
    94: Xid("Memory error, contained to one job", "warning", "Restart the job; reset when idle."),
    95: Xid("Memory error, not contained", "critical", _RESET),
    109: Xid("A context switch stalled", "warning", "Restart the job; reset the GPU if it recurs."),
    119: Xid("The GPU's firmware (GSP) did not answer", "critical", _RESET),
    120: Xid("The GPU's firmware (GSP) crashed", "critical", _RESET),
    140: Xid("Memory error that the driver could not handle", "critical", _RESET),
    143: Xid("The GPU failed to start", "critical", _RESET_AND_REPORT),
    **dict.fromkeys(
        range(144, 151),
        Xid("NVLink 5 fault", "warning", "Read the subcode in the kernel log; reset if fatal."),
    ),
    154: Xid("The recommended recovery action changed", "info", "See gpu_recovery_action."),
    171: Xid("Uncorrectable error in DRAM", "critical", _RESET),
    172: Xid("Uncorrectable error in SRAM", "critical", _RESET),
}

_UNLISTED = Xid("Unlisted Xid", "warning", "Look the code up in NVIDIA's Xid catalog.")


def look_up(code: int) -> Xid:
    return XIDS.get(code, _UNLISTED)
