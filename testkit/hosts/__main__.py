"""Becomes a command on one host: `python -m testkit.hosts 0.35.0rc1 pytest tests/sim`."""

import argparse
import os

from testkit.hosts import launch

parser = argparse.ArgumentParser(prog="python -m testkit.hosts", description=__doc__)
parser.add_argument("host", choices=launch.HOSTS)
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
args = parser.parse_args()
os.execvpe(args.program, [args.program, *args.arguments], launch.environment(args.host))
