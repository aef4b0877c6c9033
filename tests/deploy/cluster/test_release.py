"""A release's life on a real API server and kubelet."""

import json
import os
import re

import psutil
import pytest

from tests.deploy.chart import CHART, EVERYTHING, PLATFORMS, WITH_OPERATOR, Refused, render
from tests.deploy.cluster.images import EXPORTER
from tests.deploy.cluster.kubernetes import GPU_LABEL, NODE, UPLINK, patiently
from tests.deploy.cluster.marks import MARKS
from tests.deploy.cluster.release import Release, restarts, scrape_until

pytestmark = MARKS

GPU_NODES = [
    f"{GPU_LABEL}=true",
    "feature.node.kubernetes.io/pci-10de.present=true",
    "feature.node.kubernetes.io/pci-0302_10de.present=true",
    "feature.node.kubernetes.io/pci-0300_10de.present=true",
    "cloud.google.com/gke-accelerator=nvidia-l4",
    "eks.amazonaws.com/instance-gpu-manufacturer=nvidia",
    "karpenter.k8s.aws/instance-gpu-manufacturer=nvidia",
    "k8s.amazonaws.com/accelerator=nvidia-tesla-t4",
    "kubernetes.azure.com/accelerator=nvidia",
]
OTHER_NODES = [f"{GPU_LABEL}=false", "karpenter.k8s.aws/instance-gpu-manufacturer=amd"]

JOB = """
import time, gpu_node_exporter
timer = gpu_node_exporter.StepTimer(job_name="bert")
for _ in range(3):
    with timer.step():
        pass
time.sleep(3600)
"""


def dry_run(cluster, rendered):
    # A Pod is admitted only once its service account exists, and the dry run makes none.
    for pod in rendered.all("Pod"):
        del pod["spec"]["serviceAccountName"]
    listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": rendered.objects})
    strict = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    return cluster.kubectl("create", *strict, "--filename=-", stdin=listing)


@pytest.mark.parametrize("platform", PLATFORMS, ids=lambda path: path.stem)
def test_api_server_accepts_each_platform(cluster, platform):
    assert "daemonset" in dry_run(cluster, render(*WITH_OPERATOR, f"--values={platform}"))


def test_api_server_accepts_every_option_and_refuses_a_misspelt_field(cluster):
    assert "networkpolicy" in dry_run(cluster, render(*WITH_OPERATOR, **EVERYTHING))
    with pytest.raises(Refused, match="readOnlyRootFileSystem"):
        dry_run(cluster, render(securityContext={"readOnlyRootFileSystem": True}))


def test_lands_on_each_kind_of_gpu_node_and_on_no_other(cluster, release):
    """The other nodes are only API objects, tainted as not ready and for their GPUs."""
    taints = [
        {"key": "nvidia.com/gpu", "effect": "NoSchedule"},
        {"key": "x", "effect": "NoExecute"},
    ]
    names = {label: f"other-{index}" for index, label in enumerate(GPU_NODES + OTHER_NODES)}
    for label, name in names.items():
        labels = dict([label.split("=")], **{"kubernetes.io/os": "linux", "pretend": "true"})
        metadata = {"name": name, "labels": labels}
        cluster.apply(
            {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"taints": taints}}
        )
    cluster.label_node(f"{GPU_LABEL}-")

    def wanted_nodes():
        terms = [p["spec"]["affinity"]["nodeAffinity"] for p in release.pods()]
        return set(re.findall(rf"other-\d+|{NODE}", json.dumps(terms)))

    try:
        release.deploy()
        patiently(lambda: wanted_nodes() == {names[label] for label in GPU_NODES})
        daemon_set = ("daemonset", release.name)
        patiently(
            lambda: cluster.get(*daemon_set)["status"]["desiredNumberScheduled"] == len(GPU_NODES)
        )
    finally:
        release.helm("uninstall")
        cluster.kubectl("delete", "nodes", "--selector=pretend")
        cluster.kubectl("delete", "pods", release.selector, "--force")


@pytest.mark.parametrize("helm", ["helm", "helm3"])
def test_install_upgrade_and_uninstall(cluster, helm):
    release = Release(cluster, helm, helm)
    cluster.label_node(f"{GPU_LABEL}-")
    try:
        assert "helm test" in release.deploy()
        daemon_set = ("daemonset", f"{helm}-gpu-node-exporter")
        patiently(lambda: cluster.get(*daemon_set)["status"].get("observedGeneration"))
        assert not release.pods()

        # This node has no NVML. The pod must be Ready all the same, and `helm test` must object.
        cluster.label_node(f"{GPU_LABEL}=true")
        first = release.ready_pod()
        scrape_until(first, lambda m: m.value("gpu_driver_status", status="no_library"))
        passed, log = release.test()
        assert not passed
        assert "no_library" in log

        release.deploy(f"--values={CHART}/platforms/demo.yaml", compat="dcgm")
        second = release.ready_pod(replacing=first)
        scrape_until(second, lambda m: len(m.select("DCGM_FI_DEV_GPU_TEMP")) == 8)
        passed, log = release.test()
        assert passed
        assert "8 of 8 GPUs up" in log
        assert restarts(second) == 0

        kinds = "daemonsets,services,serviceaccounts,configmaps,servicemonitors,prometheusrules"
        installed = {item["kind"] for item in cluster.get(kinds, release.selector)["items"]}
        assert len(installed) == len(kinds.split(","))
        release.helm("uninstall")
        patiently(lambda: not release.pods() and not cluster.get(kinds, release.selector)["items"])
    finally:
        release.uninstall()


