"""The modules of `sateen.torch`."""

import copy
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from harness import ASYNC, NAME, SGD, command, refused, run
from torch import nn, tensor
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import sateen
from sateen.torch import Embedding, EmbeddingBag, Optimizer, load_export


def rows(module, ids):
    return torch.from_numpy(module.table.pull(ids))


def small(job):
    model = nn.Sequential(Embedding(job, "t", 2, scale=1), nn.Linear(2, 1))
    return model, Optimizer(job, model)


def test_bags_match_pytorch_in_every_form(job):
    flat, matrix = tensor([1, 3, 3, 0, 2, 3, 1]), tensor([[1, 3, 3], [3, 3, 3], [0, 2, 1]])
    forms = [
        (flat, tensor([0, 0, 2, 3, 7]), False),
        (flat.int(), tensor([0, 2, 2, 7]).int(), True),
        (matrix, None, False),
        (matrix.T, None, True),
    ]
    cases = [(m, p, f) for m in ["sum", "mean", "max"] for p in [None, 3] for f in forms]
    for number, (mode, padding, (ids, offsets, has_last)) in enumerate(cases):
        named = {"mode": mode, "padding_idx": padding, "include_last_offset": has_last}
        theirs, ours = nn.EmbeddingBag(4, 3, **named), EmbeddingBag(job, f"t{number}", 3, **named)
        ours.load_state_dict(theirs.state_dict())
        if offsets is None:
            theirs.include_last_offset = False
        weights = torch.rand(ids.shape)
        seen = []
        for bag in theirs, ours:
            given = weights.clone().requires_grad_() if mode == "sum" else None
            output = bag(ids, offsets, given)
            (output**2).sum().backward()
            seen.append((output, None if given is None else given.grad))
        job.step()
        assert_close(seen[1], seen[0])
        assert_close(rows(ours, range(4)), theirs.weight - theirs.weight.grad)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_batch_of_empty_bags_changes_nothing(job, mode):
    bag, nothing = EmbeddingBag(job, "t", 2, mode=mode, padding_idx=-1), tensor([]).long()
    for arguments in [(nothing, tensor([0, 0])), (nothing.view(2, 0),), (tensor([[-1], [-1]]),)]:
        output = bag(*arguments)
        assert_close(output, torch.zeros(2, 2))
        output.sum().backward()
        job.step()
    assert (len(bag.table), job.current_step) == (0, 3)


def test_an_embedding_takes_any_shape_and_pads_with_zeros(job):
    embedding = Embedding(job, "t", 2, padding_idx=-1)
    before = rows(embedding, [2**62])
    assert embedding(tensor(5)).shape == (2,)
    ids = tensor([[[2**62, -1, 2**62]]])
    output = embedding(ids)
    assert_close(output[0, 0], torch.cat([before, torch.zeros(1, 2), before]))
    ids.zero_()
    output.mul_(3).sum().backward()
    job.step()
    assert_close(rows(embedding, [2**62]), before - 6)
    assert len(embedding.table) == 1


def test_wrong_input_says_what_was_expected(job):
    bag, ids = EmbeddingBag(job, "t", 2), tensor([1, 2])
    for call, expected in [
        (lambda: bag([1, 2]), "a tensor of ids, got list"),
        (lambda: bag(tensor([[1.0]])), "integer type, got torch.float32"),
        (lambda: bag(ids), "tensor of offsets"),
        (lambda: bag(ids, tensor([1])), "begin at 0"),
        (lambda: bag(ids, tensor([0, 2, 1])), "never fall"),
        (lambda: bag(ids, tensor([0, 3])), "within the 2 ids"),
        (lambda: bag(ids, tensor([0.0])), "int32 or int64"),
        (lambda: bag(ids, tensor([0]), torch.ones(2)), 'the mode "sum"'),
        (lambda: bag.load_state_dict({"weight": torch.ones(3, 4)}), "shape (3, 2)"),
        (lambda: Embedding(1000, "t", 2), "`sateen.connect()`"),
        (lambda: Optimizer(job, bag.parameters()), "a module"),
        (lambda: Optimizer(job, nn.LazyLinear(1)), "lazy"),
    ]:
        with refused(expected):
            call()


def test_backward_passes_add_up_to_one_update_in_async_mode_too(join):
    job = join('optimizers.default = { plugin = "adagrad", params = { lr = 0.1 } }', ASYNC)
    embedding, gradient = Embedding(job, "t", 1, init="zeros"), tensor([[1.0]])
    embedding(tensor([7])).backward(gradient)
    embedding(tensor([7])).backward(gradient.mul_(-3))
    job.step()
    assert_close(rows(embedding, [7]), tensor([[0.1]]))


