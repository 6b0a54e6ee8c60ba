"""`make sim`: runs the scenarios on one host. All other arguments go to pytest."""

import argparse
import sys

from testkit.hosts import launch

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--host", choices=launch.HOSTS, default=launch.STOCK)
args, for_pytest = parser.parse_known_args()
sys.exit(launch.run_scenarios(args.host, *for_pytest).returncode)
