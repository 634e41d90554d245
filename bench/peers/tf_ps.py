"""TensorFlow's gRPC parameter server: one worker process, one server process.

    pip install tensorflow-cpu==2.21.0 numpy==2.4.6
    unshare -n sh -c 'ip link set lo up && python tf_ps.py'

Variables and their fused optimizer kernels are placed on the ps task. The worker is a graph
session connected straight to it, which is the fewest hops. Ids are row indexes.
tf.distribute.Server listens on every interface, so keep it in a namespace as shown.
"""

import itertools
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import tensorflow as tf

import workloads as w

v1 = tf.compat.v1
CONFIG = v1.ConfigProto(intra_op_parallelism_threads=2, inter_op_parallelism_threads=1)


def serve(port: int) -> None:
    cluster = {"ps": [f"127.0.0.1:{port}"]}
    tf.distribute.Server(cluster, job_name="ps", protocol="grpc", config=CONFIG).join()


def work(port: int, server_pid: int) -> None:
    v1.disable_eager_execution()
    ids, grad = v1.placeholder(tf.int64, [None]), v1.placeholder(tf.float32, [None, w.DIM])
    dense_grad = v1.placeholder(tf.float32, [w.DENSE])
    with tf.device("/job:ps/task:0"):
        table = tf.Variable(tf.random.uniform([w.ROWS, w.DIM], -0.05, 0.05))
        squares = tf.Variable(tf.fill([w.ROWS, w.DIM], w.ADAGRAD_INITIAL))
        rows = tf.gather(table, ids)
        adagrad = partial(
            tf.raw_ops.ResourceSparseApplyAdagrad,
            var=table.handle,
            accum=squares.handle,
            lr=w.ADAGRAD_LR,
        )
        unique, inverse = tf.unique(ids)
        summed = tf.math.unsorted_segment_sum(grad, inverse, tf.size(unique))
        push_op = adagrad(grad=summed, indices=unique)
        push_unique_op = adagrad(grad=grad, indices=ids)
        dense = tf.Variable(tf.random.uniform([w.DENSE]))
        adam = v1.train.AdamOptimizer(w.ADAM_LR).apply_gradients([(dense_grad, dense)])
        with tf.control_dependencies([adam]):
            updated = dense.read_value()

    session = v1.Session(f"grpc://127.0.0.1:{port}", config=CONFIG)
    local = v1.Session(config=v1.ConfigProto(intra_op_parallelism_threads=1), graph=tf.Graph())
    with local.graph.as_default():
        raw, raw_grad = v1.placeholder(tf.int64, [None]), v1.placeholder(tf.float32, [None, w.DIM])
        distinct, where = tf.unique(raw)
        total = tf.math.unsorted_segment_sum(raw_grad, where, tf.size(distinct))
    dedup = local.make_callable([distinct, where, total], [raw, raw_grad])
    pull = session.make_callable(rows, [ids])
    push = session.make_callable(push_op, [ids, grad])
    push_unique = session.make_callable(push_unique_op, [ids, grad])
    g = w.gradient(w.BATCH, w.DIM)

    def server_dedup(source: Iterator[w.Ints]) -> w.Floats:
        batch = next(source)
        values: w.Floats = pull(batch)
        push(batch, g)
        return values

    def client_dedup(source: Iterator[w.Ints]) -> w.Floats:
        batch, positions, merged = dedup(next(source), g)
        values: w.Floats = np.take(pull(batch), positions, axis=0)
        push_unique(batch, merged)
        return values

    steps: dict[str, Callable[[Iterator[w.Ints]], w.Floats]]
    steps = {"server-dedup": server_dedup, "client-dedup": client_dedup}
    session.run(dense.initializer)
    empty = w.rss(server_pid)
    session.run([table.initializer, squares.initializer])
    w.report("tf-ps", "memory", {"bytes_per_row": round((w.rss(server_pid) - empty) / w.ROWS, 1)})
    batch = w.batches("sparse-zipf")[0]
    for step in steps.values():
        session.run(v1.global_variables_initializer())
        w.check_adagrad(step(iter([batch])), pull(batch), batch, g)
    for workload in w.SPARSE:
        source = w.cycle(workload)
        variants = {name: partial(step, source) for name, step in steps.items()}
        w.report("tf-ps", workload, w.measure_fastest(variants), ids="index")

    push_pull, big = session.make_callable(updated, [dense_grad]), w.gradient(w.DENSE)
    w.check_adam(session.run(dense), push_pull(big), big)
    w.report("tf-ps", "dense", w.measure(lambda: push_pull(big)))
    singles = itertools.cycle(w.batches("sparse-uniform")[0][:, None])
    w.report("tf-ps", "small", w.measure(lambda: pull(next(singles))))


def main() -> None:
    port = w.free_port()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(port,), daemon=True)
    server.start()
    assert server.pid

    def give_up() -> None:
        server.kill()
        os._exit(1)

    watchdog = threading.Timer(150, give_up)
    watchdog.start()  # The worker would wait forever for a server that has died.
    try:
        w.wait_for(port)
        work(port, server.pid)
    finally:
        watchdog.cancel()
        server.kill()


if __name__ == "__main__":
    main()
