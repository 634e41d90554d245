"""`sateen.open` and `sateen.follow`, on arrays and under PyTorch."""

import asyncio
import copy
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import NAME, PATIENCE, command, refused, run, until
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import sateen
from sateen.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Optimizer, load_export

ADAM = 'optimizers.default = { plugin = "adam", params = { lr = 0.05 } }'
SAVED = 'checkpoint.dir = "checkpoints"'
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Ranker(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4))
        self.towers = nn.ModuleList()
        self.towers.append(Embedding(job, "users", 4, padding_idx=0, transfer="float16"))
        self.tables = EmbeddingBagCollection(job, {"item": 4, "tags": 2}, dtype="bfloat16")
        self.top = nn.Linear(14, 1)

    def forward(self, ids):
        numbers = self.bottom((ids[:, :1] % 7).float().to(self.top.weight.device))
        pooled = self.tables({"item": ids[:, 1], "tags": ids}).values()
        return self.top(torch.cat([numbers, self.towers[0](ids[:, 0]), pooled], 1))


def some_ids(seed, most):
    return torch.randint(most, (64, 3), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def predictions(model):
    """Most of these ids were never trained."""
    return model.eval()(some_ids(-1, 500))


def agrees(job, is_local):
    model = Ranker(job).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 0.05) if is_local else Optimizer(job, model)
    follower, opened, checked = sateen.follow(), None, 0
    for step in range(1, 10):
        optimizer.zero_grad()
        (model.train()(some_ids(step, 100)) - 1).square().mean().backward()
        optimizer.step()
        if is_local:
            job.step()
        if step % 3 == 0:
            job.save()
            if opened is None:
                opened = sateen.open("checkpoints")
                served = [Ranker(it).to(DEVICE) for it in (opened, follower)]
            assert opened.refresh() == (step > 3)
            assert opened.step == follower.wait_for_step(step, PATIENCE) == step
            for own in served:
                checked += torch.equal(predictions(own), predictions(model))
    return checked


@pytest.mark.parametrize("is_local", [False, True])
def test_open_follow_and_the_trainer_predict_the_same_bits(is_local):
    assert run(agrees, ADAM, SAVED, "checkpoint.increments = 5", servers=2, argument=is_local) == [
        6
    ]


class Counter(nn.Module):
    """Everything in it counts the steps."""

    def __init__(self, job):
        super().__init__()
        self.first = nn.Parameter(torch.zeros(3))
        self.a = Embedding(job, "a", 1, init="zeros")
        self.b = EmbeddingBag(job, "b", 1, init="zeros")
        self.register_buffer("steps", torch.zeros(1, dtype=torch.int64))

    def counts(self, meanwhile):
        ids = torch.arange(50)
        early = [self.first.clone(), self.a(ids).ravel()]
        meanwhile()
        return torch.cat([*early, self.b(ids[:, None]).ravel(), self.first, self.steps])

    def forward(self, meanwhile=lambda: None):
        return self.counts(meanwhile)


def counting(job):
    model = Counter(job)
    optimizer = Optimizer(job, model)

    def step():
        optimizer.zero_grad()
        (-model()[3:-1].sum()).backward()
        model.steps += 1
        optimizer.step()

    step()
    return step


def the_step(counts):
    (step,) = set(counts.tolist())
    return step


def test_a_call_or_a_method_sees_one_step_from_its_first_use_on(job):
    step, follower = counting(job), sateen.follow(NAME)

    def moves_on():
        step()
        follower.wait_for_step(job.current_step, PATIENCE)

    for call in [lambda it: it(moves_on), lambda it: it.counts(moves_on)]:
        model = Counter(follower)
        for _ in range(2):
            assert the_step(call(model)) == job.current_step - 1
    with follower.hold() as held:
        moves_on()
        assert the_step(model()) == follower.step == held == job.current_step - 1
        assert follower.table("a").pull([1]) == follower.dense("first").pull()[0] == held

    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model(interrupted)
    moves_on()
    assert the_step(model()) == job.current_step


def test_threads_see_whole_steps_and_one_that_is_stuck_holds_up_no_other(job):
    step, follower = counting(job), sateen.follow(NAME)
    model, is_over = Counter(follower), threading.Event()

    def serve():
        seen = set()
        while len(seen) < 5 and not is_over.is_set():
            seen.add(the_step(model(os.sched_yield)))
        return len(seen)

    with ThreadPoolExecutor(4) as pool:
        try:
            served = [pool.submit(serve) for _ in range(4)]
            until("the requests", lambda: step() or all(it.done() for it in served))
            assert [it.result() for it in served] == [5] * 4

            has_begun = threading.Event()
            stuck = pool.submit(model, lambda: (has_begun.set(), is_over.wait()))
            has_begun.wait()
            step()
            follower.wait_for_step(job.current_step, PATIENCE)
            old = the_step(model())
        finally:
            is_over.set()
        assert the_step(stuck.result()) == old < the_step(model()) == job.current_step


def test_each_task_holds_a_step_of_its_own(job):
    table = job.table("t", 1)

    def step():
        table.push([1], [[-1]])
        job.step()
        follower.wait_for_step(job.current_step, PATIENCE)

    async def request():
        with follower.hold():
            step()
            await asyncio.sleep(0)
            return follower.table("t").pull([1]).item()

    async def both():
        return await asyncio.gather(request(), request())

    follower = sateen.follow(NAME, tables=["t"])
    assert asyncio.run(both()) == [0, 1]


