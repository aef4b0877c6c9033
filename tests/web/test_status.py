"""The status page, in a real browser."""

import pytest

from tests.host.fake_host import MOUNTS
from tests.support.exporter import Exporter
from tests.support.programs import eventually
from tests.support.simulated import Node
from tests.web.browser import Browser
from tests.web.helpers import hashed

pytestmark = pytest.mark.xdist_group("browser")

ATTACK = '"><img src=x onerror=alert(1)>&amp;'
POD = {"pid": 4000001, "memory_mib": 2048, "utilization": 100}
POD |= {"namespace": "research", "pod": "trainer-0", "container": "main"}


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        yield browser


def shows(browser, selector, *phrases):
    """Wait until the page, refreshing itself, has all of `phrases` under `selector`."""

    def check():
        text = " | ".join(browser.texts(selector))
        assert all(phrase in text for phrase in phrases), text
        return True

    eventually(check)


def test_cards_follow_the_node_and_say_when_they_are_old(browser, tmp_path, host, site):
    node = Node(tmp_path, count=2)
    node.set_gpu(0, processes=[POD])
    site.write({"me": hashed("pw")})
    with Exporter(tmp_path, f"--demo={node.path}", site.flag, *host.flags) as exporter:
        browser.open(f"http://me:pw@{exporter.address}/")
        shows(browser, "header", "Simulated GPUs", "driver 5")
        shows(
            browser,
            ".gpu:first-child",
            *("GPU 0 NVIDIA H100", "Utilization 100 %", "Memory 19.4 GiB of 79.6 GiB"),
            *("Temperature 59 °C, 26 to limit", "Power 632 W of 700 W"),
            "research/trainer-0 main · allocated 100 % 2.0 GiB",
        )
        filled = browser.evaluate(
            "[...document.querySelectorAll('.gpu:first-child .track')]"
            ".map(track => track.firstChild.offsetWidth / track.offsetWidth)"
        )
        assert filled == pytest.approx([1, 0.24, 59 / 85, 0.9], abs=0.01)
        shows(browser, ".card", "Memory 391 MiB of 977 MiB", "1.50, 0.75, 0.25", "active 400 Gb/s")
        assert browser.complaints() == []

        node.set_gpu(1, faults=[{"error": 15}])
        shows(browser, ".down", "GPU 1", "Down: lost", "fell off the bus")
        assert browser.texts(".down .bar") == []
        assert browser.evaluate("document.getElementById('stale').hidden")
    shows(browser, "#stale:not([hidden])", "isn't answering")


def test_labels_stay_text_and_nothing_else_is_loaded(browser, tmp_path, host):
    workload = POD | {"pod": ATTACK, "container": ATTACK}
    node = Node(tmp_path, count=1, card={"name": ATTACK, "processes": [workload]})
    host.set_mounts([MOUNTS[0], (f"/{ATTACK}\n", "xfs", ATTACK)])
    host.set_interfaces({"<b>eth0": 1})
    host.write("proc/loadavg", "<img>")
    with Exporter(
        tmp_path, f"--demo={node.path}", f"--node.name={ATTACK}", *host.flags
    ) as exporter:
        browser.open(exporter.url, width=360)
        for selector in ("h1", ".gpu h3", ".gpu td", ".bar"):
            shows(browser, selector, ATTACK)
        shows(browser, "td", "<b>eth0")
        shows(browser, ".problem", "'<img>'", "Collector: cpu")
        loaded = eventually(lambda: browser.evaluate("performance.getEntriesByType('resource')"))
        assert {entry["name"] for entry in loaded} == {exporter.url + "/"}
        assert browser.evaluate("document.images.length") == 0
        assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert browser.complaints() == []


def test_a_driver_that_is_down_is_explained_once(browser, tmp_path, host):
    node = Node(tmp_path, faults=[{"error": 9}])
    with Exporter(tmp_path, f"--demo={node.path}", *host.flags) as exporter:
        browser.open(exporter.url)
        shows(browser, ".problem", "modprobe nvidia", "Collectors: gpu, utilization")
        assert (len(browser.texts(".problem")), browser.texts(".gpu")) == (1, [])
        shows(browser, ".card", "CPU and memory")


@pytest.mark.parametrize(
    ("profile", "phrases"),
    [
        ("failing", ["Thermal throttling", "Row remap pending", "Xid 48", "driver sees only 7"]),
        ("rtx4080", ["Fan 0", "Fan 1"]),
        ("mig", ["Utilization n/a under MIG", "3g.40gb", "instance 2"]),
        ("gb10", ["Memory n/a"]),
    ],
)
def test_profiles(browser, tmp_path, host, profile, phrases):
    with Exporter(tmp_path, f"--demo={profile}", *host.flags) as exporter:
        browser.open(exporter.url, scheme="dark")
        shows(browser, "main", *phrases)
        assert bool(browser.texts(".gpu .badge")) == (profile == "failing")
