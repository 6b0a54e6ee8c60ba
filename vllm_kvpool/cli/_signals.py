"""Lets a command clean up when it is told to stop. `main` then exits with 130."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interruptible() -> AbstractContextManager[None]:
    """SIGTERM and a hang-up raise KeyboardInterrupt, as Ctrl-C does."""
    return _handled_by(_interrupt_once)


def uninterruptible() -> AbstractContextManager[None]:
    return _handled_by(signal.SIG_IGN)


def _interrupt_once(*_: object) -> None:
    """A second Ctrl-C must not cut the clean-up short."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


@contextmanager
def _handled_by(handler: Callable[..., Any] | signal.Handlers) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    before = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number, old in before.items():
        signal.signal(number, old if old is signal.SIG_IGN else handler)
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)
