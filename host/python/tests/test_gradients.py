"""What a script does to gradients gives plain PyTorch's result."""

import pytest
import torch
import twins
from harness import refused
from torch import nn, tensor
from twins import IDS, Side, assert_same, compare

import sateen.torch

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def job(join):
    return join(twins.settings())


def gradients(side):
    return [it.grad for it in side.model.parameters()]


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler_unscales_rows_and_skips_a_step_that_overflows(
    job, style, unscales, is_fused
):
    def script(side):
        scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
        for number in range(6):
            side.optimizer.zero_grad()
            loss = twins.loss(side.model, number)
            # Only the rows overflow.
            loss = loss + side.model.users(tensor([3])).sum() * (1e36 if number == 2 else 0)
            scaler.scale(loss).backward()
            if unscales:
                scaler.unscale_(side.optimizer)
                nn.utils.clip_grad_norm_(side.model.parameters(), 0.5)
            scaler.step(side.optimizer)
            side.end_step()
            scaler.update()
            scales.append(scaler.get_scale())
        return scales

    compare(job, style, script, fused=is_fused)
    assert job.current_step == 6


def test_a_grad_scaler_refuses_a_table_that_it_cannot_reach(job):
    model, scaler = twins.model(job), torch.amp.GradScaler("cpu")
    scaler.scale(twins.loss(model, 0)).backward()
    with refused("table `users`", "`parameters()`"):
        scaler.step(torch.optim.SGD(model.top.parameters()))


def set_to_none(side):
    for parameter in side.model.parameters():
        parameter.grad = None


@pytest.mark.parametrize(
    "discard",
    [
        lambda side: side.model.zero_grad(),
        lambda side: side.model.zero_grad(set_to_none=False),
        lambda side: side.optimizer.zero_grad(),
        lambda side: side.optimizer.zero_grad(set_to_none=False),
        lambda side: side.model.users.zero_grad(),
        lambda side: torch._foreach_zero_(gradients(side)),
        set_to_none,
    ],
)
def test_a_discarded_gradient_is_gone(job, style, discard):
    def script(side):
        (1000 * twins.loss(side.model, 0)).backward()
        discard(side)
        side.backward(1)
        side.step()

    compare(job, style, script)


def test_a_gradient_stays_until_it_is_discarded(job, style):
    def script(side):
        for number in range(3):
            side.backward(number)
            side.step()
        side.step()

    compare(job, style, script)


@pytest.mark.parametrize("foreach", [None, True])
def test_clipping_has_one_norm_over_rows_and_dense_weights(job, style, foreach):
    def script(side):
        norms, parameters = [], list(side.model.parameters())
        for number, order in enumerate([2, 1, 3, "inf"]):
            side.optimizer.zero_grad()
            side.backward(number)
            side.backward(number + 1)
            norms.append(nn.utils.clip_grad_norm_(parameters, 0.3, order, True, foreach))
            nn.utils.clip_grad_value_(parameters, 0.05, foreach)
            side.step()
        return norms

    compare(job, style, script)


def assign(weight, value):
    weight.grad = value


def assign_data(weight):
    weight.grad.data = weight.grad.data / 4


CHANGES = {
    "scaling": lambda w: w.grad.mul_(0.5).div_(3).neg_(),
    "data": lambda w: w.grad.data.clamp_(-0.01, 0.01),
    "detach": lambda w: w.grad.detach().sign_(),
    "a constant": lambda w: w.grad.add_(0.25),
    "fill": lambda w: w.grad.fill_(2),
    "decay": lambda w: w.grad.add_(w.data, alpha=0.1),
    "a row": lambda w: w.grad[3].fill_(1),
    "rows": lambda w: w.grad.__setitem__(tensor([1, 5, 7]), 0),
    "a slice": lambda w: w.grad[:6].mul_(2),
    "the last rows": lambda w: w.grad[6:].zero_(),
    "a column": lambda w: w.grad[:, 1].zero_(),
    "a mask": lambda w: w.grad.__setitem__(w.grad < 0, 0),
    "a mask of rows": lambda w: w.grad.mul_((torch.arange(IDS) % 2).unsqueeze(1)),
    "each row's norm": lambda w: w.grad.div_(w.grad.norm(dim=1, keepdim=True).clamp(min=0.1)),
    "centering": lambda w: w.grad.sub_(w.grad.mean(1, keepdim=True)),
    "the mean": lambda w: w.grad.sub_(w.grad.mean()),
    "a flat view": lambda w: w.grad.view(-1)[::2].zero_(),
    "index_fill": lambda w: w.grad.index_fill_(0, tensor([2, 3]), 0.5),
    "out": lambda w: torch.mul(w.grad, 3, out=w.grad),
    "numpy": lambda w: w.grad.numpy().__imul__(2),
    "where": lambda w: assign(w, torch.where(w.grad > 0, w.grad, torch.zeros_like(w))),
    "a plain tensor": lambda w: assign(w, torch.ones(IDS, 3)),
    "assigning data": assign_data,
}


