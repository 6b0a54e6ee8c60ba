"""Keeps `make quick` quick: a test here starts no process, calls no server and reads no host."""

import sys
import sysconfig

import pytest

from testkit.hosts.selected import HOSTS

ELSEWHERE = "docs/development.md says in which folder such a test belongs"
STARTS_A_PROCESS = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"}
STANDARD_LIBRARY, PACKAGES = map(sysconfig.get_path, ("stdlib", "purelib"))

_in_a_unit_test = False


def _audit(event, arguments):
    if not _in_a_unit_test:
        return
    if event in STARTS_A_PROCESS and not _a_package_asked():
        pytest.fail(f"a unit test may not start a process. {ELSEWHERE}")
    if event == "socket.connect" and not _a_package_asked():  # as a fork server's client does
        pytest.fail(f"a unit test may not call a server. {ELSEWHERE}")
    if event == "open" and str(arguments[0]).startswith(str(HOSTS)):
        pytest.fail(f"a unit test may not read a host's files. {ELSEWHERE}")


def _a_package_asked():
    """Importing vLLM or torch runs small programs that describe the machine."""
    frame = sys._getframe(2)
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(PACKAGES):
            return True
        if not file.startswith((STANDARD_LIBRARY, "<frozen")):
            return False
        frame = frame.f_back
    return False


def _guarded():
    global _in_a_unit_test  # noqa: PLW0603
    _in_a_unit_test = True
    try:
        return (yield)
    finally:
        _in_a_unit_test = False


# Hooks and not a fixture, so that fixtures of every scope run under the guard.
pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(_guarded)
sys.addaudithook(_audit)
