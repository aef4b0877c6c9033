"""`helm test`: scrape one exporter through the Service, and require a working GPU driver."""

import base64
import http.client
import os
import socket
import ssl
import sys
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

CREDENTIALS = Path("/credentials")
PATIENCE_SECONDS = 30


def connect() -> socket.socket:
    plain = socket.create_connection((os.environ["HOST"], int(os.environ["PORT"])), timeout=15)
    if "SERVER_NAME" not in os.environ:
        return plain
    context = ssl.create_default_context(cafile=CREDENTIALS / "ca.crt")
    if (CREDENTIALS / "tls.crt").exists():
        context.load_cert_chain(CREDENTIALS / "tls.crt", CREDENTIALS / "tls.key")
    return context.wrap_socket(plain, server_hostname=os.environ["SERVER_NAME"])


def authorization() -> dict[str, str]:
    if not (CREDENTIALS / "username").exists():
        return {}
    pair = b":".join((CREDENTIALS / key).read_bytes().strip() for key in ("username", "password"))
    return {"Authorization": "Basic " + base64.b64encode(pair).decode()}


def scrape() -> str:
    connection = http.client.HTTPConnection(os.environ["HOST"], int(os.environ["PORT"]))
    connection.sock = connect()
    connection.request("GET", "/metrics", headers=authorization())
    reply = connection.getresponse()
    if reply.status != 200:
        sys.exit(f"/metrics answered {reply.status} {reply.reason}; check the `web` values")
    return reply.read().decode()


def check() -> str | None:
    """What may still come right by waiting, or None when all is well."""
    try:
        samples = [s for family in text_string_to_metric_families(scrape()) for s in family.samples]
    except ssl.SSLError as error:
        sys.exit(f"TLS failed: {error}; check the `web` values")
    except (OSError, http.client.HTTPException) as error:
        return f"no exporter answered: {error!r}"
    for status in (s.labels["status"] for s in samples if s.name == "gpu_driver_status"):
        if status == "starting":
            return "the GPU driver is still starting"
        if status not in ("ok", "released"):
            sys.exit(f"the GPU driver's status is {status}; the exporter's log has the remedy")
    up = [s.value for s in samples if s.name == "gpu_up"]
    print(f"{len(samples)} series, {sum(up):.0f} of {len(up)} GPUs up")
    return None


deadline = time.monotonic() + PATIENCE_SECONDS
while problem := check():
    if time.monotonic() > deadline:
        sys.exit(problem)
    time.sleep(1)
