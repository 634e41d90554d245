"""Admission, eviction, 16 bits and the memory limit."""

import numpy as np
import pytest
import torch
from harness import SGD, refused
from torch import nn

import sateen
from sateen.torch import Embedding, EmbeddingBag, Optimizer

ONE_SHARD = "servers.shards = 1"
FOUR_MIB = 'servers.memory = "1GiB"\nservers.reserved_memory = "1020MiB"'


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2, 1, 1]),
        ({"admit_after": 2}, [1, 0, 0]),
        ({"admit_after": 2, "max_candidates": 1}, [0, 0, 0]),
        ({"evict_after": 2}, [1, 0, 1]),
        ({"max_rows": 1}, [1, 0, 0]),
    ],
)
def test_each_limit_decides_which_rows_there_are(join, options, expected):
    job = join(SGD, ONE_SHARD, servers=1)
    table = job.table("t", 1, **options)
    for pushed in [0, 1, 2, 0]:
        table.push([pushed], [[-1]])
        job.step()
    assert table.pull([0, 1, 2]).ravel().tolist() == expected


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_16_bit_values_are_those_of_pytorch_and_arrive_as_float32(job, precision):
    values = torch.randn(100, 3)
    rounded = values.to(getattr(torch, precision)).float().numpy()
    stored, sent = job.table("stored", 3, dtype=precision), job.table("sent", 3, transfer=precision)
    for table in [stored, sent]:
        table.warm_start(range(100), values.numpy())
        np.testing.assert_array_equal(table.pull(range(100)), rounded, strict=True)
    np.testing.assert_array_equal(job.table("sent", 3).pull(range(100)), values.numpy())


def test_wrong_options_say_what_was_expected(job):
    for options, expected in [
        ({"dtype": "half"}, '`dtype` to be "float32", "float16" or "bfloat16", got "half"'),
        ({"dtype": np.float16}, "`dtype` to be a string"),
        ({"transfer": "int8"}, '`transfer` to be "float32"'),
        ({"admit_after": 0}, "`admit_after` to be from 1 to 1000000,"),
        ({"admit_after": 1.5}, "`admit_after` to be an integer"),
        ({"max_candidates": 0}, "`max_candidates` to be from 1"),
        ({"evict_after": -1}, "`evict_after` to be from 1"),
        ({"max_rows": 1e6}, "`max_rows` to be an integer"),
    ]:
        with refused(expected):
            job.table("t", 1, **options)
    job.table("t", 1, max_rows=100)
    with refused("`t` is already", "max_rows 100"):
        job.table("t", 1)


@pytest.mark.parametrize("module", [Embedding, EmbeddingBag])
def test_the_modules_pass_their_options_on(job, module):
    limits = {"admit_after": 2, "max_candidates": 700, "evict_after": 8, "max_rows": 900}
    embedding = module(job, "t", 1, dtype="bfloat16", transfer="float16", **limits)
    with refused("dtype bfloat16, admit_after 2, max_candidates 700, evict_after 8, max_rows 900"):
        job.table("t", 1)
    with refused("too large to send as float16"):
        embedding.table.push([1], [[1e5]])
    with pytest.raises(TypeError, match="max_row"):
        module(job, "u", 1, max_row=5)


def test_after_a_full_error_the_step_can_be_ended_without_that_push(join):
    job = join(SGD, FOUR_MIB, servers=1)
    model = nn.Sequential(Embedding(job, "t", 256, init="zeros"), nn.Linear(256, 1))
    optimizer, bias = Optimizer(job, model), model[1].bias.item()
    model(torch.arange(5000)).mean().backward()
    with refused("table `t` does not fit", error=sateen.FullError):
        optimizer.step()
    assert job.current_step == 0
    optimizer.step()
    assert (job.current_step, model[1].bias.item()) == (1, pytest.approx(bias - 1, abs=1e-3))
    assert not model[0].table.pull(range(5000)).any()

    model[0].table.push([1], np.ones((1, 256)))
    job.step()
    assert (model[0].table.pull([1]) == -1).all()
