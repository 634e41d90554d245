"""The forward and backward pass of the tables of dlrm.py alone, with bags of 20 ids and wide rows.

    python bags.py fbgemm|collection

`collection` runs as a job's trainer. Each step ends with the rows updated, by Adagrad.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

import dlrm

ROWS, BATCH, LENGTH, DIM = 1_000_000, 2048, 20, 64
BATCHES, WINDOWS, STEPS = 16, 5, 8

Tables = tuple[Callable[[Tensor], Tensor], Callable[[], None]]
"""What pools ids of shape [table, bag, id], and what ends a step."""


def fused() -> Tables:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    place = (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
    tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, DIM, *place) for rows in dlrm.sizes(ROWS)],
        optimizer=EmbOptimType.EXACT_ADAGRAD,
        learning_rate=dlrm.LR,
    )
    tables.init_embedding_weights_uniform(-0.01, 0.01)
    offsets = torch.arange(dlrm.TABLES * BATCH + 1) * LENGTH
    return lambda ids: tables(ids.flatten(), offsets), lambda: None


def collection() -> Tables:
    import sateen.torch

    job = sateen.connect()
    tables = sateen.torch.EmbeddingBagCollection(job, dict.fromkeys(dlrm.NAMES, DIM))
    return lambda ids: tables(dlrm.by_name(ids)).values(), job.step


def batches() -> Tensor:
    """The ids are drawn as in dlrm.py."""
    size = BATCHES * BATCH * LENGTH // dlrm.BATCHES
    ids = torch.cat([it[0] for it in dlrm.batches(ROWS, size, 7)], dim=1)
    return ids.view(dlrm.TABLES, BATCHES, BATCH, LENGTH).transpose(0, 1).contiguous()


def main(variant: str) -> None:
    pool, end_step = {"fbgemm": fused, "collection": collection}[variant]()
    source, gradient = itertools.cycle(batches()), torch.randn(BATCH, dlrm.TABLES * DIM) * 0.01

    def milliseconds(steps: int) -> float:
        start = time.perf_counter()
        for ids in itertools.islice(source, steps):
            pool(ids).backward(gradient)
            end_step()
        return (time.perf_counter() - start) / steps * 1e3

    milliseconds(BATCHES)
    median = statistics.median(milliseconds(STEPS) for _ in range(WINDOWS))
    print(json.dumps({"variant": variant, "ms": round(median, 3)}))


if __name__ == "__main__":
    main(sys.argv[1])
