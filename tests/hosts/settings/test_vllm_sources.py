"""What the unit tests take for granted of each release's vLLM."""

from importlib.metadata import Distribution
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from testkit.hosts.selected import HOSTS, NEWEST, each_release, vllm_source

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())


@each_release
def test_each_host_notes_when_an_engine_starts(release):
    assert 'self.instance_id = f"{time.time_ns()}"' in vllm_source(release, "config/vllm.py")


def test_the_newest_host_can_take_an_adapter_as_tensors():
    assert "    _lora_tensors: dict" in vllm_source(NEWEST, "lora/request.py")


def brought(release, distribution):
    """The names of what it requires on the images' Python, with no extra."""
    (info,) = (HOSTS / release).glob(f"{distribution}-*.dist-info")
    image = {"python_version": "3.12", "extra": ""}
    required = map(Requirement, Distribution.at(info).requires)
    return {
        canonicalize_name(each.name)
        for each in required
        if each.marker is None or each.marker.evaluate(image)
    }


def names(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


@each_release
def test_vllm_brings_all_that_we_need_so_that_a_wheel_installs_with_no_network(release):
    assert names(PROJECT["project"]["dependencies"]) - brought(release, "vllm") == set()


@each_release
def test_a_build_in_the_hosts_image_lacks_only_nanobind(release):
    in_image = brought(release, "vllm") | brought(release, "vllm_ascend")
    assert names(PROJECT["build-system"]["requires"]) - in_image == {"nanobind"}
