"""Runs the variants of dlrm.py and of bags.py in turn, each with one thread, for several rounds.

Those on Sateen have one sync server, and the default transport.
"""

import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import dlrm
import figures
import jobs
import words

ROUNDS = 5
ADAGRAD = f"{{ lr = {dlrm.LR}, initial_accumulator_value = 0 }}"
"""As `torch.optim.Adagrad` has them."""


def run(script: str, variant: str) -> figures.Line:
    with ExitStack() as stack:
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        if variant in dlrm.ON_SATEEN:
            job = stack.enter_context(jobs.start(mode="sync", transport="auto", adagrad=ADAGRAD))
            env |= job.place()
        command = [sys.executable, str(Path(__file__).with_name(script)), variant]
        printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
        line: figures.Line = json.loads(printed.splitlines()[-1])
        if variant in dlrm.ON_SATEEN:
            # The job's metrics have the loss with all its digits.
            line |= json.loads(job.command("status", jobs.NAME, "--json"))["metrics"]
    return line


def compare(
    section: str, script: str, variants: list[str], ratios: list[tuple[str, str]]
) -> list[dict[str, figures.Line]]:
    rounds = [{it: run(script, it) for it in variants} for _ in range(ROUNDS)]
    times = {variant: [it[variant]["ms"] for it in rounds] for variant in variants}
    medians = {variant: statistics.median(own) for variant, own in times.items()}
    for variant, own in times.items():
        spread = f"{figures.number(min(own))} to {figures.number(max(own))}"
        figures.record(section, f"`{variant}`", medians[variant], f"ms a step ({spread})")
    for ours, theirs in ratios:
        figures.record(section, f"`{ours}` over `{theirs}`", medians[ours] / medians[theirs])
    return rounds


def whole_step() -> None:
    variants = ["floor", "fbgemm", "torch", "port", "collection", "lookahead"]
    ratios = [("port", "torch"), ("collection", "fbgemm"), ("lookahead", "floor")]
    for lines in compare("A whole step of a recommender", "dlrm.py", variants, ratios):
        if lines["lookahead"]["last_loss"] != lines["collection"]["last_loss"]:
            raise AssertionError(f"looking ahead has changed the loss: {lines}")


def bags() -> None:
    section = "The tables alone, with bags of 20 ids and rows of 64 values"
    compare(section, "bags.py", ["fbgemm", "collection"], [("collection", "fbgemm")])


if __name__ == "__main__":
    parts = {"step": whole_step, "bags": bags}
    words.run(parts, words.parse(words.parser(__doc__), parts=parts).parts)
