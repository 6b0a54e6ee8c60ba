"""`kvpool demo` as a user runs it: engines that start cold, each process with its own hash seed."""

import json
import subprocess
import sys

import pytest

from testkit.models import model

KVPOOL = [sys.executable, "-m", "vllm_kvpool.cli.main"]


def demo(*flags):
    done = subprocess.run([*KVPOOL, "demo", *flags], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Starting two engines" in done.stderr
    return done.stdout


@pytest.mark.timeout(1200)
def test_the_demo_answers_from_the_pool():
    report = json.loads(demo("--json"))
    assert report["cached_tokens"] == report["prompt_tokens"] - 1 > 3000
    assert report["outputs_agree"]
    assert report["pooled"]["text"] == report["computed"]["text"] != ""


@pytest.mark.timeout(1200)
def test_the_demo_hands_a_prompt_from_prefill_to_decode():
    lines = demo("--pd", "--model", str(model("gqa"))).split("\n")
    length = int(lines[1].split()[3].replace(",", ""))
    assert lines[5].startswith("Prefill, then decode")
    assert f" {length - 1:,} " in lines[5]
    assert "The outputs agree." in lines