def test_any_change_of_a_gradient_reaches_the_rows(job, style):
    plain, ours = Side(), Side(job, style)
    for number, (name, change) in enumerate(CHANGES.items()):
        for side in plain, ours:
            side.optimizer.zero_grad()
            side.backward(number)
            change(side.model.users.weight)
            side.backward(number + 1)
            side.step()
        print(name)
        assert_same(twins.values(ours.model), twins.values(plain.model))


def test_a_gradient_and_a_weight_read_as_pytorchs(job, style):
    def script(side):
        side.backward(0)
        weight, flat = side.model.users.weight, [it.flatten() for it in gradients(side)]
        reads = [
            torch.cat(flat).norm(),
            torch.isfinite(weight.grad).all(),
            weight.grad.isnan().any(),
        ]
        for it in weight.grad, weight.detach():
            reads += [it.abs().max(), it.min(), it.pow(2).sum(), it.norm(), it.std(), it.sum(0)]
            reads += [it[2], it[[4, 2]], it[-1], it[1:3, 1], it.to_dense()[5], (it != 0).sum()]
            reads += [it.T @ torch.ones(IDS), torch.tensor(it.cpu().numpy()), it.norm(2, 1).max()]
        return [it.clone() for it in reads]

    compare(job, style, script)


def test_a_loss_can_use_the_weight_itself(job, style):
    def script(side):
        weight = side.model.users.weight
        penalty = sum(it.square().sum() for it in side.model.parameters())
        scores = nn.functional.linear(weight[tensor([1, 2])], weight).logsumexp(1).mean()
        rows = nn.functional.embedding(tensor([5]), weight).sum()
        (twins.loss(side.model, 0) + 0.1 * penalty + scores + rows).backward()
        side.step()

    compare(job, style, script)


def test_hooks_see_and_change_the_gradient_of_a_whole_backward_pass(job, style):
    def script(side):
        weight, norms = side.model.users.weight, []
        weight.register_hook(lambda gradient: norms.append(gradient.norm()))
        handle = weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        weight.register_post_accumulate_grad_hook(lambda it: norms.append(it.grad.norm()))
        side.optimizer.register_step_pre_hook(lambda *_: norms.append(weight.grad.mul_(2).norm()))
        side.optimizer.register_step_post_hook(lambda *_: side.model.zero_grad())
        for number in range(3):
            (twins.loss(side.model, number) + twins.loss(side.model, number + 1)).backward()
            side.step()
            handle.remove()
        return norms

    compare(job, style, script)


def test_a_closure_gives_the_gradient(job, style):
    def script(side):
        def closure():
            side.optimizer.zero_grad()
            side.backward(0)
            return nn.utils.clip_grad_norm_(side.model.parameters(), 0.1)

        norms = [side.optimizer.step(closure), side.end_step()]
        return [*norms, side.optimizer.step(closure=closure), side.end_step()]

    compare(job, style, script)


def test_a_step_that_raises_leaves_the_gradient_to_be_discarded(job, style):
    def script(side):
        with pytest.raises(ZeroDivisionError):
            side.optimizer.step(lambda: (side.backward(0), 1 / 0))
        side.train(1)

    compare(job, style, script)


def test_a_penalty_on_the_weight_includes_new_rows(job):
    embedding = sateen.torch.Embedding(job, "t", 2, sparse=True)
    rows = embedding(tensor([70, 9]))
    assert_same(embedding.weight.norm(), rows.norm())


