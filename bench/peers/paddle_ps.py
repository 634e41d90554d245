"""PaddlePaddle's brpc C++ parameter server: one worker process, one server process.

    pip install paddlepaddle==2.6.2 numpy==1.26.4 protobuf==4.25.9 setuptools
    unshare -n sh -c 'ip link set lo up && python paddle_ps.py'   # or: paddle_ps.py merged

The 3.3.1 wheel is built without this server. There is no model: the worker runs only the
operators that Fleet's async mode generates for sparse_embedding and for a dense parameter.
Ids are spread over 63 bits, and the C++ client de-duplicates them.

Pushes are asynchronous, so a pull may miss the last push; the queue is flushed inside each
window. A flush sleeps at least 0.1 s, so windows last 2.5 s here. By default each push is
sent as soon as possible. "merged" keeps Paddle's own default, which sums about 12 steps'
gradients in the worker and sends them as one update: less work, and staler values.
"""

import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base import core

import workloads as w

RULE = f"""name: "StdAdaGradSGDRule" adagrad {{ learning_rate: {w.ADAGRAD_LR} initial_range: 0.05
    initial_g2sum: {w.ADAGRAD_INITIAL} weight_bounds: -1e9 weight_bounds: 1e9 }}"""
ADAM: dict[str, float] = {"Param": 0, "Moment1": 0, "Moment2": 0}
ADAM |= {"Beta1Pow": w.BETA1, "Beta2Pow": w.BETA2, "LearningRate": w.ADAM_LR}
SLOTS = " ".join(
    f'params: "{name}" dims: {1 if value else w.DENSE} initializers: "fill_constant&{value}"'
    for name, value in ADAM.items()
)
TABLES = f"""
downpour_table_param {{ table_id: 0 table_class: "MemorySparseTable" type: PS_SPARSE_TABLE
  shard_num: 2 common {{ table_name: "table" trainer_num: 1 }}
  accessor {{ accessor_class: "SparseAccessor" fea_dim: {w.DIM + 2} embedx_dim: {w.DIM - 1}
    embedx_threshold: 0 embed_sgd_param {{ {RULE} }} embedx_sgd_param {{ {RULE} }} }} }}
downpour_table_param {{ table_id: 1 table_class: "MemoryDenseTable" type: PS_DENSE_TABLE
  accessor {{ accessor_class: "CommMergeAccessor" fea_dim: {w.DENSE} embedx_dim: 1 }}
  common {{ name: "adam" table_name: "MergedDense" trainer_num: 1 sync: false {SLOTS} }} }}"""
SERVER = f"""server_param {{ downpour_server_param {{ {TABLES} service_param {{
  server_class: "BrpcPsServer" client_class: "BrpcPsClient" service_class: "BrpcPsService"
  start_server_port: 0 server_thread_num: 4 }} }} }}"""
FLAGS = "-max_body_size=314217728 -socket_max_unwritten_bytes=2048000000 -bthread_concurrency=9"
UNMERGED = "".join(
    f" -pserver_push_{kind}_merge_limit=0 -pserver_async_push_{kind}_interval_ms=1"
    for kind in ("sparse", "dense")
)


def serve(hosts: list[str], port: int) -> None:
    server = core.DistFleetWrapper()
    server.init_server(f'init_gflags: "{FLAGS}" {SERVER}', hosts, 0, 1, [])
    server.run_server("127.0.0.1", port)


def put(name: str, value: NDArray[Any]) -> None:
    paddle.static.global_scope().var(name).get_tensor().set(value, paddle.CPUPlace())


def get(name: str) -> w.Floats:
    return np.array(paddle.static.global_scope().var(name).get_tensor())


def operator(kind: str, inputs: dict[str, str], output: str, **attrs: object) -> Callable[[], None]:
    """One operator over variables of the global scope, with no executor around it."""
    block = paddle.static.Program().global_block()
    for name in {*inputs.values(), output}:
        dtype, width = ("int64", 1) if name == "ids" else ("float32", w.DIM)
        block.create_var(name=name, shape=[-1, width], dtype=dtype, persistable=True)
    outputs = {"Out": []} if kind == "send" else {"Outputs": [output]}
    sources = {key: [name] for key, name in inputs.items()}
    op = block.append_op(type=kind, inputs=sources, outputs=outputs, attrs=attrs)
    native = core.Operator.create(op.desc.serialize_to_string())
    return partial(native.run, paddle.static.global_scope(), paddle.CPUPlace())


