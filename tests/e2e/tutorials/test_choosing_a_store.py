"""docs/tutorials/choosing-a-store.md works as it is written."""

from tests.e2e.support.pages import Host, Page


def test_the_store_is_checked_and_measured_and_keeps_nothing(rig, tmp_path):
    page, host = Page("choosing-a-store.md"), Host(rig, tmp_path)
    checks = page.run(host)
    assert f"connected to file in {host.home}/kvpool" in checks and "round trip" in checks
    speeds = page.run(host)
    assert f"{host.home}/kvpool" in speeds and "144 MiB" in speeds and "iB/s" in speeds
    assert not list(host.home.rglob("*.safetensors"))
    assert not page.blocks