def by_a_loop(model, is_trained):
    for parameter in model.parameters():
        parameter.requires_grad = is_trained


def by_type(model, is_trained):
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.weight.requires_grad = is_trained


@pytest.mark.parametrize("freeze", [nn.Module.requires_grad_, by_a_loop, by_type])
def test_freezing_reaches_the_rows(job, style, freeze):
    def script(side):
        freeze(side.model, False)
        side.model.top.requires_grad_(True)
        side.train(0, 1)
        frozen = twins.values(side.model)
        freeze(side.model, True)
        side.train(2)
        return frozen

    compare(job, style, script)


def test_only_no_grad_stops_gradients(job, style):
    def script(side):
        side.model.eval()
        side.train(0)
        side.optimizer.zero_grad()
        with torch.no_grad():
            assert not side.model.users(tensor([1])).requires_grad
        torch.autograd.grad(twins.loss(side.model, 1), list(side.model.top.parameters()))
        twins.loss(side.model, 2).backward(inputs=list(side.model.top.parameters()))
        side.step()

    compare(job, style, script)


def test_a_padding_row_keeps_the_values_of_a_warm_start(job, style):
    compare(job, style, lambda side: side.train(*range(5)), options={"padding_idx": 3})


def test_ids_that_are_not_numbered_are_clipped_and_only_their_rows_are_stored(job):
    embedding = sateen.torch.Embedding(job, "t", 2, init="zeros")
    optimizer = sateen.torch.Optimizer(job, embedding)
    embedding(tensor([-5, 2**60, -5])).sum().backward()
    gradient = embedding.weight.grad
    assert_same(nn.utils.clip_grad_norm_(embedding.parameters(), 1), tensor(10**0.5))
    assert_same(gradient[tensor([-5, 8])], tensor([[2.0, 2], [0, 0]]) / 10**0.5)
    gradient.add_(torch.randn_like(gradient), alpha=0)
    optimizer.step()
    assert embedding.table.contains([-5, 2**60, 8]).tolist() == [True, True, False]
    assert_same(embedding(tensor([2**60])), torch.full((1, 2), -0.1 / 10**0.5))


def test_what_cannot_be_right_says_what_to_do(job):
    embedding = sateen.torch.Embedding(job, "t", 2)
    embedding(tensor([70, 9])).sum().backward()
    weight, ids = embedding.weight, tensor([1])
    for call, advice in [
        (lambda: nn.init.xavier_uniform_(weight), "`init` and `scale`"),
        (lambda: nn.init.normal_(weight), "`init` and `scale`"),
        (lambda: weight.data.mul_(2), "`init` and `scale`"),
        (lambda: weight.data.copy_(weight / 2), "`deepcopy`"),
        (lambda: embedding.num_embeddings, "table.scan()"),
        (lambda: setattr(embedding, "weight", (_ := nn.Linear(2, 3)).weight), "be tied"),
        (lambda: embedding.state_dict()["weight"].mul_(2), "weight.data[ids] = rows"),
        (lambda: weight.data[3].zero_(), "weight.data[ids] = rows"),
        (lambda: weight.data[:, 0].zero_(), "weight.data[ids] = rows"),
        (lambda: weight.grad.add_(torch.randn(weight.shape)), "randn_like"),
        (lambda: weight.grad.cumsum(0), "table.scan()"),
        (lambda: torch.ones(1, 2) @ weight.T, "table.scan()"),
        (lambda: torch.autograd.grad(embedding(ids).sum(), weight), "`backward`"),
        (
            lambda: torch.func.functional_call(embedding, {"weight": torch.ones(2, 2)}, ids),
            "load_export",
        ),
    ]:
        with refused(advice):
            call()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda model: None, -2),
        (lambda model: model.weight.grad.data.mul_(3), -4),
        (lambda model: model.weight.sum().backward(), -3),
        (lambda model: model.zero_grad(), -1),
    ],
)
def test_a_large_gradient_that_has_left_early_can_still_be_changed(join, change, expected):
    job, model = join(), nn.Linear(300, 300, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = sateen.torch.Optimizer(job, model)
    for changes in [], [change]:
        optimizer.zero_grad()
        model.weight.sum().backward()
        for it in changes:
            it(model)
        optimizer.step()
    assert model.weight.unique().tolist() == [expected]
