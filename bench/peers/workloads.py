"""The work that every parameter-server benchmark here does, and how it is timed.

Imported by the other scripts. Needs: pip install numpy (tested with 2.4.6 and 1.26.4), on Linux.

sparse-zipf, sparse-uniform
    1,000,000 rows of 16 f32, all present before timing. A step pulls the rows of 16,384
    ids (duplicates kept), then pushes a [16384, 16] gradient. Gradients of equal ids are
    summed and the server applies Adagrad. De-duplication, wherever done, is timed.
dense
    One tensor of 4,194,304 f32. A step pushes a gradient, the server applies Adam, and
    the new values come back.
small
    A step pulls one row.
"""

import itertools
import json
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Step = Callable[[], object]

ROWS, DIM, BATCH, DENSE = 1_000_000, 16, 16_384, 4_194_304
SPARSE = ("sparse-zipf", "sparse-uniform")
ADAGRAD_LR, ADAGRAD_INITIAL = 0.05, 0.1
ADAM_LR, BETA1, BETA2, ADAM_EPS = 0.001, 0.9, 0.999, 1e-8
SEED, BATCHES, WINDOWS, WINDOW_S = 7, 128, 5, 1.0


def spread(index: Ints) -> Ints:
    """Map row indexes one-to-one onto non-zero ids all over the 63-bit space."""
    mixed = (index.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed & np.uint64(2**63 - 1)).astype(np.int64)


def batches(workload: str) -> Ints:
    """Row indexes, [BATCHES, BATCH]. Zipf(1.1) ranks are scattered over the table."""
    rng = np.random.default_rng(SEED)
    if workload == "sparse-uniform":
        return rng.integers(0, ROWS, (BATCHES, BATCH))
    weight = np.arange(1, ROWS + 1, dtype=np.float64) ** -1.1
    return rng.choice(rng.permutation(ROWS), (BATCHES, BATCH), p=weight / weight.sum())


def gradient(*shape: int) -> Floats:
    """A seeded gradient."""
    return np.random.default_rng(SEED).standard_normal(shape, dtype=np.float32) * 0.1


def summed(ids: Ints, grad: Floats) -> Floats:
    """For each position, the sum of the gradients of all positions with its id."""
    unique, inverse = np.unique(ids, return_inverse=True)
    total = np.zeros((len(unique), DIM))
    np.add.at(total, inverse, grad)
    return total[inverse].astype(np.float32)


def check_adagrad(before: Floats, after: Floats, ids: Ints, grad: Floats) -> None:
    """Raise unless `after` is the first Adagrad step from the rows `before`."""
    g = summed(ids, grad)
    expected = -ADAGRAD_LR * g / np.sqrt(ADAGRAD_INITIAL + g * g)
    np.testing.assert_allclose(after - before, expected, atol=1e-5)


def check_adam(before: Floats, after: Floats, grad: Floats) -> None:
    """Raise unless `after` is the first Adam step from `before`."""
    clear = np.abs(grad) > 1e-3  # Libraries place epsilon differently, which shows near 0.
    np.testing.assert_allclose((after - before)[clear], -ADAM_LR * np.sign(grad[clear]), atol=2e-6)


def cycle(workload: str, *, spread_ids: bool = False) -> Iterator[Ints]:
    """The workload's batches, without end."""
    index = batches(workload)
    return itertools.cycle(spread(index) if spread_ids else index)


def loopback_bytes() -> int:
    """Bytes that have crossed this network namespace's loopback interface."""
    return int(Path("/proc/self/net/dev").read_text().split(" lo:")[1].split()[0])


def window(step: Step, seconds: float, flush: Step | None = None) -> tuple[float, float]:
    """Steps per second and loopback bytes per step. `flush` runs inside the timed span."""
    sent, count, start = loopback_bytes(), 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        step()
        count += 1
    if flush:
        flush()
    return count / (time.perf_counter() - start), (loopback_bytes() - sent) / count


def ticks() -> tuple[int, int]:
    """The processors' time so far, and what of it a virtual machine's host gave to others."""
    spent = [int(it) for it in Path("/proc/stat").read_text().split()[1:9]]
    return sum(spent), spent[-1]


def measure(step: Step, flush: Step | None = None) -> dict[str, float]:
    """Warm up for one window, then give the median, least and greatest of WINDOWS more."""
    window(step, WINDOW_S, flush)
    before = ticks()
    rates, sent = zip(*(window(step, WINDOW_S, flush) for _ in range(WINDOWS)), strict=True)
    spent, stolen = (now - then for now, then in zip(ticks(), before, strict=True))
    median = statistics.median(rates)
    figures = {
        "steps_per_s": median,
        "min": min(rates),
        "max": max(rates),
        "stolen": stolen / spent,
    }
    figures |= {"us_per_step": 1e6 / median, "wire_bytes": round(statistics.median(sent))}
    return {name: round(value, 2) for name, value in figures.items()}


def measure_fastest(variants: Mapping[str, Step], flush: Step | None = None) -> dict[str, object]:
    """Try the variants in short alternating windows, then measure the fastest."""
    trial = dict.fromkeys(variants, 0.0)
    for _ in range(3):
        for name, step in variants.items():
            trial[name] = max(trial[name], round(window(step, 0.2, flush)[0], 1))
    best = max(trial, key=trial.__getitem__)
    return {**measure(variants[best], flush), "variant": best, "trial": trial}


def report(peer: str, workload: str, figures: Mapping[str, object], **notes: object) -> None:
    """Print one result as one JSON line."""
    print(json.dumps({"peer": peer, "workload": workload, **figures, **notes}), flush=True)


def rss(pid: int) -> int:
    """A process's resident anonymous memory in bytes (library pages are left out)."""
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def free_port() -> int:
    """A TCP port that is free on 127.0.0.1 now."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_for(port: int) -> None:
    """Return once something listens on the loopback port; raise after 30 s."""
    for _ in range(300):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on port {port}")
