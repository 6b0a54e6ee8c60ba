"""The simulation, run long: random schedules, then many requests on one engine."""

import argparse
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from testkit.hosts import launch
from testkit.hosts.selected import NEWEST, STABLE

BATCH = 500  # schedules between two lines of progress
MAX_GROWTH = 0.01  # allocations kept for each request, over 100,000 of them
BURST = {"num_prompts": 1000, "num_tokens": 32 << 10, "block": 128, "exists_s_per_key": 0.0005}
MAIN = (launch.STOCK, STABLE, NEWEST)
OTHERS = [host for host in launch.HOSTS if host not in MAIN]


def soak(args):
    """Runs in the process of one host."""
    from testkit.sim.engine import core, host
    from testkit.sim.search.burst import count_hits
    from testkit.sim.search.explore import explore
    from testkit.sim.search.growth import growth_per_request
    from testkit.sim.world import World

    def say(text):
        print(f"{host.NAME}, {time.process_time():.0f} CPU-s: {text}", flush=True)

    seen = Counter()
    for done in range(0, args.schedules, BATCH):
        seen += explore(min(BATCH, args.schedules - done), args.seed + done)
        say(f"{seen['schedules']} schedules are clean")
    if seen:
        say(", ".join(f"{name}: {count}" for name, count in sorted(seen.items())))
    if args.requests:
        kept = growth_per_request(args.requests) * args.requests
        say(f"{kept:.0f} more allocations after {args.requests} requests")
        assert kept < MAX_GROWTH * max(args.requests, 100_000)
    if args.requests and not host.ASCEND:
        with World() as world:
            hits = count_hits(world, **BURST)
        say(f"{hits} of {BURST['num_prompts']} long, warm prompts that came at once hit")
        assert hits == BURST["num_prompts"]
    for line in core.describe_schedulers():
        say(line)


def replay(args):
    """Runs in the process of one host."""
    from testkit.sim.model import Model
    from testkit.sim.search.player import play
    from testkit.sim.search.schedule import Schedule

    schedule = eval(args.replay, {"Schedule": Schedule, "Model": Model})
    play(schedule.without_the_pool() if args.without_the_pool else schedule)
    print("The schedule is clean")


def run_on(host, args):
    """Returns whether all went well."""
    if args.host:
        schedules, seed, requests = args.schedules, args.seed, args.requests
    else:
        # Growth differs little between releases, so the main hosts take it and fewer schedules.
        schedules = BATCH if host in MAIN else -(-args.schedules // len(OTHERS))
        seed = args.seed + 10**6 * launch.HOSTS.index(host)
        requests = args.requests if host in MAIN else 0
    flags = [f"--schedules={schedules}", f"--seed={seed}", f"--requests={requests}"]
    return launch.run(host, "-m", "tests.sim.soak", "--inside", *flags).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", choices=launch.HOSTS, help="only this one")
    parser.add_argument("--schedules", type=int, default=10_000, help="over the other hosts")
    parser.add_argument("--requests", type=int, default=100_000, help="on each main host")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--replay", metavar="SCHEDULE", help="one that a failure has printed")
    parser.add_argument("--without-the-pool", action="store_true", help="for --replay")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        return replay(args) if args.replay else soak(args)
    if args.replay:
        command = ["-m", "tests.sim.soak", "--inside", *sys.argv[1:]]
        return launch.run(args.host or launch.STOCK, *command).returncode
    hosts = [args.host] if args.host else launch.HOSTS
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda host: run_on(host, args), hosts))
    failed = [host for host, ok in zip(hosts, passed, strict=True) if not ok]
    return f"The simulation failed on {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
