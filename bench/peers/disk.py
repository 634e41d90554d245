"""Plain writes and reads, which a checkpoint is measured against."""

import os
import time
from pathlib import Path

import numpy as np

CHUNK = 8 << 20


def files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in files(folder))


def evict(folder: Path) -> None:
    """Drops the folder's files from the page cache."""
    for path in files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write(path: Path, length: int) -> float:
    """The seconds to write and sync a file of this length, which is then removed."""
    chunk = memoryview(os.urandom(CHUNK))
    start = time.perf_counter()
    with path.open("wb", buffering=0) as file:
        while length:
            length -= file.write(chunk[:length])
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    path.unlink()
    return seconds


def read(folder: Path) -> float:
    """The seconds to read the folder's files into fresh memory, in huge pages if NumPy gets any."""
    memory, filled = np.empty(size(folder), np.uint8).data, 0
    start = time.perf_counter()
    for path in files(folder):
        with path.open("rb", buffering=0) as file:
            while length := file.readinto(memory[filled : filled + CHUNK]):
                filled += length
    return time.perf_counter() - start
