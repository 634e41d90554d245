"""A torch.distributed.rpc parameter server: one worker process, one server process.

    pip install torch==2.16.0 numpy==2.4.6
    unshare -n sh -c 'ip link set lo up && python torch_rpc.py'   # or: torch_rpc.py tcp|shm

"tcp" forces TensorPipe onto its uv transport and basic channel, as between machines.
"shm" leaves TensorPipe's defaults, which use shared memory on one machine.
PyTorch has no hashed table, so ids are row indexes. PyTorch 2.16 deprecates this API.
Each process computes on one thread unless OMP_NUM_THREADS says otherwise.
"""

import itertools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import rpc

import workloads as w

STATE: dict[str, Tensor] = {}
ADAM: list[torch.optim.Adam] = []


def create_table() -> None:
    STATE["rows"] = torch.empty(w.ROWS, w.DIM).uniform_(-0.05, 0.05)
    STATE["squares"] = torch.full((w.ROWS, w.DIM), w.ADAGRAD_INITIAL)


def create_dense() -> Tensor:
    STATE["dense"] = torch.rand(w.DENSE)
    ADAM[:] = [torch.optim.Adam([STATE["dense"]], lr=w.ADAM_LR, fused=True)]
    return STATE["dense"]


def pull(ids: Tensor) -> Tensor:
    return STATE["rows"].index_select(0, ids)


def push_unique(ids: Tensor, grad: Tensor) -> None:
    """Adagrad on the touched rows; faster than torch.optim.Adagrad on a sparse gradient."""
    squares = STATE["squares"].index_select(0, ids).addcmul_(grad, grad)
    STATE["squares"].index_copy_(0, ids, squares)
    STATE["rows"].index_add_(0, ids, squares.rsqrt_().mul_(grad), alpha=-w.ADAGRAD_LR)


def merge(count: int, inverse: Tensor, grad: Tensor) -> Tensor:
    return torch.zeros(count, w.DIM).index_add_(0, inverse, grad)


def push(ids: Tensor, grad: Tensor) -> None:
    unique, inverse = torch.unique(ids, sorted=False, return_inverse=True)
    push_unique(unique, merge(len(unique), inverse, grad))


def push_pull_dense(grad: Tensor) -> Tensor:
    STATE["dense"].grad = grad
    ADAM[0].step()
    return STATE["dense"]


def call(function: Callable[..., object], *args: Tensor) -> Tensor:
    answer: Tensor = rpc.rpc_sync("server", function, args)
    return answer


def step_server_dedup(source: Iterator[w.Ints], grad: Tensor) -> Tensor:
    ids = torch.from_numpy(next(source))
    rows = call(pull, ids)
    call(push, ids, grad)
    return rows


def step_client_dedup(source: Iterator[w.Ints], grad: Tensor) -> Tensor:
    unique, inverse = torch.unique(
        torch.from_numpy(next(source)), sorted=False, return_inverse=True
    )
    rows = call(pull, unique).index_select(0, inverse)
    call(push_unique, unique, merge(len(unique), inverse, grad))
    return rows


def join(name: str, rank: int, transport: str, port: int) -> None:
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    tcp: dict[str, Any] = {"_transports": ["uv"], "_channels": ["basic"]}
    forced = tcp if transport == "tcp" else {}
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=1, init_method=f"tcp://127.0.0.1:{port}", rpc_timeout=30, **forced
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def serve(transport: str, port: int) -> None:
    join("server", 0, transport, port)
    rpc.shutdown()


def work(transport: str, port: int, server_pid: int) -> None:
    join("worker", 1, transport, port)
    peer, grad = f"torch-rpc-{transport}", torch.from_numpy(w.gradient(w.BATCH, w.DIM))
    empty = w.rss(server_pid)
    call(create_table)
    w.report(peer, "memory", {"bytes_per_row": round((w.rss(server_pid) - empty) / w.ROWS, 1)})

    steps = {"server-dedup": step_server_dedup, "client-dedup": step_client_dedup}
    ids = w.batches("sparse-zipf")[0]
    for step in steps.values():
        call(create_table)
        before = step(iter([ids]), grad).numpy()
        w.check_adagrad(before, call(pull, torch.from_numpy(ids)).numpy(), ids, grad.numpy())
    for workload in w.SPARSE:
        source = w.cycle(workload)
        variants = {name: partial(step, source, grad) for name, step in steps.items()}
        w.report(peer, workload, w.measure_fastest(variants), ids="index")

    grad = torch.from_numpy(w.gradient(w.DENSE))
    w.check_adam(call(create_dense).numpy(), call(push_pull_dense, grad).numpy(), grad.numpy())
    w.report(peer, "dense", w.measure(lambda: call(push_pull_dense, grad)))

    singles = itertools.cycle([torch.tensor([i]) for i in w.batches("sparse-uniform")[0]])
    w.report(peer, "small", w.measure(lambda: call(pull, next(singles))))
    rpc.shutdown()


def main() -> None:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    spawn = multiprocessing.get_context("fork").Process
    for transport in sys.argv[1:] or ["tcp", "shm"]:
        port = w.free_port()
        server = spawn(target=serve, args=(transport, port), daemon=True)
        server.start()
        worker = spawn(target=work, args=(transport, port, server.pid), daemon=True)
        worker.start()
        worker.join()
        server.join(2)
        server.kill()
        if worker.exitcode:
            sys.exit(f"{transport}: the worker failed")


if __name__ == "__main__":
    main()
