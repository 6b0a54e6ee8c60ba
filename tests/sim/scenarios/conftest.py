"""Runs each scenario under each scheduler of the host. See `make sim`."""

from collections import Counter

import pytest

from testkit.sim.engine import core, host
from testkit.sim.engine.refusals import RefusedAsExpected
from testkit.sim.engine.schedulers import CHOICES
from testkit.sim.world import World

SETUPS = pytest.StashKey[dict]()  # of the engines that each scenario started, by `_scenario`
FAILED = pytest.StashKey[bool]()
REPEAT = "no engine of this scenario can run this scheduler"


def pytest_configure(config):
    config.stash[SETUPS] = {}


def _scenario(item):
    """The same for all of a scenario's runs under different schedulers."""
    others = {name: value for name, value in item.callspec.params.items() if name != "world"}
    return item.function, repr(others)


@pytest.fixture(params=CHOICES)
def world(request, tmp_path):
    """On the file backend. Each byte is checked throughout, and each block at the end.

    Engines run the scheduler that the parameter names if their set-up allows it, else the default.
    """
    with World(folder=tmp_path, scheduler=request.param) as world:
        yield world
        request.config.stash[SETUPS][_scenario(request.node)] = world.open_setups
        if not request.node.stash.get(FAILED, False):
            world.settle()


@pytest.fixture
def plain_world():
    """Its engines run the default scheduler, unless a scenario names another."""
    with World() as world:
        yield world


def pytest_runtest_setup(item):
    """Leaves out a run that would only repeat the default scheduler's."""
    if "world" in item.fixturenames:
        setups = item.config.stash[SETUPS].get(_scenario(item))
        choice = CHOICES[item.callspec.params["world"]]
        if setups and not any(map(choice.fits, setups)):
            pytest.skip(REPEAT)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except RefusedAsExpected as refusal:
        item.user_properties.append(("refused", str(refusal)))
    except BaseException:
        item.stash[FAILED] = True
        raise


def pytest_report_teststatus(report):
    if report.skipped and REPEAT in str(report.longrepr):
        return "deselected", "", ""
    if report.when == "call" and "refused" in dict(report.user_properties):
        return "refused", "r", "REFUSED"
    return None


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"scheduler classes that ran on {host.NAME}")
    for line in core.describe_schedulers():
        terminalreporter.line(line)
    refused = terminalreporter.stats.get("refused", [])
    for why, count in Counter(dict(run.user_properties)["refused"] for run in refused).items():
        terminalreporter.line(f"{count} set-ups were refused, as they must be. {why}")
