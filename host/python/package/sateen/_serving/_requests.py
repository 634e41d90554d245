"""Decides which state of a model each request sees."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType

from sateen import _native

PATIENCE = (0.05, 1.0)
"""The least and the most seconds after which a request is no longer waited for."""


@dataclass(eq=False)
class Request:
    snapshot: _native.Snapshot | None
    """None once it has ended. A task that it has started may still have it in its context."""
    as_of: float
    """When the snapshot was last known to be the latest."""
    dense_version: int
    began: float
    thread: int = field(default_factory=threading.get_ident)


_held: ContextVar[Mapping["Requests", Request]] = ContextVar("held", default=MappingProxyType({}))


class Requests:
    """Each request keeps one snapshot, in its thread or its task.

    A PyTorch module has one copy of its dense weights for all threads. So once it `is_shared`, new
    weights wait until the requests with the old ones have ended, and new requests wait with them.
    Beside a request that takes far longer than is usual, they take the old step instead.
    """

    def __init__(self, native: _native.Model) -> None:
        self.native, self.is_shared = native, False
        self.share: Callable[[_native.Snapshot], None] = lambda snapshot: None
        """Gives the shared copy a snapshot's dense weights."""
        self._open: dict[Request, None] = {}
        self._ended = threading.Condition()
        self._durations: deque[float] = deque([0.0], maxlen=64)

    def held(self) -> _native.Snapshot | None:
        request = _held.get().get(self)
        return request.snapshot if request else None

    def snapshot(self) -> _native.Snapshot:
        return self.held() or self.native.snapshot()

    def age(self) -> float:
        """Of what this request sees, or of what a new one would get at once."""
        request = _held.get().get(self)
        if not (request and request.snapshot):
            with self._ended:
                request = self._outdated(self.native.snapshot().dense_version())
        return time.monotonic() - request.as_of if request else self.native.age()

    def begin(self) -> Request:
        with self._ended:
            while True:
                age, snapshot, now = self.native.age(), self.native.snapshot(), time.monotonic()
                request = Request(snapshot, now - age, snapshot.dense_version(), now)
                if not (old := self._outdated(request.dense_version)):
                    break
                patience = min(max(2 * max(self._durations), PATIENCE[0]), PATIENCE[1])
                left = next(iter(self._open)).began + patience - now
                # Another task of this thread cannot end while the thread waits.
                if left <= 0 or any(it.thread == request.thread for it in self._open):
                    request = Request(old.snapshot, old.as_of, old.dense_version, now)
                    break
                self._ended.wait(left)
            self._open[request] = None
        _held.set({**_held.get(), self: request})
        return request

    def end(self, request: Request) -> None:
        with self._ended:
            request.snapshot = None
            del self._open[request]
            self._durations.append(time.monotonic() - request.began)
            if not self._open:
                self._ended.notify_all()
        _held.set({key: it for key, it in _held.get().items() if it.snapshot})

    def _outdated(self, dense_version: int) -> Request | None:
        """The latest open request, if it keeps these dense weights out of the shared copy."""
        last = next(reversed(self._open), None) if self.is_shared else None
        return last if last and last.dense_version != dense_version else None
