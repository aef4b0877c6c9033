"""From a hot GPU to a webhook, through the exporter, Prometheus and Alertmanager."""

import contextlib
import http.server
import json
import subprocess
import threading

from tests.alerts.lab import Lab
from tests.support.exporter import fetch
from tests.support.programs import eventually, free_port, require
from tests.support.simulated import Node


@contextlib.contextmanager
def webhook():
    """Yields a URL, and the list that the alerts sent to it are added to."""
    alerts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            alerts.extend(json.loads(body)["alerts"])
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", alerts
        finally:
            server.shutdown()


@contextlib.contextmanager
def alertmanager(folder, url):
    """Yields the address of an Alertmanager that sends everything to `url`."""
    route = {"receiver": "hook", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
    receiver = {"name": "hook", "webhook_configs": [{"url": url, "send_resolved": True}]}
    (folder / "config.yml").write_text(json.dumps({"route": route, "receivers": [receiver]}))
    address = f"127.0.0.1:{free_port()}"
    command = [
        require("prometheus-alertmanager"),
        f"--config.file={folder / 'config.yml'}",
        f"--storage.path={folder}",
        f"--web.listen-address={address}",
        "--cluster.listen-address=",
    ]
    with subprocess.Popen(command) as process:
        try:
            eventually(lambda: fetch(f"http://{address}/-/ready"), timeout=60)
            yield address
        finally:
            process.kill()


def test_an_overheating_gpu_is_reported_with_its_node_and_then_resolves(tmp_path):
    with Lab(tmp_path) as lab:
        url, received = lab.enter_context(webhook())
        address = lab.enter_context(alertmanager(lab.folder("alertmanager"), url))
        node = Node(tmp_path)
        lab.add_node("hot", node.path, labels={"node": "gpu-17"})
        managers = [{"static_configs": [{"targets": [address]}]}]
        # One scrape that a loaded machine misses would start the alert's minute again.
        prometheus = lab.start_prometheus(alerting={"alertmanagers": managers}, scrape_seconds=5)

        def delivered(status):
            return [a for a in received if a["status"] == status and "gpu" in a["labels"]]

        prometheus.wait_for('gpu_temperature_margin_celsius{gpu="3"} == 26')
        node.set_gpu(3, temperature=91)
        (alert,) = eventually(lambda: delivered("firing"), timeout=200)
        labels = alert["labels"]
        assert (labels["alertname"], labels["severity"]) == ("GpuTemperatureCritical", "critical")
        assert (labels["node"], labels["gpu"]) == ("gpu-17", "3")
        assert labels["uuid"] == "GPU-00000000-0000-4000-8000-000000000003"
        assert alert["annotations"]["description"] == "GPU 3 on gpu-17 is at 91 °C."

        node.set_gpu(3, temperature=60)
        (resolved,) = eventually(lambda: delivered("resolved"), timeout=60)
        assert resolved["labels"] == labels
