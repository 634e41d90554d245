"""Prints the hardware and a run's JSON lines as Markdown. Usage: summary.py RESULTS"""

import itertools
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import figures
from figures import Line, number

PEERS = {"torch-rpc": "PyTorch RPC", "tf-ps": "TensorFlow", "paddle-ps": "PaddlePaddle"}
ASYNC, SYNC, FLOOR = "sateen-async", "sateen-sync", "tcp-echo"
NAMES = {
    **PEERS,
    ASYNC: "**Sateen**, async",
    SYNC: "Sateen, sync",
    FLOOR: "Raw TCP, the same bytes",
}
WORKLOADS = ("sparse-zipf", "sparse-uniform", "dense", "small")
KEYS = ("steps_per_s", "stolen")
HEADINGS = ["Steps a second", "Sparse, Zipf", "Sparse, uniform", "Dense", "One row", "Bytes a row"]

Row = list[str]


def hardware() -> str:
    cpu = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}, "
        f"{memory:.0f} GiB of memory, Linux {platform.release()}"
    )


def markdown(headings: Row, rows: Iterable[Row]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in [headings, *rows])
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def found(lines: list[Line], peer: str, workload: str, key: str) -> list[float]:
    """A value for each setting that the peer ran with."""
    # The floor of a sparse workload moves only a batch's distinct ids.
    names = (workload, f"{workload}-dedup")
    return [it[key] for it in lines if it["peer"].startswith(peer) and it["workload"] in names]


def ratio(rate: float | None, base: float | None) -> str:
    return f"{rate / base:.2f}" if rate and base else ""


def side_by_side(lines: list[Line]) -> Iterator[Row]:
    def best(peer: str, workload: str) -> float | None:
        return max(found(lines, peer, workload, "steps_per_s"), default=None)

    def cell(peer: str, workload: str) -> str:
        if (rate := best(peer, workload)) is None:
            return ""
        stolen = dict(zip(*(found(lines, peer, workload, it) for it in KEYS), strict=True))[rate]
        return f"{number(rate)} ({stolen:.0%})"

    for peer, name in NAMES.items():
        memory = found(lines, peer, "memory", "bytes_per_row")
        yield [name, *(cell(peer, it) for it in WORKLOADS), f"{min(memory):.0f}" if memory else ""]
    fastest = {it: max(best(peer, it) or 0 for peer in PEERS) for it in WORKLOADS}
    ratios = (ratio(best(ASYNC, it), fastest[it]) for it in WORKLOADS)
    yield ["Sateen over the fastest peer", *ratios, ""]
    ratios = (ratio(best(SYNC, it), best(ASYNC, it)) for it in WORKLOADS)
    yield ["Sync over async", *ratios, ""]


def figure(line: Line) -> Row:
    return [line["figure"], f"{number(line['value'])} {line['unit']}".strip()]


def main(results: Path) -> None:
    lines, blocks = figures.read(results), [hardware()]
    if contenders := [line for line in lines if "peer" in line]:
        blocks.append(markdown(HEADINGS, (row for row in side_by_side(contenders) if any(row[1:]))))
        blocks.append("In brackets: the share of the processors' time that the host took away.")
        ran = [any(it["peer"].startswith(peer) for it in contenders) for peer in PEERS]
        absent = [name for name, has_run in zip(PEERS.values(), ran, strict=True) if not has_run]
        if absent and any(ran):
            blocks.append(f"The ratios leave out {' and '.join(absent)}, which gave no figures.")
    singles = (line for line in lines if "figure" in line)
    for section, group in itertools.groupby(singles, lambda line: line["section"]):
        blocks.append(markdown([section, "Figure"], map(figure, group)))
    print("\n\n".join(blocks))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
