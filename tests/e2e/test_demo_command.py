"""`kvpool demo` as a user runs it: engines that start cold, each process with its own hash seed."""

import json
import subprocess
import sys

import pytest


@pytest.mark.timeout(1200)
def test_the_demo_answers_from_the_pool():
    argv = [sys.executable, "-m", "vllm_kvpool.cli.main", "demo", "--json"]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Starting two engines" in done.stderr
    report = json.loads(done.stdout)
    assert report["cached_tokens"] == report["prompt_tokens"] - 1 > 3000
    assert report["outputs_agree"]
    assert report["pooled"]["text"] == report["computed"]["text"] != ""
