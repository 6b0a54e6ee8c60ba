"""A folder stays small enough to take in at a glance."""

from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
MAX_MODULES = 12


def test_no_folder_has_more_than_twelve_modules():
    """A C++ source and its header are one module."""
    modules = {
        path.relative_to(ROOT).with_suffix("")
        for top in ("vllm_kvpool", "csrc", "tests", "testkit", "benchmarks")
        for path in (ROOT / top).rglob("*")
        if path.suffix in (".py", ".pyi", ".cpp", ".h")
    }
    counts = Counter(str(module.parent) for module in modules)
    assert counts["vllm_kvpool"] > 0
    assert {folder: count for folder, count in counts.items() if count > MAX_MODULES} == {}
