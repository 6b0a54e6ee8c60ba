"""Shows that a step of a command, which can take minutes, is still under way."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm


@contextmanager
def progress(step: str, total_bytes: int = 0) -> Iterator[Callable[[int], object]]:
    """Gives a function that adds to the bytes done, which are shown if there is a total."""
    interval_s = 0.5 if sys.stderr.isatty() else 10
    has_ended = threading.Event()

    def tick() -> None:
        with suppress(OSError):
            while not has_ended.wait(interval_s):
                bar.display()

    bar = tqdm(
        desc=step,
        total=total_bytes,
        bar_format=None if total_bytes else "{desc} ... {elapsed}",
        mininterval=interval_s,
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
    )
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield bar.update
    finally:
        has_ended.set()
        ticker.join()
        with suppress(OSError):  # which would hide the Ctrl-C that has ended a pipe's reader
            bar.close()