def test_a_task_does_not_block_the_loop_on_which_an_older_request_must_end(job, monkeypatch):
    tensor = job.dense("d", [0])
    follower = sateen.follow(NAME)
    follower._requests.is_shared = True
    monkeypatch.setattr(follower._requests._ended, "wait", pytest.fail)

    async def request():
        with follower.hold():
            tensor.push([-1])
            job.step()
            follower.wait_for_step(job.current_step, PATIENCE)
            await asyncio.sleep(0)
            return follower.step

    async def both():
        return await asyncio.gather(request(), request())

    assert (asyncio.run(both()), follower.step) == ([0, 0], 2)


def test_arrays_are_read_as_from_a_job_and_bad_calls_say_why(job):
    table = job.table("t", 2, init="uniform")
    table.warm_start([-1, 5], [[1, 2], [3, 254]])
    job.dense("d", [[1, 2]])
    job.step()
    with sateen.open(job.save("saved").parent) as model:
        own, ids = model.table("t"), [5, 6, 2**64 - 1]
        assert np.array_equal(model.pull({own: ids})[own], table.pull(ids))
        assert (len(own), own.contains(ids).tolist()) == (2, [True, False, True])
        assert sorted(it for ids, _ in own.scan() for it in ids) == [-1, 5]
        assert model.dense("d").pull().tolist() == [[1, 2]] and list(model.tables()) == ["t"]
        assert model.problem is None and model.age >= 0 and not model.refresh()
        for call, words in [
            (lambda: model.table("tt"), "no table `tt`"),
            (lambda: model.table("t", 3), "rows of 2 values"),
            (lambda: model.table("d"), "is no table"),
            (lambda: model.dense("d", [1]), "has the shape (1, 2)"),
            (lambda: own.pull([0.5]), "integer"),
            (lambda: sateen.open("saved", dtype="int4"), "int8"),
            (lambda: sateen.open("saved", tables="t"), "a list of names"),
            (lambda: sateen.open("nowhere"), "nowhere"),
            (lambda: sateen.follow("nobody"), "`nobody`"),
        ]:
            with refused(words):
                call()
    with refused("closed", error=sateen.FailedError):
        own.pull([1])
    assert sateen.open("saved", dtype="int8").table("t").pull([5]).tolist() == [[4, 254]]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_open_model_serves_in_a_forked_child_and_a_follower_refuses_to_go_stale(job):
    job.table("t", 1).warm_start([1], [[7]])
    opened, follower = sateen.open(job.save("saved")), sateen.follow(NAME)
    if (child := os.fork()) == 0:
        try:
            with refused("in each worker"):
                follower.table("t")
            os._exit(int(opened.table("t").pull([1]).item()))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_the_habits_of_a_service_give_the_trained_model_or_an_error(job):
    counting(job)()
    saved = job.save("saved")

    def built():
        model = Counter(served := sateen.open(saved))
        optimizer = Optimizer(served, model)
        torch.optim.lr_scheduler.StepLR(optimizer, 10)
        model.load_state_dict({"first": torch.ones(3), "a.weight": torch.ones(9, 1)}, strict=False)
        with refused("read-only"):
            optimizer.step()
        return model

    wrapper = nn.ModuleDict({"trained": built(), "own": nn.Linear(1, 1)})
    with torch.device("meta"):
        on_meta = Counter(sateen.open(saved))
    with torch.inference_mode():
        for model in [wrapper["trained"], on_meta, torch.compile(built(), backend="eager")]:
            assert the_step(model()) == 2
    for other in [copy.deepcopy(on_meta), pickle.loads(pickle.dumps(on_meta))]:
        other.a.weight.data[torch.tensor([0])] = torch.tensor([[9.0]])
        assert other()[3] == 9 and the_step(on_meta()) == 2
    with refused("read-only"):
        on_meta.load_state_dict({**other.state_dict(), "first": torch.zeros(3)})
    assert the_step(on_meta()) == 2

    renamed = Counter(sateen.open(saved))
    renamed.second = renamed._parameters.pop("first")
    with refused("`second` is not stored", "`first`"):
        renamed()


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_copy_a_conversion_or_a_single_layer_has_the_trained_weights(job):
    def built(source):
        model = nn.Sequential(Embedding(source, "t", 2), nn.Sequential(nn.Linear(2, 1)))
        model.offset = nn.Parameter(torch.zeros(1))
        return model

    def step():
        optimizer.zero_grad()
        (trained(ids) + trained.offset).sum().backward()
        optimizer.step()
        follower.wait_for_step(job.current_step, PATIENCE)

    trained, ids, ones = built(job), torch.arange(3), torch.ones(2)
    optimizer, follower = Optimizer(job, trained), sateen.follow(NAME)
    step()
    assert copy.deepcopy(built(follower)).offset == trained.offset != 0
    small = torch.ao.quantization.quantize_dynamic(built(follower), {nn.Linear}, inplace=True)
    assert_close(small(ids), trained(ids), rtol=0.05, atol=0.2)
    served = built(follower)
    for _ in range(2):
        assert served[1][0](ones) == trained[1][0](ones)
        step()
    with follower.hold():
        assert served.offset == trained.offset


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_small_export_loads_as_the_rows_that_open_keeps(job, dtype):
    job.table("t", 8).warm_start(range(9), torch.randn(9, 8))
    saved, ids = job.save("saved"), torch.arange(10)
    command("checkpoint", "export", "saved", "export", "--dtype", dtype)
    expected = torch.from_numpy(sateen.open(saved, dtype=dtype).table("t").pull(ids))
    plain = nn.ModuleDict({"t": nn.Embedding(1, 8)})
    load_export(plain, "export")
    warm = nn.ModuleDict({"t": Embedding(job, "warm", 8, init="zeros")})
    warm.load_state_dict(load_file("export"))
    for model in [plain, warm]:
        assert_close(model["t"](ids), expected, rtol=0, atol=0)
