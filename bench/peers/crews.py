"""Jobs whose trainers are child processes, since a process can be the trainer of only one job."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

import jobs
import sateen
import training
import workloads as w

Prepare = Callable[[sateen.Job, int, int], w.Step]
"""Gives a trainer's step, from its connection, its number and the number of trainers."""

LEAST_STEPS, PATIENCE_S = 5, 300


@dataclass(frozen=True)
class Crew:
    running: jobs.Running
    pipes: list[Connection]

    def take(self, steps: int) -> float:
        """The seconds until every trainer has taken so many steps."""
        start = time.perf_counter()
        for pipe in self.pipes:
            pipe.send(steps)
        _await(self.pipes)
        return time.perf_counter() - start

    def steps_in(self, seconds: float) -> int:
        """Estimates the steps of that time by taking a few."""
        return max(LEAST_STEPS, round(seconds * LEAST_STEPS / self.take(LEAST_STEPS)))

    def save(self, folder: Path) -> float:
        """The seconds of the first trainer's `job.save`."""
        start = time.perf_counter()
        self.pipes[0].send(folder)
        _await(self.pipes[:1])
        return time.perf_counter() - start


@contextmanager
def start(
    prepare: Prepare, *settings: str, mode: str = "async", trainers: int = 1
) -> Iterator[Crew]:
    """Starts a job as `jobs.start` does, and waits until all of its trainers are prepared."""
    spawn, processes, pipes = multiprocessing.get_context("spawn"), [], []
    with jobs.start(*settings, mode=mode, trainers=trainers) as running:
        try:
            for instance in range(trainers):
                ours, theirs = spawn.Pipe()
                with theirs:
                    process = spawn.Process(
                        target=_train, args=(running, prepare, instance, trainers, theirs)
                    )
                    process.start()
                processes.append(process)
                pipes.append(ours)
            _await(pipes)
            yield Crew(running, pipes)
        finally:
            for process in processes:
                process.kill()
                process.join()


def step_seconds(crews: Mapping[training.Key, Crew]) -> dict[training.Key, float]:
    """The time in which every trainer of a crew takes one step. The crews take turns."""
    # Beside an order of many steps, the cost of giving it is small.
    steps = {key: crew.steps_in(training.TURN_S / 2) for key, crew in crews.items()}
    rates = training.take_turns({key: partial(crews[key].take, steps[key]) for key in crews})
    return {key: 1 / (rate * steps[key]) for key, rate in rates.items()}


def uniform(job: sateen.Job, instance: int, trainers: int, size: int = w.BATCH) -> w.Step:
    """The uniform workload, with other ids for each trainer. They fill the table together."""
    table, gradient = training.table(job), w.gradient(w.BATCH, w.DIM)
    for ids in training.new_ids(w.ROWS):
        share = ids[instance::trainers]
        table.push(share, gradient[: len(share)])
        job.step()
    batches = training.batches("sparse-uniform", w.ROWS, size, w.SEED + instance)
    return training.step(job, table, batches)


def _train(
    running: jobs.Running, prepare: Prepare, instance: int, trainers: int, pipe: Connection
) -> None:
    with running.connect(instance) as job:
        step = prepare(job, instance, trainers)
        while True:
            pipe.send(None)
            order = pipe.recv()
            if isinstance(order, Path):
                job.save(order)
            else:
                for _ in range(order):
                    step()


def _await(pipes: list[Connection]) -> None:
    """Takes answers as they come, since the death of one sync trainer holds up the others."""
    while pipes:
        if not (ready := wait(pipes, PATIENCE_S)):
            raise TimeoutError("a trainer does not answer")
        for pipe in pipes:
            if pipe in ready:
                pipe.recv()
        pipes = [pipe for pipe in pipes if pipe not in ready]
