"""Prints the hardware and a run's JSON lines as Markdown. Usage: summary.py RESULTS"""

import itertools
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import figures
from figures import Line, number

WORKLOADS = ("sparse-zipf", "sparse-uniform", "dense", "small")
KEYS = ("steps_per_s", "stolen")
HEADINGS = ["Sparse, Zipf", "Sparse, uniform", "Dense", "One row", "Bytes a row"]

Row = list[str]


@dataclass(frozen=True)
class Contest:
    """Sateen with one transport, and the peers that use the same medium."""

    medium: str
    transport: str
    peers: dict[str, str]
    floors: dict[str, str]


CONTESTS = (
    Contest(
        "loopback TCP",
        "tcp",
        {"torch-rpc-tcp": "PyTorch RPC", "tf-ps": "TensorFlow", "paddle-ps": "PaddlePaddle"},
        {"tcp-echo": "Raw TCP, the same bytes"},
    ),
    Contest("shared memory", "auto", {"torch-rpc-shm": "PyTorch RPC"}, {}),
)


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


def side_by_side(lines: list[Line], contest: Contest) -> Iterator[Row]:
    def best(peer: str, workload: str) -> float | None:
        return max(found(lines, peer, workload, "steps_per_s"), default=None)

    def cell(peer: str, workload: str) -> str:
        if (rate := best(peer, workload)) is None:
            return ""
        stolen = dict(zip(*(found(lines, peer, workload, it) for it in KEYS), strict=True))[rate]
        return f"{number(rate)} ({stolen:.0%})"

    free, sync = f"sateen-async-{contest.transport}", f"sateen-sync-{contest.transport}"
    names = {**contest.peers, free: "**Sateen**, async", sync: "Sateen, sync", **contest.floors}
    for peer, name in names.items():
        memory = found(lines, peer, "memory", "bytes_per_row")
        yield [name, *(cell(peer, it) for it in WORKLOADS), f"{min(memory):.0f}" if memory else ""]
    fastest = {it: max(best(peer, it) or 0 for peer in contest.peers) for it in WORKLOADS}
    ratios = (ratio(best(free, it), fastest[it]) for it in WORKLOADS)
    yield ["Sateen over the fastest peer", *ratios, ""]
    ratios = (ratio(best(sync, it), best(free, it)) for it in WORKLOADS)
    yield ["Sync over async", *ratios, ""]


def results_of(lines: list[Line], contest: Contest) -> Iterator[str]:
    if rows := [row for row in side_by_side(lines, contest) if any(row[1:])]:
        yield markdown([f"Steps a second, over {contest.medium}", *HEADINGS], rows)
    ran = {peer for peer in contest.peers if any(it["peer"].startswith(peer) for it in lines)}
    absent = [name for peer, name in contest.peers.items() if peer not in ran]
    if absent and ran:
        yield f"The ratios leave out {' and '.join(absent)}, which gave no figures."


def figure(line: Line) -> Row:
    return [line["figure"], f"{number(line['value'])} {line['unit']}".strip()]


def main(results: Path) -> None:
    lines, blocks = figures.read(results), [hardware()]
    if contenders := [line for line in lines if "peer" in line]:
        for contest in CONTESTS:
            blocks.extend(results_of(contenders, contest))
        blocks.append("In brackets: the share of the processors' time that the host took away.")
    singles = (line for line in lines if "figure" in line)
    for section, group in itertools.groupby(singles, lambda line: line["section"]):
        blocks.append(markdown([section, "Figure"], map(figure, group)))
    print("\n\n".join(blocks))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
