"""Reads Criteo's format. As a program, it writes made-up clicks in it: criteo.py FILE [RECORDS]

A line has a label, 13 counts and 26 hexadecimal ids, with tabs between. All but the label can be
empty.
"""

import codecs
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

NUMBERS, TABLES = 13, 26
NAMES = [f"C{number + 1}" for number in range(TABLES)]
MISSING = -1


class Batch(NamedTuple):
    labels: Tensor
    numbers: Tensor
    ids: dict[str, Tensor]


class Clicks(Dataset[Batch]):
    """The lines `part` of a file, which stays on the disk."""

    def __init__(self, path: Path, starts: np.ndarray, part: range) -> None:
        self._path, self._starts, self._part = path, starts, part

    def __len__(self) -> int:
        return len(self._part)

    def __getitems__(self, records: list[int]) -> Batch:
        rows = []
        with self._path.open("rb") as file:
            for record in records:
                file.seek(self._starts[line := self._part[record]])
                try:
                    rows.append(_parse(file.readline()))
                except ValueError as error:
                    raise ValueError(f"{self._path}, line {line + 1}: {error}") from None
        fields = torch.tensor(rows)
        counts, ids = fields[:, 1 : 1 + NUMBERS], fields[:, 1 + NUMBERS :].T.contiguous()
        numbers = counts.clamp(min=0).float().log1p()
        return Batch(fields[:, 0].float(), numbers, dict(zip(NAMES, ids, strict=True)))


def _parse(line: bytes) -> list[int]:
    label, *fields = line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").split(b"\t")
    if len(fields) != NUMBERS + TABLES or label not in (b"0", b"1"):
        raise ValueError(
            f"expected 0 or 1 and {NUMBERS + TABLES} more fields, with tabs between, as plain text "
            f"without a header; got {line[:40]!r}"
        )
    counts = (int(it or 0) for it in fields[:NUMBERS])
    return [int(label), *counts, *(int(it, 16) if it else MISSING for it in fields[NUMBERS:])]


def split(path: Path, held_out: float) -> tuple[Clicks, Clicks]:
    """The file's first lines, and the last `held_out` of them."""
    starts, size, text_end = [np.zeros(1, np.int64)], 0, 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            starts.append(np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")) + size + 1)
            text_end = size + len(text) if (text := chunk.rstrip(b"\r\n")) else text_end
            size += len(chunk)
    lines = np.concatenate(starts)
    count = int(np.searchsorted(lines, text_end))
    cut = count - round(count * held_out)
    if not 0 < cut < count:
        raise ValueError(f"{path} has only {count} lines, too few to train and to test on")
    return Clicks(path, lines, range(cut)), Clicks(path, lines, range(cut, count))


def make_up(path: Path, records: int) -> None:
    """A few of the ids and one count decide each click's chance."""
    rng = np.random.default_rng(1)
    counts = rng.geometric(0.2, (records, NUMBERS))
    ids = rng.zipf(1.3, (records, TABLES)) % 100_000
    tastes = rng.standard_normal((4, 100_000))
    logits = sum(tastes[it, ids[:, it]] for it in range(4)) + np.log(counts[:, 0]) - 1.5
    clicks = rng.random(records) < 1 / (1 + np.exp(-logits))
    with path.open("w") as file:
        for click, own, tags in zip(clicks, counts, ids * 2_654_435_761 % 2**32, strict=True):
            words = (f"{it:08x}" if it % 16 else "" for it in tags.tolist())
            print(int(click), *own.tolist(), *words, sep="\t", file=file)


if __name__ == "__main__":
    make_up(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 100_000)
