"""vLLM's real `EngineCore` with no device. Import this package before any part of vLLM."""

from testkit.sim.engine import host  # noqa: F401  # it picks the platform before vLLM does