def test_one_bad_gradient_discards_the_whole_step(job):
    model, optimizer = small(job)
    before = model(tensor([1])).detach()
    model(tensor([1])).sum().backward()
    model[1].bias.grad[0] = torch.nan
    with refused("dense tensor `1.bias`", "NaN"):
        optimizer.step()
    optimizer.zero_grad()
    (model(tensor([1])) * torch.inf).sum().backward()
    with refused("table `t`"):
        optimizer.step()
    optimizer.zero_grad()
    model(tensor([2])).sum().backward()
    Embedding(job, "u", 1)(tensor([1, 1])).backward(torch.full((2, 1), 3e38))
    with refused("table `u`", "inf in the gradient"):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    assert (len(model[0].table), job.current_step) == (0, 1)
    assert torch.equal(model(tensor([1])), before)


def test_gradients_that_no_step_takes_are_limited(job, monkeypatch):
    monkeypatch.setattr("sateen.torch._sessions._outbox.MAX_LOOKUPS", 10)
    embedding = Embedding(job, "t", 1)
    with refused("table `t`", "call `step()`"):
        for _ in range(11):
            embedding(tensor([1])).backward()


def test_dense_parameters_can_stay_in_a_local_optimizer(job):
    model = nn.Sequential(Embedding(job, "t", 2, scale=1), nn.Linear(2, 2), nn.Linear(2, 1))
    same = nn.Sequential(nn.Embedding.from_pretrained(rows(model[0], range(3)), freeze=False))
    same.extend(copy.deepcopy(model)[1:])
    remote = Optimizer(job, model, lambda name: "default" if name.startswith("1.") else None)
    local = torch.optim.SGD(model[2].parameters(), lr=1)
    for it, optimizers in (model, [local, remote]), (same, [torch.optim.SGD(same.parameters(), 1)]):
        for _ in range(3):
            it(tensor([0, 2])).tanh().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert_close(model(tensor([0, 1, 2])), same(tensor([0, 1, 2])))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["", ASYNC])
def test_a_step_that_is_interrupted_anywhere_counts_once(join, mode):
    job = join(SGD, mode)
    model = nn.ModuleDict({name: Embedding(job, name, 1, init="zeros") for name in "ab"})
    model.bias = nn.Parameter(torch.zeros(1))
    optimizer, is_armed, interruptions = Optimizer(job, model), False, 0

    def interrupt(number, frame):
        if is_armed and frame.f_code.co_filename.startswith(sateen.__path__[0]):
            raise KeyboardInterrupt

    usual, draw = signal.signal(signal.SIGALRM, interrupt), random.Random(1).uniform
    try:
        while interruptions < 200:
            step = job.current_step
            optimizer.zero_grad()
            (model.a(tensor([1])) + model.b(tensor([1])) + model.bias).backward()
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, draw(1e-6, 2e-3))
                optimizer.step()
                is_armed = False
            except KeyboardInterrupt:
                is_armed, interruptions = False, interruptions + 1
                optimizer.step() if job.current_step == step else optimizer.pull()
            seen = [rows(model.a, [1]).item(), rows(model.b, [1]).item(), model.bias.item()]
            assert seen == [-job.current_step] * 3 == [-step - 1] * 3
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)


def test_threads_that_train_lose_no_gradient_and_repeat_none(join):
    job = join(SGD, ASYNC)
    embedding = Embedding(job, "t", 1, init="zeros")

    def work(_):
        for _ in range(300):
            embedding(tensor([1])).backward()
            job.step()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert rows(embedding, [1]).item() == -1200


def test_tensors_of_another_type_or_layout_are_converted(job):
    model = nn.Sequential(Embedding(job, "t", 2, init="zeros"), nn.Linear(2, 3)).bfloat16()
    model[1].weight = nn.Parameter(torch.ones(2, 3, dtype=torch.bfloat16).T)
    nn.init.zeros_(model[1].bias)
    optimizer = Optimizer(job, model)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        model(tensor([1])).sum().backward()
        optimizer.step()
    assert_close(model(tensor([1])), torch.full((1, 3), -50, dtype=torch.bfloat16))


