"""Fills, trains, saves, restores and checks one large table."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import checkpoints
import disk
import figures
import growth
import jobs
import training
import workloads as w

BYTES_A_ROW = 170


def memory_setting(rows: int) -> str:
    """Room for the rows, and for what a server reserves."""
    return f'servers.memory = "{(rows * BYTES_A_ROW * 16 // 15 >> 20) + 1024}MiB"'


def run(rows: int, folder: Path) -> None:
    section, memory = f"A table of {figures.count(rows)} rows", memory_setting(rows)
    record = partial(figures.record, section)
    with jobs.start(memory) as running, running.connect() as job:
        table, server = training.table(job), running.server()
        growth.measure(section, server, job, table, rows)
        for workload in w.SPARSE:
            step = training.step(job, table, training.batches(workload, rows))
            record(workload, w.measure(step)["steps_per_s"], "steps/s")
        sample = checkpoints.Sample.of(table, rows)
        record("The server's memory", server.resident() / 1e9, "GB")
        saved = checkpoints.save(running, folder)
        record("Save", saved.seconds, "s")
        record("Save: peak memory", saved.peak / 1e9, "GB")
        record("The checkpoint", disk.size(folder) / 1e9, "GB")
    disk.evict(folder)
    restored = checkpoints.launch(sample, folder, memory)
    record("Restore, cold, with the job's start", restored.seconds, "s")
    record("Restore: peak memory", restored.peak / 1e9, "GB")
    record("Restored", sample.rows, "rows")
    record("Sampled, and equal after the restore", len(sample.ids), "ids")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--disk", type=Path, default=Path(), help="a folder for the checkpoint")
    arguments = parser.parse_args()
    if arguments.rows < 1:
        parser.error("--rows must be at least 1")
    with tempfile.TemporaryDirectory(dir=arguments.disk) as scratch:
        run(arguments.rows, Path(scratch, "saved").resolve())


if __name__ == "__main__":
    main()
