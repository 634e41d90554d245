"""What a container hears from the master."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from sateen import _arguments, _native
from sateen._errors import FailedError


@dataclass(frozen=True)
class Message:
    """From `sateen send` or a handler, which waits for the answer. Dropping it rejects it."""

    name: str
    values: dict[str, str]
    _sent: _native.Message = field(repr=False, compare=False)

    def acknowledge(self) -> None:
        """Says that it has been handled."""
        self._sent.answer(None)

    def reject(self, reason: str) -> None:
        """Says that it could not be handled, which fails the sender's command."""
        self._sent.answer(_arguments.text(reason, "reason"))


@dataclass(frozen=True)
class Resized:
    """This container's group has a new size."""

    instances: int


@dataclass(frozen=True)
class SecretChanged:
    """A secret was added, renewed or removed."""

    name: str


@dataclass(frozen=True)
class LogLevels:
    """This container's log levels. Each is error, warn, info, debug or trace."""

    default: str
    loggers: dict[str, str]


@dataclass(frozen=True)
class Stop:
    """This container should exit now."""


Event: TypeAlias = Message | Resized | SecretChanged | LogLevels | Stop
"""Later versions may add kinds."""

_KINDS: dict[str, Callable[..., Event]] = {
    "message": Message,
    "instances": Resized,
    "secret": SecretChanged,
    "levels": LogLevels,
    "stop": Stop,
}


class Events:
    """A container's events, from `Job.events`."""

    def __init__(self, native: _native.Events, is_closed: Callable[[], bool]) -> None:
        self._native, self._is_closed = native, is_closed

    @property
    def log_levels(self) -> LogLevels:
        """As of the last event."""
        return LogLevels(*self._native.log_levels())

    def wait(self, timeout: float | None = None) -> Event | None:
        """The next event, or None after `timeout` seconds. A training loop can poll with 0."""
        event = self._native.wait(_arguments.seconds(timeout))
        return None if event is None else _KINDS[event[0]](*event[1:])

    def __iter__(self) -> Iterator[Event]:
        """Gives each event, and ends after `Stop` or when the connection is closed."""
        while True:
            try:
                event = self.wait()
            except FailedError:
                if self._is_closed():
                    return
                raise
            if event is not None:
                yield event
            if isinstance(event, Stop):
                return
            # So that a message which the loop's body has let go is rejected now.
            del event