def on_another_device(job):
    """PyTorch's `lazy` device needs no hardware, and NumPy cannot read its tensors."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    outputs = []
    for device in ["cpu", "lazy"]:
        torch.manual_seed(1)
        embedding = Embedding(job, device, 2)
        embedding.load_state_dict({"weight": torch.rand(3, 2).to(device)})
        model = nn.Sequential(embedding, nn.Linear(2, 1)).to(device)
        optimizer = Optimizer(job, nn.ModuleDict({f"on_{device}": model}))
        model(tensor([1, 2]).to(device)).sum().backward()
        optimizer.step()
        output = model(tensor([1, 2]))
        assert output.device.type == device
        outputs.append(output.tolist())
    return outputs


def test_tensors_on_another_device_are_copied():
    ((here, there),) = run(on_another_device, SGD)
    assert_close(there, here)


def test_a_prefetch_is_at_most_one_step_stale(job):
    embedding, ids = Embedding(job, "t", 1, init="zeros"), tensor([1])

    def step():
        embedding.table.push([1], [[-1]])
        job.step()

    embedding.prefetch(ids)
    step()
    assert [embedding(it).item() for it in [tensor([2]), ids, ids]] == [0, 0, 1]
    embedding.prefetch(ids)
    step()
    step()
    assert embedding(ids).item() == 3
    with sateen.connect(NAME) as reader:
        embedding_of_reader = Embedding(reader, "t", 1, init="zeros")
        embedding_of_reader.prefetch(ids)
        embedding_of_reader.table.pull([1])
        step()
        embedding_of_reader.prefetch(ids)
        assert embedding_of_reader(ids).item() == 4


def with_workers(job):
    embedding = Embedding(job, "t", 1, init="zeros")
    loader = DataLoader(
        TensorDataset(torch.arange(40)), 8, num_workers=2, multiprocessing_context="fork"
    )
    for _ in range(3):
        for (ids,) in loader:
            embedding(ids).sum().backward()
            job.step()
    loader.collate_fn = lambda _: embedding(tensor([1]))
    with refused("after a fork"):
        next(iter(loader))
    return set(rows(embedding, range(40)).flatten().tolist())


def test_a_data_loader_can_fork_its_workers():
    assert run(with_workers, SGD, trainers=2) == [{-3}] * 2


class Served(nn.Module):
    def __init__(self, users, tags):
        super().__init__()
        self.users, self.tags, self.top = users, tags, nn.Linear(2, 1)

    def forward(self, users, tags):
        return self.top(self.users(users) + self.tags(input=tags))


def test_a_released_export_fills_a_plain_model():
    from safetensors.torch import load_file

    path = Path(__file__).parents[3] / "tests/fixtures/released/export.safetensors"
    stored, model = load_file(path), nn.ModuleDict({"users": nn.Embedding(1, 5)})
    model.layer = nn.Parameter(torch.zeros(3, 5667))
    load_export(model, path)
    assert stored["users.ids"].shape == (137,)
    assert torch.equal(model["users"](stored["users.ids"]), stored["users.weight"])
    assert torch.equal(model.layer, stored["layer"])


def test_an_export_serves_in_plain_pytorch_and_starts_another_table(job):
    from safetensors.torch import load_file

    tags = EmbeddingBag(job, "tag table", 2, init="zeros", padding_idx=0)
    model = Served(Embedding(job, "users", 2, init="zeros"), tags)
    optimizer = Optimizer(job, model)
    model(tensor([-5, 2**60]), tensor([[7, 0], [7, 8]])).exp().sum().backward()
    optimizer.step()
    command("checkpoint", "save", NAME, "saved")
    command("checkpoint", "export", "saved", "export")

    plain = Served(nn.Embedding(1, 2), nn.EmbeddingBag(1, 2, padding_idx=0))
    with refused("has no `tags.weight`", "tag table.ids"):
        load_export(plain, "export")
    with refused("is no file from"):
        load_export(plain, "job.toml")
    assert plain.users.num_embeddings == 1
    batch = tensor([2**60, -5, 0, 2**62]), tensor([[7, 0], [0, 0], [8, 9], [7, 8]])
    for _ in range(2):
        load_export(plain, "export", tables={"tags": "tag table"})
        assert_close(plain(*batch), model(*batch))
    assert_close(torch.export.export(plain, batch).module()(*batch), model(*batch))

    plain.norm = nn.BatchNorm1d(1, affine=False)
    with pytest.warns(match="load them yourself: norm.num_batches_tracked, norm.running_mean"):
        load_export(plain, "export", tables={"tags": "tag table"}, padding={"tags": -1})
    assert_close(plain.tags(tensor([[7, -1]])), model.tags(tensor([[7]])))

    again = nn.ModuleDict({"users": Embedding(job, "again", 2)})
    again.load_state_dict(load_file("export"), strict=False)
    assert_close(again.users(batch[0][:2]), model.users(batch[0][:2]))


def test_a_reader_cannot_train(job):
    job.table("t", 1, init="normal")
    with sateen.connect(NAME) as reader, refused("only a trainer"):
        Embedding(reader, "t", 1)(tensor([1])).backward()
