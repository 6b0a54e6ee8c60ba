"""Under `python -m testkit.hosts`, boots that host before any test imports its vLLM."""

import os

from testkit.hosts import launch

if launch.HOST_VARIABLE in os.environ:
    import testkit.sim.engine  # noqa: F401
