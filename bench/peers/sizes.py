"""Sparse throughput against the size of the table."""

import figures
import jobs
import training
import workloads as w

SECTION = "Table size"
SIZES = (10_000, 100_000, 1_000_000, 3_000_000, 10_000_000, 30_000_000)


def run() -> None:
    with jobs.start() as running, running.connect() as job:
        tables = {rows: training.table(job, f"rows-{rows}") for rows in SIZES}
        for rows, table in tables.items():
            training.fill(job, table, rows)
        for workload in w.SPARSE:
            steps = {
                rows: training.step(job, table, training.batches(workload, rows))
                for rows, table in tables.items()
            }
            rates = training.take_turns(steps)
            for rows, rate in rates.items():
                name = f"{workload}, {figures.count(rows)} rows"
                figures.record(SECTION, name, rate, "steps/s", series=workload, rows=rows)
            ratio = rates[10_000_000] / rates[1_000_000]
            figures.record(SECTION, f"{workload}, 10M rows over 1M", ratio)
