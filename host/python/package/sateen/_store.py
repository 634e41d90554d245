"""The job's coordination store."""

from dataclasses import dataclass

from sateen import _arguments, _native
from sateen._arguments import text
from sateen._coordination import Fence, Watch


@dataclass(frozen=True)
class Entry:
    """What a path holds. `version` counts how often it was set."""

    data: bytes
    version: int
    ephemeral: bool


class Store:
    """A tree of small entries, such as `/a/b`, that lasts as long as the job.

    A change raises `ConflictError` if the entry lacks the given `version`, or if the tenure of the
    given `fence` is over.
    """

    def __init__(self, native: _native.Store) -> None:
        self._native = native

    def get(self, path: str) -> Entry | None:
        return self.watch(path).current

    def children(self, path: str) -> list[str] | None:
        """Their names, sorted. None if there is no such entry."""
        return self.watch_children(path).current

    def watch(self, path: str) -> Watch[Entry | None]:
        return Watch(self._native.watch(text(path, "path")), lambda entry: entry and Entry(*entry))

    def watch_children(self, path: str) -> Watch[list[str] | None]:
        return Watch(self._native.watch_children(text(path, "path")), lambda names: names)

    def create(
        self,
        path: str,
        data: bytes | str = b"",
        *,
        ephemeral: bool = False,
        sequential: bool = False,
        fence: Fence | None = None,
    ) -> str:
        """Returns the new entry's path. Its parent must exist."""
        return self._native.create(
            text(path, "path"), _bytes(data), bool(ephemeral), bool(sequential), _fence(fence)
        )

    def set(
        self,
        path: str,
        data: bytes | str,
        *,
        version: int | None = None,
        fence: Fence | None = None,
    ) -> None:
        self._native.set(text(path, "path"), _bytes(data), _version(version), _fence(fence))

    def delete(self, path: str, *, version: int | None = None, fence: Fence | None = None) -> None:
        self._native.delete(text(path, "path"), _version(version), _fence(fence))


def _bytes(data: object) -> bytes:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if isinstance(data, str):
        return text(data, "data").encode()
    raise _arguments.unexpected("`data` to be bytes or a string", data)


def _version(version: int | None) -> int | None:
    return None if version is None else _arguments.whole(version, "version", most=2**31 - 1)


def _fence(fence: object) -> _native.Fence | None:
    if isinstance(fence, Fence):
        return fence._native
    if fence is not None:
        raise _arguments.unexpected("`fence` to be a Fence", fence)
    return None
