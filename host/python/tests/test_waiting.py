"""Ctrl-C, threads and forks."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from harness import ASYNC, NAME, PATIENCE, SGD, group, refused, results, run, start, status, until

import sateen


def interrupt(call):
    """Sends SIGINT from a thread, which runs only once `call` has let go of the GIL."""
    is_calling, is_over = threading.Event(), threading.Event()

    def handle(number, frame):
        # Only a wait that is under way counts, so the signal is repeated until it meets one.
        if frame.f_code.co_filename.startswith(sateen.__path__[0]) and not is_over.is_set():
            seen.append((frame, frame.f_lasti))
            if seen[-3:] == seen[-1:] * 3:
                is_over.set()
                raise KeyboardInterrupt

    def send():
        is_calling.wait()
        while not is_over.wait(0.01):
            os.kill(os.getpid(), signal.SIGINT)

    seen, sender = [], threading.Thread(target=send)
    usual = signal.signal(signal.SIGINT, handle)
    sender.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            is_calling.set()
            call()
    finally:
        is_over.set()
        sender.join()
        signal.signal(signal.SIGINT, usual)


@contextmanager
def paused(*processes):
    for process in processes:
        os.kill(process, signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            os.kill(process, signal.SIGCONT)


def servers():
    return [server["pid"] for server in status()["groups"]["servers"]["instances"]]


PATIENT = f'coordination = {{ heartbeat_timeout = "{PATIENCE}s", session_timeout = "{PATIENCE}s" }}'


def test_ctrl_c_interrupts_each_wait_for_the_servers_and_nothing_is_lost(join):
    job = join(SGD, ASYNC, PATIENT)
    table, dense = job.table("t", 1), job.dense("d", [1])
    with paused(*servers()):
        prefetch = table.prefetch([2])
        for call in [prefetch.wait, lambda: table.pull([1]), dense.pull, lambda: len(table)]:
            interrupt(call)
        interrupt(lambda: job.table("u", 1))
        interrupt(lambda: table.warm_start([3], [[0]]))
        table.push([1], [[1]])
        for call in [lambda: table.push([1], [[10]]), job.step, job.finish]:
            interrupt(call)
    job.step()
    assert (table.pull([1]).item(), prefetch.wait().item(), job.current_step) == (-1, 0, 1)


def test_ctrl_c_interrupts_each_wait_for_the_master_and_for_others(join):
    job = join(SGD, PATIENT)
    events, watch = job.events(), job.discover("web")
    with sateen.connect(NAME) as other, other.lock("lock"), other.campaign("chief"):
        for call in [
            events.wait,
            watch.wait,
            job.campaign("chief").wait_to_lead,
            lambda: job.lock("lock"),
            lambda: job.wait_for_step(1),
        ]:
            interrupt(call)
    with paused(status()["master"]["pid"]):
        for call in [lambda: sateen.connect(NAME), job.ready, lambda: job.store.get("/a")]:
            interrupt(call)
    with job.announce("web", "here"), job.lock("lock"):
        assert watch.wait(PATIENCE)


def slow_partner(job):
    table = job.table("t", 1)
    table.push([1], [[[2, 4][job.instance]]])
    if job.instance == 0:
        interrupt(job.step)
        job.store.create("/go")
    else:
        until("the interruption", lambda: job.store.get("/go"))
    job.step()
    return job.current_step, table.pull([1]).item()


def test_an_interrupted_step_is_taken_up_and_counts_once():
    assert run(slow_partner, SGD, trainers=2) == [(1, -3)] * 2


def test_threads_share_a_connection(join):
    job = join(SGD, ASYNC)
    table = job.table("t", 1)

    def work(_):
        for _ in range(200):
            table.push([1], [[-1]])
            table.pull([1])
            sateen.connect().step()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (table.pull([1]).item(), job.current_step) == (800, 800)


def in_child(method, function, *arguments):
    child = multiprocessing.get_context(method).Process(target=function, args=arguments)
    child.start()
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0


def forks(job):
    table, events, lock = job.table("t", 1), job.events(), job.lock("lock")
    kept = [table.prefetch([1]), job.announce("web", "here"), job.campaign("chief")]
    table.push([1], [[1]])
    if (child := os.fork()) == 0:
        for call in [job.step, lambda: table.pull([1]), events.wait, lock.release, kept[0].wait]:
            with refused("after a fork"):
                call()
        # It drops everything, and runs the exit handlers.
        kept.clear()
        raise SystemExit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    job.step()
    return table.pull([1]).item(), lock.is_held(), len(job.discover("web").current)


def test_a_forked_child_gets_an_error_and_leaves_the_parent_alone():
    assert run(forks, SGD) == [(-1, True, 1)]


def read_as_child(instance):
    job = sateen.connect()
    assert (job.is_trainer, job.instance, job.instances) == (False, instance, 2)
    assert job.table("t", 1).pull([1]).item() == -1


def has_children(job):
    job.table("t", 1).push([1], [[1]])
    job.step()
    for method in ["fork", "spawn"]:
        in_child(method, read_as_child, job.instance)
    job.step()
    return job.current_step


def test_a_child_that_connects_is_a_reader():
    assert run(has_children, SGD, trainers=2) == [2, 2]


def leaves_at_once(job):
    threading.Thread(target=list, args=[job.events()], daemon=True).start()
    job.table("t", 16).push(np.arange(500_000), np.ones((500_000, 16)))
    job.report(last=1)


def counts_rows(job):
    job.wait_for_step(1)
    return len(job.table("t", 16))


def test_exiting_delivers_what_is_under_way():
    start(SGD, ASYNC, group("workers", leaves_at_once), group("readers", counts_rows, 1, False))
    assert (results("readers"), status()["metrics"]) == ([500_000], {"last": 1})
