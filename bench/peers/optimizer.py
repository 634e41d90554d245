"""Adam in Python beside the bundled one: its speed, its size, and the time of a swap."""

import re
import statistics
import time
from pathlib import Path

import figures
import jobs

SECTION = "Adam in Python"
SOURCE = Path(__file__).resolve().parents[2] / "examples/plugins/optimizers.py"
ROUNDS = 11


def nanoseconds(job: jobs.Running, plugin: str) -> float:
    """A batch that is in the cache, so that waiting for memory hides no difference."""
    (figure,) = re.findall(r"([\d.]+) ns a value", job.command("plugin", "test", plugin))
    return float(figure)


def swap_seconds(job: jobs.Running, file: Path, version: int) -> float:
    """Each version has other bytes, so none is found among the compiled ones."""
    began = time.perf_counter()
    file.write_text(SOURCE.read_text().replace("1e-8", f"{version + 2}e-8"))
    job.command("swap", jobs.NAME, "default", f"{file}:adam")
    return time.perf_counter() - began


def main() -> None:
    with jobs.start(mode="sync") as job:
        file = job.home / SOURCE.name
        times = [swap_seconds(job, file, it) for it in range(ROUNDS)]
        figures.record(SECTION, "From saving to the swap", statistics.median(times), "s")
        figures.record(SECTION, "The same, at most", max(times), "s")
        built = job.command("plugin", "build", f"{file}:adam").strip()
        figures.record(SECTION, "The component", Path(built).stat().st_size, "bytes")
        pairs = [(nanoseconds(job, built), nanoseconds(job, "adam")) for _ in range(ROUNDS)]
    for name, own in zip(["In Python", "Bundled"], zip(*pairs, strict=True), strict=True):
        figures.record(SECTION, name, statistics.median(own), "ns a value")
    figures.record(SECTION, "Python over bundled", statistics.median(a / b for a, b in pairs))


if __name__ == "__main__":
    main()
