"""Sateen, through its Python package and untuned: one trainer, one server, spread ids.

The transport "tcp" is loopback TCP, and "auto" is shared memory.
"""

import itertools
import sys

import numpy as np

import jobs
import sateen
import training
import words
import workloads as w

WORKLOADS = (*w.SPARSE, "dense", "small")


def checked_table(peer: str, running: jobs.Running, job: sateen.Job) -> sateen.Table:
    table, server = training.table(job), running.server()
    empty = w.rss(server.pid)
    # A gradient of zero stores a row, and leaves it and its slot as they began.
    training.fill(job, table, w.ROWS, np.zeros((w.BATCH, w.DIM), np.float32))
    w.report(peer, "memory", {"bytes_per_row": round((w.rss(server.pid) - empty) / w.ROWS, 1)})

    ids, gradient = next(w.cycle("sparse-zipf", spread_ids=True)), w.gradient(w.BATCH, w.DIM)
    before = table.pull(ids)
    table.push(ids, gradient)
    job.step()
    w.check_adagrad(before, table.pull(ids), ids, gradient)
    return table


def dense_step(job: sateen.Job) -> w.Step:
    initial = np.random.default_rng(w.SEED).random(w.DENSE, np.float32)
    tensor = job.dense("dense", initial, "dense")
    gradient, values = w.gradient(w.DENSE), np.empty_like(initial)

    def step() -> w.Floats:
        tensor.push(gradient)
        job.step()
        return tensor.pull(out=values)

    w.check_adam(initial, step(), gradient)
    return step


def small_step(table: sateen.Table) -> w.Step:
    singles = itertools.cycle(w.spread(w.batches("sparse-uniform")[0])[:, None])
    return lambda: table.pull(next(singles))


def run(mode: str, transport: str, workloads: list[str]) -> None:
    peer, table = f"sateen-{mode}-{transport}", None
    with jobs.start(mode=mode, transport=transport) as running, running.connect() as job:
        for workload in workloads:
            if workload == "dense":
                step = dense_step(job)
            else:
                table = table or checked_table(peer, running, job)
                if workload == "small":
                    step = small_step(table)
                else:
                    step = training.step(job, table, w.spread(w.batches(workload)))
            print(f"measuring {workload}; the server is {running.server().pid}", file=sys.stderr)
            w.report(peer, workload, w.measure(step))


def main() -> None:
    chosen = words.parse(
        words.parser(__doc__), modes=jobs.MODES, transports=jobs.TRANSPORTS, workloads=WORKLOADS
    )
    for transport, mode in itertools.product(chosen.transports, chosen.modes):
        run(mode, transport, chosen.workloads)


if __name__ == "__main__":
    main()
