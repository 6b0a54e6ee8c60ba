"""The erasures that a rank has read of, since a store can lose its marks or be down."""

import threading

MAX_SALTS = 65536  # past that, the one that was asked about longest ago is forgotten


class SeenErasures:
    """Safe on any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._erased_ms: dict[str, int] = {}  # by salt tag

    def latest(self, salt_tag: str, erased_ms: int) -> int:
        """The latest time that any call has given for that salt, this one included."""
        with self._lock:
            if erased_ms := max(erased_ms, self._erased_ms.pop(salt_tag, 0)):
                self._erased_ms[salt_tag] = erased_ms
            if len(self._erased_ms) > MAX_SALTS:
                del self._erased_ms[next(iter(self._erased_ms))]
        return erased_ms
