"""The installed package, run away from the checkout. These tests need a package index."""

import shutil
import subprocess
import sys

import pytest

from tests.support.exporter import Exporter
from tests.support.programs import ROOT, require


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_of_the_project(folder):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "exporter", folder / "exporter", ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(project):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", project / "dist", project)
    return next(project.glob("dist/*.whl"))


def git_url(project):
    git = [require("git"), "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        run(*git, *step)
    return f"git+file://{project}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_without_extras_serves_the_demo(tmp_path, source):
    project, programs = copy_of_the_project(tmp_path / "project"), tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "--constraint", ROOT / "constraints.txt", source(project))
    shutil.rmtree(project)

    command = [programs / "gpu-node-exporter"]
    with Exporter(tmp_path, "--demo", command=command) as exporter:
        metrics = exporter.scrape_until(lambda m: sum(m.by("gpu", "gpu_up").values()) == 8)
        assert metrics.value("host_memory_total_bytes") > 0
        assert "NVIDIA H100" in exporter.get("/")
        assert exporter.children()[0].cmdline()[0].startswith(str(programs))

    flags = ["--web.listen-address=127.0.0.1:0", "--kubelet.socket=x"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert (result.returncode, "`kubernetes` extra" in result.stderr) == (2, True)
