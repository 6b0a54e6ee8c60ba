"""Says which of a file's launches the connector accepts.

The exit code is 0 if the connector answered for every launch, 1 if not, and 2 for a bad file.
"""

import argparse
import sys

from tests.hosts.launches import file
from tests.hosts.launches.verdicts import judge


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.hosts.launches", description=__doc__)
    parser.add_argument(
        "file", help="a JSON list of launches, such as tests/hosts/launches/own.json"
    )
    try:
        listed = file.read(parser.parse_args(argv).file)
    except file.BadFile as error:
        parser.error(str(error))
    launches = [launch for launch in listed if not launch.uses_ucm]
    if skipped := len(listed) - len(launches):
        print(f"skipped {skipped} with UCM", flush=True)
    return report(launches, judge(launches))


def report(launches, verdicts):
    for launch, verdict in zip(launches, verdicts, strict=True):
        if verdict.note:
            print(f"note {launch.source}: {verdict.note}")
        if verdict.status != "accepted":
            print(f"{verdict.status} {launch.source}: {verdict.reason}")
    statuses = [verdict.status for verdict in verdicts]
    print(f"accepted {statuses.count('accepted')} of {len(launches)}")
    return 1 if "error" in statuses else 0


if __name__ == "__main__":
    sys.exit(main())
