"""Shows that a step of an engine's work, which can take minutes, is still under way."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm


@contextmanager
def progress(step: str) -> Iterator[None]:
    interval_s = 0.5 if sys.stderr.isatty() else 10
    has_ended = threading.Event()

    def tick() -> None:
        with suppress(OSError):
            while not has_ended.wait(interval_s):
                bar.display()

    bar = tqdm(desc=step, bar_format="{desc} ... {elapsed}")
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        has_ended.set()
        ticker.join()
        with suppress(OSError):  # which would hide the Ctrl-C that has ended a pipe's reader
            bar.close()