def work(hosts: list[str], server_pid: int, merged: bool) -> None:
    paddle.enable_static()
    peer, w.WINDOW_S = "paddle-ps-merged" if merged else "paddle-ps", 2.5
    flags = FLAGS if merged else FLAGS + UNMERGED
    worker = f"worker_param {{ downpour_worker_param {{ {TABLES} }} }}"
    client = core.DistFleetWrapper()
    client.init_worker(f'init_gflags: "{flags}" {SERVER} {worker}', hosts, 0)
    table = {"table_id": 0, "padding_idx": 0, "is_distributed": True}
    lookup = operator("distributed_lookup_table", {"Ids": "ids", "W": "w"}, "rows", **table)
    counters = {"Ids": "ids", "Shows": "show", "Clicks": "click"}
    shape = {"size": w.DIM, "slots": [1], "use_cvm_op": False}
    push = operator("distributed_push_sparse", counters, "g", **shape, **table)
    send = operator("send", {"X": "dg"}, "dg", table_id=1, is_sparse=0, send_varnames=["dg"])
    for name, value in {"show": [1], "click": [0], "w": [[0] * w.DIM], "rows": [0]}.items():
        put(name, np.array(value, np.float32))

    def pull(ids: w.Ints) -> None:
        put("ids", ids[:, None])
        lookup()

    def step(ids: w.Ints, grad: w.Floats) -> None:
        pull(ids)
        put("g", grad)  # The push multiplies this in place by the batch size.
        push()

    def flush() -> None:
        client.client_flush()

    def settle() -> None:
        flush()
        time.sleep(0.2)

    empty = w.rss(server_pid)
    for ids in np.array_split(w.spread(np.arange(w.ROWS)), 64):
        step(ids, np.zeros((len(ids), w.DIM), np.float32))  # A row is whole after a push.
    settle()
    w.report(peer, "memory", {"bytes_per_row": round((w.rss(server_pid) - empty) / w.ROWS, 1)})

    # Paddle averages the gradients of equal ids, and adds the square after the step.
    ids, grad = next(w.cycle("sparse-zipf", spread_ids=True)), w.gradient(w.BATCH, w.DIM)
    scaled = (grad / w.BATCH).astype(np.float32)
    g = w.summed(ids, grad) / w.summed(ids, np.ones_like(grad))
    for squares in (0, g * g):
        step(ids, scaled)
        before = get("rows")
        settle()
        pull(ids)
        expected = -w.ADAGRAD_LR * g * np.sqrt(w.ADAGRAD_INITIAL / (w.ADAGRAD_INITIAL + squares))
        np.testing.assert_allclose(get("rows") - before, expected, atol=1e-5)

    def next_step(source: Iterator[w.Ints]) -> None:
        step(next(source), scaled)

    for workload in w.SPARSE:
        source = w.cycle(workload, spread_ids=True)
        figures = w.measure(partial(next_step, source), flush)
        w.report(peer, workload, figures, ids="63-bit")

    def dense() -> None:
        send()
        client.pull_dense_params(paddle.static.global_scope(), 1, ["dense"])

    grad = w.gradient(w.DENSE)
    put("dg", grad)
    put("dense", np.zeros_like(grad))
    send()
    settle()
    client.pull_dense_params(paddle.static.global_scope(), 1, ["dense"])
    # Each of the server's 10 threads advances Adam's shared step count, so it reads 2 to 11.
    clear, t = np.abs(grad) > 0.01, np.arange(2, 12)
    first = w.ADAM_LR * (1 - w.BETA1) / np.sqrt(1 - w.BETA2)
    sizes = first * np.sqrt(1 - w.BETA2**t) / (1 - w.BETA1**t)
    moved = (-get("dense") * np.sign(grad))[clear]
    np.testing.assert_array_less(np.min([np.abs(moved - size) for size in sizes], axis=0), 1e-6)
    w.report(peer, "dense", w.measure(dense, flush))

    singles = itertools.cycle(w.spread(w.batches("sparse-uniform")[0])[:, None])
    w.WINDOW_S = 1.0
    w.report(peer, "small", w.measure(lambda: pull(next(singles))))


def main() -> None:
    port = w.free_port()
    hosts = [core.PSHost("127.0.0.1", port, 0).serialize_to_string()]
    fork = multiprocessing.get_context("fork").Process
    server = fork(target=serve, args=(hosts, port), daemon=True)
    server.start()
    try:
        w.wait_for(port)
        worker = fork(target=work, args=(hosts, server.pid, "merged" in sys.argv), daemon=True)
        worker.start()
        worker.join()
    finally:
        server.kill()
    sys.exit(worker.exitcode)


if __name__ == "__main__":
    main()
