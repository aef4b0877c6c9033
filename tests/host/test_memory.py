import os

import pytest

from tests.host.fake_host import MEMINFO


def test_every_field(host):
    snapshot = host.read("memory")
    kibibytes = {
        "memory_total": 1000000,
        "memory_available": 600000,
        "memory_used": 400000,
        "memory_free": 200000,
        "memory_active": 400000,
        "memory_inactive": 300000,
        "memory_buffers": 10000,
        "memory_cached": 390000,
        "memory_shared": 30000,
        "memory_slab": 70000,
        "swap_total": 80000,
        "swap_used": 20000,
        "swap_free": 60000,
    }
    assert {name: snapshot.value(f"host_{name}_bytes") / 1024 for name in kibibytes} == kibibytes
    assert snapshot.value("host_memory_used_ratio") == 0.4
    assert snapshot.value("host_swap_in_bytes_total") == 12 * os.sysconf("SC_PAGE_SIZE")
    assert snapshot.value("host_swap_out_bytes_total") == 34 * os.sysconf("SC_PAGE_SIZE")
    assert snapshot.value("host_oom_kills_total") == 2


@pytest.mark.parametrize("vmstat", ["pswpin 0\npswpout 0\n", None])
def test_what_the_kernel_lacks_is_absent_and_not_zero(host, vmstat):
    lines = MEMINFO.splitlines(keepends=True)
    host.write("proc/meminfo", "".join(x for x in lines if not x.startswith(("Slab", "Swap"))))
    host.write("proc/vmstat", vmstat) if vmstat else (host.folder / "proc/vmstat").unlink()
    snapshot = host.read("memory")
    assert not snapshot.errors
    assert snapshot.value("host_memory_total_bytes") == 1024000000
    for name in ("host_memory_slab_bytes", "host_swap_total_bytes", "host_oom_kills_total"):
        assert snapshot.value(name) is None