def test_unprivileged_pod_reports_the_host(cluster, sandbox, release, tmp_path):
    release.deploy(demo=True)
    pod = release.ready_pod()

    status = release.execute(pod, "exporter", "cat", "/proc/self/status")
    status = dict(line.split(":\t", 1) for line in status.splitlines())
    assert status["Uid"].split() == status["Gid"].split() == ["19842"] * 4
    assert (int(status["CapBnd"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    assert "GPU_NODE_EXPORTER_SERVICE_HOST" not in release.execute(pod, "exporter", "env")
    for command, refusal in [
        ("touch /tmp/file", "Read-only file system"),
        ("ls /run/secrets/kubernetes.io", "No such file"),
        ("ls /host/root/var/lib/kubelet/pods", "Permission denied"),
        ("ls /host/root/var/log/pods", "Permission denied"),
    ]:
        with pytest.raises(Refused, match=refusal):
            release.execute(pod, "exporter", *command.split())

    # The pod's own interface is eth0, and its memory limit is far below the host's.
    metrics = scrape_until(pod, lambda m: m.select("gpu_up"))
    interfaces = metrics.by("device", "host_network_receive_bytes_total")
    assert UPLINK in interfaces
    assert "eth0" not in interfaces
    assert metrics.value("host_memory_total_bytes") == psutil.virtual_memory().total
    assert metrics.value("host_cpus") == os.cpu_count()
    assert set(metrics.by("device", "host_disk_reads_total")) <= set(os.listdir("/sys/block"))
    assert metrics.select("host_disk_reads_total")
    sizes = metrics.by("mountpoint", "host_filesystem_size_bytes")
    assert sizes["/"] == psutil.disk_usage("/").total
    assert not [point for point in sizes if point.startswith(("/host", "/etc"))]
    assert set(metrics.by("collector", "gpu_exporter_collector_success").values()) == {1}

    report = release.execute(pod, "exporter", "gpu-node-exporter", "doctor")
    assert "/host/root" in report

    # The release file stops the worker, which is what holds the driver open.
    def workers():
        return sandbox.run("ps", "--no-headers", "-o", "args", "-u", "19842").count("worker")

    assert workers() == 1
    sandbox.run("touch", "/run/gpu-node-exporter/release")
    try:
        scrape_until(pod, lambda m: m.value("gpu_driver_status", status="released"))
        patiently(lambda: workers() == 0)
    finally:
        sandbox.run("rm", "/run/gpu-node-exporter/release")
    scrape_until(pod, lambda m: m.value("gpu_driver_up"))


def test_serves_the_step_times_of_a_job_in_another_pod(cluster, sandbox, release):
    release.deploy(demo=True, training={"directory": "/var/lib/steps"})
    pod = release.ready_pod()
    sandbox.run("chmod", "1777", "/var/lib/steps")
    container = {
        "name": "job",
        "image": EXPORTER,
        "command": ["python3", "-c", JOB],
        "securityContext": {"runAsUser": 1000},
        "env": [{"name": "GPU_NODE_EXPORTER_TRAINING_DIRECTORY", "value": "/steps"}],
        "volumeMounts": [{"name": "steps", "mountPath": "/steps"}],
    }
    volumes = [{"name": "steps", "hostPath": {"path": "/var/lib/steps"}}]
    cluster.start_pod("job", containers=[container], volumes=volumes)
    try:
        scrape_until(pod, lambda m: m.value("training_steps_total", job_name="bert") == 3)
    finally:
        cluster.kubectl("delete", "pod", "job")


def test_least_privilege_still_serves_gpus_and_host(cluster, release):
    release.deploy(
        demo=True, attribution={"enabled": False}, hostRoot={"enabled": False}, releaseFile=""
    )
    metrics = scrape_until(release.ready_pod(), lambda m: len(m.select("gpu_up")) == 8)
    assert metrics.value("host_network_receive_bytes_total", device=UPLINK) is not None
    assert not [
        s for s in metrics.samples if re.match("host_filesystem|gpu_workload|gpu_alloc", s.name)
    ]
    assert set(metrics.by("collector", "gpu_exporter_collector_success").values()) == {1}


def test_leaves_the_node_while_the_gpu_operator_upgrades_the_driver(cluster, release):
    label = "nvidia.com/gpu.deploy.client"
    metadata = {"name": "nvidia"}
    cluster.apply(
        {
            "apiVersion": "node.k8s.io/v1",
            "kind": "RuntimeClass",
            "metadata": metadata,
            "handler": "runc",
        }
    )
    cluster.label_node(f"{label}=true")
    release.deploy(f"--values={CHART}/platforms/gpu-operator.yaml")
    release.ready_pod()
    cluster.label_node(f"{label}=paused-for-driver-upgrade")
    patiently(lambda: not release.pods())
    cluster.label_node(f"{label}=true")
    assert release.ready_pod()["spec"]["runtimeClassName"] == "nvidia"
