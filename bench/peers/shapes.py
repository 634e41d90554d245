"""What a job's shape costs: many tables, many trainers, many dense tensors, a second replica."""

import itertools
from collections.abc import Callable
from functools import partial

import crews
import figures
import jobs
import sateen
import training
import words
import workloads as w

TABLES, TRAINERS, THREADS, TENSORS, TENSOR_STEPS = 26, 8, 8, 2000, 5


def compare(section: str, case: str, pair: dict[str, crews.Crew]) -> None:
    seconds = crews.step_seconds(pair)
    for name, value in seconds.items():
        figures.record(section, f"{case}, {name}", value * 1e3, "ms a step")
    first, second = seconds.values()
    figures.record(section, f"{case}, ratio", second / first)


def spread_over(
    count: int, workload: str, job: sateen.Job, _instance: int, _trainers: int
) -> w.Step:
    """The workload, with each id in one of `count` tables."""
    tables = [training.table(job, f"table-{number}") for number in range(count)]

    def split(ids: w.Ints) -> dict[sateen.Table, w.Ints]:
        homes = ids % count
        return {table: ids[homes == number] for number, table in enumerate(tables)}

    filling = [split(ids) for ids in training.new_ids(w.ROWS)]
    fill = training.tables_step(job, filling)
    for _ in filling:
        fill()
    for table in tables:
        training.check_rows(table, sum(len(batch[table]) for batch in filling))
    return training.tables_step(job, [split(ids) for ids in w.spread(w.batches(workload))])


def many_tables(modes: list[str], workloads: list[str]) -> None:
    for mode, workload in itertools.product(modes, workloads):
        with (
            crews.start(partial(spread_over, 1, workload), mode=mode) as one,
            crews.start(partial(spread_over, TABLES, workload), mode=mode) as many,
        ):
            pair = {"1 table": one, f"{TABLES} tables": many}
            compare("The same ids in many tables", f"{workload}, {mode}", pair)


def many_trainers() -> None:
    record = partial(figures.record, f"{TRAINERS} sync trainers on a server of {THREADS} threads")
    threads = f"servers.threads = {THREADS}"
    with crews.start(crews.uniform, threads, mode="sync", trainers=TRAINERS) as crew:
        server = crew.running.server()
        steps = crew.steps_in(w.WINDOW_S)
        crew.take(steps)
        before = {thread: seconds for thread, (_, seconds) in server.threads().items()}
        rate = w.WINDOWS * steps / crew.take(w.WINDOWS * steps)
        after = server.threads()
    spent = [(seconds - before.get(it, 0), name) for it, (name, seconds) in after.items()]
    total = sum(seconds for seconds, _ in spent)
    shares = sorted(((100 * it / total, name) for it, name in spent if it), reverse=True)
    record("Each trainer", rate, "steps/s")
    for rank, (share, name) in enumerate(shares, 1):
        which = "The busiest thread" if rank == 1 else f"Thread {rank}"
        record(f"{which}, `{name}`", share, "% of the server's time", thread=name)


def dense_memory(modes: list[str]) -> None:
    section = f"The server's growth for {TENSORS:,} dense tensors of {training.SMALL} values"
    for mode in modes:
        with jobs.start(mode=mode) as running, running.connect() as job:
            # Counting a table's rows waits until the server has started and holds its shards.
            training.check_rows(training.table(job), 0)
            pid = running.server().pid
            empty = w.rss(pid)
            step = training.tensors_step(job, training.small_tensors(job, TENSORS))
            figures.record(section, f"Declared, {mode}", (w.rss(pid) - empty) / 2**20, "MiB")
            for _ in range(TENSOR_STEPS):
                step()
            figures.record(section, f"Trained, {mode}", (w.rss(pid) - empty) / 2**20, "MiB")


def second_replica(modes: list[str]) -> None:
    for mode in modes:
        start = partial(crews.start, crews.uniform, "servers.instances = 2", mode=mode)
        with start("servers.replicas = 1") as one, start("servers.replicas = 2") as two:
            pair = {"1 replica": one, "2 replicas": two}
            compare("A second replica, on two servers", f"sparse-uniform, {mode}", pair)


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "tables": lambda: many_tables(chosen.modes, chosen.workloads),
        "trainers": many_trainers,
        "memory": lambda: dense_memory(chosen.modes),
        "replicas": lambda: second_replica(chosen.modes),
    }
    chosen = words.parse(words.parser(__doc__), parts=parts, modes=jobs.MODES, workloads=w.SPARSE)
    words.run(parts, chosen.parts)


if __name__ == "__main__":
    main()
