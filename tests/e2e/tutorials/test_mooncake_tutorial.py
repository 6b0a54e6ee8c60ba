"""docs/tutorials/mooncake.md works as it is written."""

import re
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from testkit.engines import CHECKOUT
from tests.e2e.support.pages import Host, Page


def test_installing_mooncake(rig, tmp_path):
    page, host = Page("mooncake.md"), Host(rig, tmp_path)
    # This host has no network, so check that the first two commands name what the rest runs on.
    libraries, wheel = page.blocks.pop(0)[0], page.blocks.pop(0)[0]
    host.run(libraries.replace("apt-get install -y", "dpkg --status"))
    name, version = wheel.removeprefix("pip install").strip().split("==")
    assert metadata.version(name) == version

    with page.serve(host, 50051):
        page.run(host)
        doctor = page.blocks[0][0]
        assert "round trip" in page.run(host).splitlines()[-1]
    assert not page.blocks

    failed = host.run(doctor, check=False)
    assert failed.returncode == 1
    assert re.search("no Mooncake master answers.*Connection refused", failed.stdout)


@pytest.mark.parametrize(
    ("in_image", "is_kept"), [("0.3.11.post1", False), ("0.3.13", True), ("0.3.14.post1", True)]
)
def test_only_an_images_mooncake_that_is_too_old_is_replaced(in_image, is_kept):
    page = (CHECKOUT / "docs/tutorials/mooncake.md").read_text()
    (wanted,) = re.findall(r"^pip install '?(mooncake-transfer-engine-npu[^'\s]*)'?$", page, re.M)
    assert Requirement(wanted).specifier.contains(in_image) is is_kept


def test_the_usual_failures_quote_real_messages():
    page = (CHECKOUT / "docs/tutorials/mooncake.md").read_text().partition("## Usual failures")[2]
    backends = CHECKOUT / "vllm_kvpool/backends"
    files = [*backends.glob("mooncake/**/*.py"), backends / "_confirm.py"]
    source = "".join(file.read_text() for file in files)
    quoted = re.findall(r"^\| `([^`]+)`", page, re.MULTILINE)
    assert quoted and [message for message in quoted if message not in source] == []
