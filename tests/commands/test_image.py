"""deploy/Dockerfile and docs/ascend.md work with no package index. No Docker engine is needed:
a new virtual environment stands for the official image."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement

from testkit.commands import fill

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
*BUILD, INSTALL = re.findall(r"^RUN (.+)", DOCKERFILE, re.MULTILINE)
PAGE = re.findall(r"^```sh\n(.+?)\n```", (ROOT / "docs/ascend.md").read_text(), re.M | re.S)


def test_the_page_the_dockerfile_and_the_manifests_agree():
    _, _, docker_build, build, _ = PAGE
    assert build.splitlines() == BUILD
    assert docker_build in DOCKERFILE
    manifests = "".join(path.read_text() for path in ROOT.glob("deploy/kubernetes/*.yaml"))
    assert {*re.findall(r"image: (\S+)", manifests)} == {re.search(r"-t (\S+)", docker_build)[1]}


def copy_build_context(folder):
    """Of the tracked files, those that .dockerignore lets through."""
    kept = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    files = subprocess.check_output(["git", "ls-files", *kept], cwd=ROOT, text=True).splitlines()
    folder.mkdir()
    subprocess.run(["cp", "--parents", *files, folder], cwd=ROOT, check=True)


def in_the_image():
    """tests/hosts/settings/test_vllm_sources.py checks that the hosts bring these."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = project["project"]["dependencies"] + project["build-system"]["requires"]
    return [line for line in needed if Requirement(line).name != "nanobind"]


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_a_wheel_builds_installs_and_runs_with_no_index(tmp_path):
    image, source, carried = tmp_path / "image", tmp_path / "src", tmp_path / "host/dist"
    subprocess.run([sys.executable, "-m", "venv", image], check=True)
    copy_build_context(source)
    online = os.environ | {"PATH": f"{image}/bin:{os.environ['PATH']}"}
    offline = {"PATH": f"{image}/bin:{os.defpath}", "PIP_CONFIG_FILE": os.devnull}

    def run(command, folder, env=offline):
        done = subprocess.run(
            command, shell=True, cwd=folder, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    packages = " ".join(f"'{line}'" for line in [*in_the_image(), "typing_extensions"])
    run(f"pip install {packages}", tmp_path, online)  # vLLM brings the last, which obstore needs
    _, download, _, _, install_by_hand = PAGE
    python = "{}.{}".format(*sys.version_info)
    run(download.replace("aarch64", platform.machine()).replace("3.12", python), source, online)

    for command in BUILD:
        run(command, source)
    shutil.copytree(source / "dist", carried)
    shutil.rmtree(source)
    run("pip uninstall --yes nanobind", tmp_path)

    fill(tmp_path / "pool", 3)
    stats = """kvpool stats --json --kv-transfer-config '{"kv_connector": "AscendStoreConnector",
        "kv_role": "kv_both", "kv_connector_extra_config": {"fs_storage_path": "pool"}}'"""
    install = INSTALL.replace("/opt/vllm-kvpool", str(carried))
    default = re.search(r"^ARG (EXTRAS=.*)", DOCKERFILE, re.MULTILINE)[1]
    for command in (install_by_hand, f"EXTRAS=; {install}", f"{default}; {install}"):
        run("pip uninstall --yes vllm-kvpool", tmp_path)
        run(command, carried.parent)
        assert re.findall(r'"objects": (\d+)', run(stats, tmp_path))[-1] == "3"
    run("python3 -c 'import obstore; from vllm_kvpool import _acl, _arena, _copy'", tmp_path)
