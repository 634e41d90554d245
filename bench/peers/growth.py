"""The steps and the memory of a table that grows."""

import statistics
from functools import partial

import figures
import jobs
import sateen
import training
import workloads as w

ROWS = 10_000_000


def measure(
    section: str, server: jobs.Server, job: sateen.Job, table: sateen.Table, rows: int
) -> None:
    """Fills the table of an empty server."""
    record = partial(figures.record, section)
    server.reset_peak()
    empty = server.resident()
    seconds = training.fill(job, table, rows)
    longest = max(seconds)
    record("Filling", sum(seconds), "s")
    record("Median step of filling", statistics.median(seconds) * 1e3, "ms")
    record("Longest step of filling", longest * 1e3, "ms")
    record("The table before that step", seconds.index(longest) * w.BATCH, "rows")
    record("Peak memory", (server.peak() - empty) / rows, "bytes a row")


def run() -> None:
    kinds: list[tuple[str, dict[str, str]]] = [
        ("float32 and adagrad", {}),
        ("float16 and rowwise-adagrad", {"dtype": "float16", "optimizer": "rowwise"}),
    ]
    for kind, options in kinds:
        with jobs.start(jobs.ROWWISE) as running, running.connect() as job:
            table = training.table(job, **options)
            section = f"Growing to {figures.count(ROWS)} rows, with {kind}"
            measure(section, running.server(), job, table, ROWS)
