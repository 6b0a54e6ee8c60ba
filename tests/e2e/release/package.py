"""A release itself, taken from git history."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

FIRST, LAST = "30af946", "ec0b6bb"  # both have the version 0.1.0
_CHECKOUT = Path(__file__).parents[3]


def released_package(commit=FIRST):
    """A folder for PYTHONPATH that holds the release's `vllm_kvpool`. It is built once."""
    folder = _CHECKOUT / ".venv" / "releases" / f"{commit}-{sys.implementation.cache_tag}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            _build(commit, Path(work)).rename(folder)
    return folder.resolve()


def package_folders(engine):
    """Where the C++ modules that an engine has loaded come from."""
    processes = psutil.Process(engine.process.pid).children(recursive=True)
    mapped = {Path(region.path) for process in processes for region in process.memory_maps()}
    return {path.parents[1] for path in mapped if path.parent.name == "vllm_kvpool"}


def _build(commit, work):
    source, build = work / "source", work / "build"
    source.mkdir()
    # A shallow clone lacks the commit, and needs `git fetch --unshallow`.
    _run("git", "-C", _CHECKOUT, "archive", f"--output={work / 'source.tar'}", commit)
    _run("tar", "-xf", work / "source.tar", "-C", source, "vllm_kvpool", "csrc", "CMakeLists.txt")
    # Unoptimised and in few compiler runs, since it moves only a few blocks.
    quick = (
        "-DCMAKE_BUILD_TYPE=None",
        "-DCMAKE_UNITY_BUILD=ON",
        "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0",
    )
    _run("cmake", "-S", source, "-B", build, f"-DPython_EXECUTABLE={sys.executable}", *quick)
    _run("cmake", "--build", build, "--parallel", "2")
    for module in build.glob("*.so"):
        shutil.copy(module, source / "vllm_kvpool")
    return source


def _run(*argv):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True)
    assert done.returncode == 0, f"cannot build the release:\n{done.stdout}{done.stderr}"
