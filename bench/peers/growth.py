"""The steps and the memory of a table that grows."""

import statistics
from collections.abc import Iterable
from functools import partial

import figures
import jobs
import sateen
import training
import words
import workloads as w

ROWS = 10_000_000
KINDS: dict[str, tuple[str, dict[str, str]]] = {
    "float32": ("adagrad", {}),
    "float16": ("rowwise-adagrad", {"dtype": "float16", "optimizer": "rowwise"}),
}


def measure(
    section: str, server: jobs.Server, job: sateen.Job, table: sateen.Table, rows: int
) -> None:
    """Fills the table of an empty server."""
    record = partial(figures.record, section)
    server.reset_peak()
    empty = server.resident()
    seconds = training.fill(job, table, rows)
    median, longest = statistics.median(seconds), max(seconds)
    record("Filling", sum(seconds), "s")
    record("Median step of filling", median * 1e3, "ms")
    record("Longest step of filling", longest * 1e3, "ms")
    record("Longest step over the median", longest / median)
    record("The table before that step", seconds.index(longest) * w.BATCH, "rows")
    record("Peak memory", (server.peak() - empty) / rows, "bytes a row")


def run(kinds: Iterable[str] = KINDS) -> None:
    for kind in kinds:
        optimizer, options = KINDS[kind]
        with jobs.start(jobs.ROWWISE) as running, running.connect() as job:
            table = training.table(job, **options)
            section = f"Growing to {figures.count(ROWS)} rows, with {kind} and {optimizer}"
            measure(section, running.server(), job, table, ROWS)


if __name__ == "__main__":
    run(words.parse(words.parser(__doc__), kinds=KINDS).kinds)
