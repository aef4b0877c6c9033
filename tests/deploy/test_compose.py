"""The Compose files, as Compose reads them. tests/deploy/cluster runs the exporter's service."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import run
from tests.support.programs import ROOT, require

FOLDER = ROOT / "deploy" / "compose"


def project(*names):
    files = [f"--file={FOLDER / name}" for name in ("compose.yaml", *names)]
    return json.loads(run(require("docker-compose"), *files, "config", "--format=json"))


@pytest.fixture(scope="module")
def services():
    return project()["services"]


def binds(service):
    """Each bind mount's source, by its place in the container."""
    return {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}


def test_only_the_real_variant_needs_a_gpu_and_only_the_demo_is_simulated():
    real, demo = project(), project("compose.demo.yaml")
    assert real["volumes"]["prometheus"]["name"] != demo["volumes"]["prometheus"]["name"]
    real, demo = real["services"]["exporter"], demo["services"]["exporter"]
    assert real["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    assert "GPU_NODE_EXPORTER_DEMO" not in real["environment"]
    assert "reservations" not in demo["deploy"]["resources"]
    assert demo["environment"] == real["environment"] | {"GPU_NODE_EXPORTER_DEMO": "h100"}


def test_ports_are_published_on_loopback_only(services):
    assert {port["host_ip"] for s in services.values() for port in s["ports"]} == {"127.0.0.1"}


def test_every_mounted_path_exists(services):
    assert all(path.exists() for service in services.values() for path in binds(service).values())


def test_prometheus_loads_the_rules_and_scrapes_the_exporter(services, tmp_path):
    for target, source in binds(services["prometheus"]).items():
        shutil.copy(source, tmp_path / Path(target).relative_to("/etc/prometheus"))
    config = tmp_path / "prometheus.yml"
    assert "2 rule files found" in run(require("promtool"), "check", "config", config)
    (job,) = yaml.safe_load(config.read_text())["scrape_configs"]
    assert "gpu-node-exporter" in job["job_name"]
    port = services["exporter"]["ports"][0]["target"]
    assert job["static_configs"] == [{"targets": [f"exporter:{port}"]}]


def test_grafana_is_pointed_at_prometheus_and_the_dashboards(services):
    mounted = binds(services["grafana"])

    def provisioned(kind):
        (path,) = mounted[f"/etc/grafana/provisioning/{kind}"].iterdir()
        return yaml.safe_load(path.read_text())

    (source,) = provisioned("datasources")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    (provider,) = provisioned("dashboards")["providers"]
    folder = mounted[provider["options"]["path"]]
    home = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (folder / home.relative_to(provider["options"]["path"])).is_file()
    # Grafana takes every JSON file under the folder for a dashboard.
    assert all("panels" in json.loads(path.read_text()) for path in folder.rglob("*.json"))
