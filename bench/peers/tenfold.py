"""The uniform workload with ten times the batch, the tables or the trainers."""

import itertools
import multiprocessing
import statistics
import time
from multiprocessing.synchronize import Barrier

import figures
import jobs
import sateen
import training
import workloads as w

SECTION, WORKLOAD = "Ten times the work", "sparse-uniform"
STEPS, WINDOWS, PATIENCE_S = 100, 3, 120


def compare(what: str, one: float, ten: float) -> None:
    figures.record(SECTION, f"{what}, 1×", one * 1e3, "ms a step")
    figures.record(SECTION, f"{what}, 10×", ten * 1e3, "ms a step")
    figures.record(SECTION, f"{what}, ratio", ten / one)


def step_on_all(job: sateen.Job, tables: list[sateen.Table], batches: w.Ints) -> w.Step:
    source, gradient = itertools.cycle(batches), w.gradient(w.BATCH, w.DIM)

    def step() -> None:
        ids = next(source)
        job.pull(dict.fromkeys(tables, ids))
        for table in tables:
            table.push(ids, gradient)
        job.step()

    return step


def batch_and_tables() -> None:
    with jobs.start() as running, running.connect() as job:
        tables = [training.table(job, f"table-{number}") for number in range(10)]
        for table in tables:
            training.fill(job, table, w.ROWS)
        sized = {n: training.batches(WORKLOAD, w.ROWS, n * w.BATCH) for n in (1, 10)}
        rates = training.take_turns({n: training.step(job, tables[0], sized[n]) for n in sized})
        compare("Batch", 1 / rates[1], 1 / rates[10])
        rates = training.take_turns({n: step_on_all(job, tables[:n], sized[1]) for n in sized})
        compare("Tables", 1 / rates[1], 1 / rates[10])


def train(running: jobs.Running, instance: int, barrier: Barrier) -> None:
    try:
        batches = training.batches(WORKLOAD, w.ROWS, seed=w.SEED + instance)
        with running.connect(instance) as job:
            step = training.step(job, training.table(job), batches)
            for _ in range(1 + WINDOWS):
                for _ in range(STEPS):
                    step()
                barrier.wait()
    except BaseException:
        barrier.abort()
        raise


def round_seconds(trainers: int) -> float:
    """The time in which every trainer takes one step."""
    spawn = multiprocessing.get_context("spawn")
    barrier = spawn.Barrier(trainers + 1, timeout=PATIENCE_S)
    with jobs.start(trainers=trainers) as running:
        with running.connect() as job:
            training.fill(job, training.table(job), w.ROWS)
        processes = [
            spawn.Process(target=train, args=(running, instance, barrier), daemon=True)
            for instance in range(trainers)
        ]
        for process in processes:
            process.start()
        ends = []
        for _ in range(1 + WINDOWS):
            barrier.wait()
            ends.append(time.perf_counter())
        for process in processes:
            process.join(PATIENCE_S)
    return statistics.median(end - start for start, end in itertools.pairwise(ends)) / STEPS


def run() -> None:
    batch_and_tables()
    compare("Trainers", round_seconds(1), round_seconds(10))
