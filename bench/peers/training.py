"""The sparse workloads on Sateen, for a table of any size."""

import itertools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

import sateen
import workloads as w

Key = TypeVar("Key")

ZIPF_EXPONENT = 1.1
SCATTER = 2_654_435_761
"""A prime, so multiplying by it permutes the rows of any smaller table."""
TURN_S = 0.4
SMALL = 64
"""The values of a small dense tensor."""


def table(job: sateen.Job, name: str = "sparse", **options: Any) -> sateen.Table:
    return job.table(name, w.DIM, init="normal", **options)


def new_ids(rows: int) -> Iterator[w.Ints]:
    for start in range(0, rows, w.BATCH):
        yield w.spread(np.arange(start, min(start + w.BATCH, rows)))


def fill(
    job: sateen.Job, table: sateen.Table, rows: int, gradient: w.Floats | None = None
) -> list[float]:
    """Stores the rows in steps of one batch of new ids, and gives each step's seconds."""
    gradient = w.gradient(w.BATCH, w.DIM) if gradient is None else gradient
    seconds = []
    for ids in new_ids(rows):
        start = time.perf_counter()
        table.pull(ids)
        table.push(ids, gradient[: len(ids)])
        job.step()
        seconds.append(time.perf_counter() - start)
    check_rows(table, rows)
    return seconds


def check_rows(table: sateen.Table, rows: int) -> None:
    if len(table) != rows:
        raise AssertionError(f"{table} has {len(table)} rows instead of {rows}")


def batches(workload: str, rows: int, size: int = w.BATCH, seed: int = w.SEED) -> w.Ints:
    """Ids as `workloads.batches` draws them, and as many, in memory that `rows` does not affect."""
    rng, count = np.random.default_rng(seed), w.BATCHES * w.BATCH // size * size
    if workload == "sparse-uniform":
        return w.spread(rng.integers(0, rows, count)).reshape(-1, size)
    ranks: w.Ints = np.empty(0, np.int64)
    while len(ranks) < count:
        drawn = rng.zipf(ZIPF_EXPONENT, count)
        ranks = np.concatenate([ranks, drawn[drawn <= rows]])
    return w.spread(ranks[:count] * SCATTER % rows).reshape(-1, size)


def step(job: sateen.Job, table: sateen.Table, batches: w.Ints) -> w.Step:
    source, gradient = itertools.cycle(batches), w.gradient(batches.shape[1], w.DIM)

    def run() -> None:
        ids = next(source)
        table.pull(ids)
        table.push(ids, gradient)
        job.step()

    return run


def tables_step(job: sateen.Job, batches: Sequence[Mapping[sateen.Table, w.Ints]]) -> w.Step:
    """A step on many tables. Each gets its own slice of one gradient."""
    gradient = w.gradient(max(sum(map(len, batch.values())) for batch in batches), w.DIM)
    slices = [
        np.split(gradient, np.cumsum([len(ids) for ids in batch.values()]))[:-1]
        for batch in batches
    ]
    source = itertools.cycle(zip(batches, slices, strict=True))

    def run() -> None:
        batch, gradients = next(source)
        job.pull(batch)
        for (table, ids), part in zip(batch.items(), gradients, strict=True):
            table.push(ids, part)
        job.step()

    return run


def small_tensors(job: sateen.Job, count: int) -> list[sateen.Dense]:
    return [job.dense(f"dense-{number}", w.gradient(SMALL), "dense") for number in range(count)]


def tensors_step(job: sateen.Job, tensors: Sequence[sateen.Dense]) -> w.Step:
    gradient = w.gradient(SMALL)

    def run() -> None:
        for tensor in tensors:
            tensor.push(gradient)
        job.step()
        for prefetch in [tensor.prefetch() for tensor in tensors]:
            prefetch.wait()

    return run


def take_turns(steps: Mapping[Key, w.Step]) -> dict[Key, float]:
    """Median steps a second. Turns keep a drift in the machine's speed out of the ratios."""
    rounds = [
        {key: w.window(step, TURN_S)[0] for key, step in steps.items()}
        for _ in range(1 + w.WINDOWS)
    ]
    return {key: statistics.median(rates[key] for rates in rounds[1:]) for key in steps}
