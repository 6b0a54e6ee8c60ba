"""An installed wheel serves the main job away from the checkout, and each source is whole.

pip builds a wheel from an sdist or a git URL too, so the C++ is compiled only once here.
"""

import os
import subprocess
import sys
import tarfile
from importlib.metadata import distributions
from pathlib import Path

import psutil
import pytest

from testkit.engines import CHECKOUT
from testkit.rig import prompt

BUILD_INPUTS = ("vllm_kvpool", "csrc", "CMakeLists.txt", "setup.py", "pyproject.toml")


def run(*argv, cwd=None, **env):
    argv = [str(word) for word in argv]
    done = subprocess.run(
        argv, cwd=cwd, env=os.environ | env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tracked(*folders):
    names = run("git", "ls-files", "-z", *folders, cwd=CHECKOUT).split("\0")
    return [name for name in names if (CHECKOUT / name).is_file()]


def archived(sdist):
    """The paths in an sdist, without its top folder."""
    with tarfile.open(sdist) as archive:
        return {name.partition("/")[2] for name in archive.getnames()}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The wheel is built from the sdist, in a clean environment, as a release would be."""
    copy = tmp_path_factory.mktemp("source")
    run("cp", "--parents", *tracked(), copy, cwd=CHECKOUT)
    run(sys.executable, "-m", "build", copy)
    return copy / "dist"


@pytest.mark.soak
def test_the_sdist_has_every_file_that_a_build_needs(dist):
    (sdist,) = dist.glob("*.tar.gz")
    assert set(tracked(*BUILD_INPUTS)) <= archived(sdist)


def test_a_git_clone_packages_every_file_that_a_build_needs(tmp_path):
    run("git", "clone", "--quiet", "--depth=1", CHECKOUT.as_uri(), tmp_path)
    run(
        sys.executable,
        "-m",
        "build",
        "--sdist",
        "--no-isolation",
        "--skip-dependency-check",
        tmp_path,
    )
    (sdist,) = tmp_path.glob("dist/*.tar.gz")
    assert set(tracked(*BUILD_INPUTS)) <= archived(sdist)


@pytest.mark.soak
def test_the_wheel_built_from_the_sdist_is_whole_and_serves_a_hit(rig, gqa, dist):
    (wheel,) = dist.glob("*.whl")
    target = rig.path("site")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run(*pip, "--no-cache-dir", "--target", target, wheel, cwd=rig.folder)

    # The checkout is installed too, and would quietly supply whatever this install lacks.
    assert (target / "vllm_kvpool/py.typed").exists()
    assert [name for name in tracked("vllm_kvpool") if not (target / name).exists()] == []
    (installed,) = distributions(path=[str(target)])
    assert installed.entry_points.select(group="vllm.general_plugins")
    required = [line for line in installed.requires if "extra ==" not in line]
    assert not [line for line in required if line.startswith(("torch", "vllm", "mooncake"))]

    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(target), os.getenv("PYTHONPATH")]))}
    assert "doctor" in run(target / "bin/kvpool", "--help", cwd=rig.folder, **env)
    engine, tokens = rig.engine(gqa, rig.pool(), env=env), prompt(257)
    assert [engine.hit(tokens), engine.hit(tokens)] == [0, 256]
    processes = psutil.Process(engine.process.pid).children(recursive=True)
    mapped = {Path(region.path) for process in processes for region in process.memory_maps()}
    assert {p.parents[1] for p in mapped if p.parent.name == "vllm_kvpool"} == {target}
