"""Discovery, elections and locks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sateen import _arguments, _native

_Value = TypeVar("_Value")


class Watch(Generic[_Value]):
    """A value that follows the store. Quick changes can be seen as one."""

    def __init__(self, native: _native.Watch, present: Callable[[Any], _Value]) -> None:
        self._native, self._present = native, present

    @property
    def current(self) -> _Value:
        """As of the last wait, or else of when the watch began."""
        return self._present(self._native.current())

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for a change, and says whether there was one within `timeout` seconds."""
        return self._native.wait(_arguments.seconds(timeout))


@dataclass(frozen=True)
class Endpoint:
    """Where one instance of a service is. `group` is empty for a program outside the job."""

    group: str
    instance: int
    address: str


@dataclass(frozen=True)
class Leader:
    """The winner of an election, with the number of its fence."""

    group: str
    instance: int
    fence: int


class Fence:
    """One tenure of a leader or of a lock's holder."""

    def __init__(self, native: _native.Fence) -> None:
        self._native = native

    @property
    def number(self) -> int:
        """Higher than that of every earlier tenure."""
        return self._native.number()

    def __repr__(self) -> str:
        return f"Fence({self.number})"


class Announcement:
    """An address that others can discover, until `withdraw`, the end of `with`, or its drop."""

    def __init__(self, native: _native.Announcement) -> None:
        self._native = native

    def withdraw(self) -> None:
        self._native.withdraw()

    def __enter__(self) -> "Announcement":
        return self

    def __exit__(self, *exception: object) -> None:
        self.withdraw()


class Candidacy:
    """A place in an election, until `resign`, the end of `with`, or its drop."""

    def __init__(self, native: _native.Candidacy) -> None:
        self._native = native

    def leads(self) -> Fence | None:
        """The fence of its tenure, while it is certain that no other leads. It asks nobody."""
        fence = self._native.leads()
        return None if fence is None else Fence(fence)

    def wait_to_lead(self, timeout: float | None = None) -> Fence | None:
        """Waits until it leads. Returns None if it does not within `timeout` seconds."""
        fence = self._native.wait_to_lead(_arguments.seconds(timeout))
        return None if fence is None else Fence(fence)

    def resign(self) -> None:
        self._native.resign()

    def __enter__(self) -> "Candidacy":
        return self

    def __exit__(self, *exception: object) -> None:
        self.resign()


class Lock:
    """A lock that one thread holds, until `release`, the end of `with`, or the thread's end."""

    def __init__(self, native: _native.Lock) -> None:
        self._native = native

    @property
    def fence(self) -> Fence:
        return Fence(self._native.fence())

    def is_held(self) -> bool:
        """Whether it is certain that no other holds it. It asks nobody."""
        return self._native.is_held()

    def release(self) -> None:
        self._native.release()

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
