"""A call that is past a limit is refused before anything is allocated or copied."""

import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from harness import refused

import sateen.torch

TOO_MANY_IDS = 2**28 + 1
TOO_WIDE = 2**26 + 1
"""With rows of 64 values, these ids are allowed and their values are not."""


@contextmanager
def little_memory():
    """The process can have 128 MiB more than it has now."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**27, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def repeated(value, *shape):
    return np.broadcast_to(value, shape)


def test_arrays_past_a_limit_are_refused_before_they_are_copied(job):
    table = job.table("t", 64)
    cases = [(TOO_MANY_IDS, "at most 268435456 ids"), (TOO_WIDE, "at most 4294967296 values")]
    with little_memory():
        for count, limit in cases:
            for ids in [range(count), repeated(np.int32(1), count)]:
                for pull in [table.pull, table.prefetch, lambda ids: job.pull({table: ids})]:
                    with refused("table `t`", limit):
                        pull(ids)
                with refused("table `t`", limit):
                    table.push(ids, repeated(1.0, count, 64))
        with refused("table `t`", "at most 268435456 ids"):
            table.warm_start(range(TOO_MANY_IDS), repeated(1.0, TOO_MANY_IDS, 64))
        with refused("table `t`", "at most 268435456 ids"):
            table.pull(range(2**64))
        with refused("dense tensor `d`", "4294967296 values"):
            job.dense("d", repeated(1.0, 2**16, 2**16 + 1))
    table.push([1], np.ones((1, 64)))
    job.step()
    assert (table.pull([1]) == -1).all()


def test_tensors_past_a_limit_are_refused_before_they_are_copied(job):
    rows, bags = sateen.torch.Embedding(job, "t", 64), sateen.torch.EmbeddingBag(job, "b", 64)
    ids, weight = torch.ones(1, 1).long().expand(1, TOO_WIDE), torch.ones(1, 64)
    with little_memory():
        for call in [rows, rows.prefetch, bags]:
            with refused("at most 4294967296 values"):
                call(ids)
        with refused("at most 268435456 ids"):
            rows.load_state_dict({"weight": weight.expand(TOO_MANY_IDS, 64)})
