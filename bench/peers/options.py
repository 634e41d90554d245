"""What a table's options cost on the uniform workload."""

from typing import Any

import figures
import jobs
import training
import workloads as w

SECTION = "Table options, on sparse-uniform"
NEVER = 1_000_000
"""More steps than this benchmark takes."""
OPTIONS: dict[str, dict[str, Any]] = {
    "Plain": {},
    "Transfer in float16": {"transfer": "float16"},
    "Rows in float16": {"dtype": "float16"},
    "Admission and eviction on, with all rows kept": {
        "admit_after": 2,
        "evict_after": NEVER,
        "max_rows": 2 * w.ROWS,
    },
    "A cap of half the ids, so evicting in every step": {"max_rows": w.ROWS // 2},
}


def run() -> None:
    gradient, batches = w.gradient(w.BATCH, w.DIM), training.batches("sparse-uniform", w.ROWS)
    with jobs.start() as running, running.connect() as job:
        tables = {}
        for number, (name, options) in enumerate(OPTIONS.items()):
            table = tables[name] = training.table(job, f"table-{number}", **options)
            for ids in training.new_ids(w.ROWS):
                for _ in range(options.get("admit_after", 1)):
                    table.push(ids, gradient[: len(ids)])
                    job.step()
        steps = {name: training.step(job, table, batches) for name, table in tables.items()}
        for name, rate in training.take_turns(steps).items():
            figures.record(SECTION, name, rate, "steps/s", stored=len(tables[name]))
