"""A step and a save with ten times the batch, the tables, tensors, shards or trainers."""

import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import crews
import figures
import sateen
import training
import words
import workloads as w

SECTION = "Ten times the work"
TABLE_ROWS, TABLE_BATCH, SAVES = 4096, 256, 3


def tables(count: int, job: sateen.Job, _instance: int, _trainers: int) -> w.Step:
    """Each table has the same rows and the same work, whatever their count."""
    tables = [training.table(job, f"table-{number}") for number in range(count)]
    for ids in training.new_ids(TABLE_ROWS):
        training.tables_step(job, [dict.fromkeys(tables, ids)])()
    training.check_rows(tables[-1], TABLE_ROWS)
    batches = training.batches("sparse-uniform", TABLE_ROWS, TABLE_BATCH)[: w.BATCHES]
    return training.tables_step(job, [dict.fromkeys(tables, ids) for ids in batches])


def tensors(count: int, job: sateen.Job, _instance: int, _trainers: int) -> w.Step:
    return training.tensors_step(job, training.small_tensors(job, count))


# Each part has a title, the smaller count, and the job for a count.
PARTS: dict[str, tuple[str, int, Callable[[int], AbstractContextManager[crews.Crew]]]] = {
    "batch": ("Batch", w.BATCH, lambda n: crews.start(partial(crews.uniform, size=n))),
    "tables": ("Tables", 20, lambda n: crews.start(partial(tables, n))),
    "dense": ("Dense tensors", 200, lambda n: crews.start(partial(tensors, n))),
    "shards": ("Shards", 64, lambda n: crews.start(crews.uniform, f"servers.shards = {n}")),
    "trainers": ("Trainers", 1, lambda n: crews.start(crews.uniform, trainers=n)),
}


def compare(title: str, what: str, seconds: dict[int, float]) -> None:
    for count, value in seconds.items():
        figures.record(SECTION, f"{title}, {count:,}: a {what}", value * 1e3, "ms")
    ratio = seconds[max(seconds)] / seconds[min(seconds)]
    figures.record(SECTION, f"{title}: ratio of the {what}s", ratio)


def save_seconds(pair: dict[int, crews.Crew], parent: Path) -> dict[int, float]:
    """The jobs take turns. Each save goes to an empty folder, and so is whole."""
    seconds: dict[int, list[float]] = {count: [] for count in pair}
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        folder = Path(scratch, "saved").resolve()
        for _ in range(SAVES):
            for count, crew in pair.items():
                seconds[count].append(crew.save(folder))
                shutil.rmtree(folder)
    return {count: statistics.median(values) for count, values in seconds.items()}


def run(disk: Path, parts: Iterable[str] = PARTS) -> None:
    for part in parts:
        title, count, start = PARTS[part]
        with start(count) as one, start(10 * count) as ten:
            pair = {count: one, 10 * count: ten}
            compare(title, "step", crews.step_seconds(pair))
            # The size of a batch has no bearing on a save.
            if part != "batch":
                compare(title, "save", save_seconds(pair, disk))


if __name__ == "__main__":
    arguments = words.parse(words.parser(__doc__, disk=True), parts=PARTS)
    run(arguments.disk, arguments.parts)
