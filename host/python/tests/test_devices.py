"""The path of a GPU. Without one, it runs on PyTorch's `lazy` device, which needs no hardware."""

import itertools
from collections import Counter

import pytest
import torch
from harness import SGD, run
from test_collections import check_bags, check_rows
from torch import nn
from torch.testing import assert_close

from sateen.torch import EmbeddingBagCollection, Optimizer, _devices


class Late(_devices.Lane):
    """As on a stream, a download has arrived only after a wait. It counts what crosses."""

    def __init__(self, device):
        super().__init__(device)
        self.counts, self.pending = Counter(), []

    def upload(self, host):
        self.counts.update({"uploads": 1, f"{host.dtype} up": len(host)})
        return super().upload(host)

    def download(self, flat, host):
        self.counts["downloads"] += 1
        self.pending.append((flat.cpu(), host.fill_(torch.nan if host.is_floating_point() else -7)))

    def wait(self):
        self.counts["waits"] += 1
        while self.pending:
            super().download(*self.pending.pop())


def late_lane():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    # This device's own `split` leaves its results on the CPU.
    torch.Tensor.split_with_sizes = lambda whole, sizes, dim: whole.tensor_split(
        list(itertools.accumulate(sizes[:-1])), dim
    )
    device = torch.ones(1).to("lazy").device
    lane = _devices._lanes[device] = _devices._lanes[torch.device("lazy")] = Late(device)
    return lane


def a_device():
    return "cuda" if torch.cuda.is_available() else late_lane().device.type


def compares(job):
    device = a_device()
    check_bags(job, device)
    check_rows(job, device)
    return job.current_step


def test_collections_equal_pytorchs_modules_on_a_device():
    assert run(compares, SGD) == [11]


class Model(nn.Module):
    def __init__(self, job, prefix, count):
        super().__init__()
        torch.manual_seed(1)
        self.names = [f"{prefix}{it}" for it in range(count)]
        self.tables = EmbeddingBagCollection(job, dict.fromkeys(self.names, 4), init="zeros")
        self.top = nn.Sequential(nn.Linear(4 * count, 3), *(nn.Linear(3, 3) for _ in range(count)))
        self.register_buffer("calls", torch.zeros(1))
        for size in [3, 4] if count == 3 else []:
            self.register_buffer(f"flags{size}", torch.ones(size, dtype=torch.bool))

    def features(self, number):
        return dict.fromkeys(self.names, (torch.arange(600).view(200, 3) + number) % 5)

    def forward(self, number):
        self.calls += 1
        return self.top(self.tables(self.features(number)).values()).tanh().mean()


def trains(job, flat_bytes):
    ends, _devices.FLAT_BYTES = [], flat_bytes
    for device in "cpu", a_device():
        model = Model(job, device, 3).to(device)
        optimizer = Optimizer(job, nn.ModuleDict({f"on_{device}": model}))
        for number in model.tables.lookahead(range(4), model.features):
            optimizer.zero_grad()
            model(number).backward()
            if number == 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
            optimizer.step()
        rows = [torch.from_numpy(model.tables[it].table.pull(range(5))) for it in model.names]
        ends.append([*rows, *(it.detach().cpu() for it in [*model.top.parameters(), model.calls])])
    return ends


@pytest.mark.parametrize("flat_bytes", [_devices.FLAT_BYTES, 100])
def test_a_model_learns_on_a_device_as_on_the_cpu(flat_bytes):
    ((here, there),) = run(trains, SGD, argument=flat_bytes)
    assert here[0].abs().sum() > 0
    assert_close(there, here)


def counts(job):
    lane = late_lane()
    model = Model(job, "t", 10).to("lazy")
    optimizer = Optimizer(job, model)
    for number in range(3):
        lane.counts.clear()
        optimizer.zero_grad()
        model(number).backward()
        optimizer.step()
    return lane.counts, sum(it.numel() for it in [*model.top.parameters(), model.calls])


def test_a_step_has_a_few_copies_and_one_wait_and_only_distinct_rows_cross():
    ((seen, dense),) = run(counts, SGD)
    # Up go the ids' places, the rows and the weights. Down come two gradients and the weights.
    assert (seen["uploads"], seen["downloads"], seen["waits"]) == (3, 3, 1)
    assert seen["torch.float32 up"] == dense + (10 * 5 + 1) * 4
