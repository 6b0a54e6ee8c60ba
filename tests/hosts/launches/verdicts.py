"""Runs launches in a process of their host, since a process can import only one vLLM."""

import subprocess
import tempfile
from pathlib import Path
from typing import Literal

import msgspec

from testkit.hosts import launch as hosts
from tests.hosts.launches.file import RELEASE_OF


class Verdict(msgspec.Struct, frozen=True):
    # "refused" is the connector's answer. "error" is any other failure: the host's or this tool's.
    status: Literal["accepted", "refused", "error"]
    reason: str = ""
    loads: bool = False  # these three describe an accepted launch
    saves: bool = False
    opens_store: bool = False
    note: str = ""  # why the model was only described, although testkit/families has its family


def judge(launches):
    """One `Verdict` for each launch, in order."""
    verdicts = {}
    for host, release in RELEASE_OF.items():
        if numbers := [n for n, launch in enumerate(launches) if launch.host == host]:
            found = _judge_on(release, [launches[number] for number in numbers])
            verdicts.update(zip(numbers, found, strict=True))
    return [verdicts[number] for number in range(len(launches))]


def _judge_on(release, launches):
    with tempfile.TemporaryDirectory(prefix="kvpool-launches-") as folder:
        asked, answered = Path(folder, "launches.json"), Path(folder, "verdicts.jsonl")
        asked.write_bytes(msgspec.json.encode(launches))
        answered.touch()
        arguments = ["-m", "tests.hosts.launches.engine", asked, answered]
        run = hosts.run(release, *arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        verdicts = msgspec.json.Decoder(Verdict).decode_lines(answered.read_bytes())
    last_words = "\n".join(run.stdout.splitlines()[-5:])
    died = Verdict("error", f"the host's process ended with code {run.returncode}:\n{last_words}")
    return verdicts + [died] * (len(launches) - len(verdicts))
