"""Collections give what an `nn.EmbeddingBag` or an `nn.Embedding` for each table would."""

import copy
import itertools

import pytest
import torch
from harness import NAME, SGD, refused
from torch import nn, tensor
from torch.testing import assert_close

import sateen
from sateen.torch import EmbeddingBagCollection, EmbeddingCollection

ROWS = 6
WIDTHS = {"user": 3, "items": 16, "a.b": 20}
FEATURES = {"seen": "items"}


class Jagged:
    """What a collection reads of TorchRec's KeyedJaggedTensor."""

    def __init__(self, keys, values, lengths, weights=None):
        self.keys, self.values, self.lengths = lambda: keys, lambda: values, lambda: lengths
        self.weights_or_none = lambda: weights


def twins(job, kind, prefix="", device="cpu", **options):
    """A collection, and a plain module with the same rows for each of its tables."""
    widths = {prefix + name: width for name, width in WIDTHS.items()}
    features = {name: prefix + FEATURES.get(name, name) for name in [*WIDTHS, *FEATURES]}
    ours = kind(job, widths, features, **options).to(device)
    plain = nn.EmbeddingBag if kind is EmbeddingBagCollection else nn.Embedding
    theirs = {name: plain(ROWS, width, **options) for name, width in WIDTHS.items()}
    for name, module in theirs.items():
        ours[prefix + name].load_state_dict(module.state_dict())
    return ours, theirs


def assert_trained_alike(job, ours, theirs, prefix=""):
    job.step()
    for name, module in theirs.items():
        rows = torch.from_numpy(ours[prefix + name].table.pull(range(ROWS)))
        assert_close(rows, module.weight - module.weight.grad, rtol=1e-4, atol=1e-4)


def plain_bag(module, ids, lengths=None, weights=None):
    if lengths is not None:
        return module(ids, lengths.cumsum(0) - lengths, weights)
    columns = (len(ids), 1) if ids.dim() == 1 else ids.shape
    return module(ids.reshape(columns), None, None if weights is None else weights.view(columns))


def check_bags(job, device="cpu"):
    torch.manual_seed(1)
    lengths = tensor([0, 3, 1, 0, 4])
    cases = itertools.product(["sum", "mean", "max"], [None, 2], [False, True])
    for number, (mode, padding, is_weighed) in enumerate(cases):
        if is_weighed and mode != "sum":
            continue
        options = {"mode": mode, "padding_idx": padding}
        ours, theirs = twins(job, EmbeddingBagCollection, f"{number}-", device, **options)
        forms = {
            "seen": (torch.randint(ROWS, (8,)).int(), lengths.int()),
            "user": (torch.randint(ROWS, (5,)), None),
            "a.b": (tensor([[2, 2], [1, 1], [2, 5], [0, 4], [3, 2]]), None),
            "items": (torch.randint(ROWS, (7, 5)).T, None),
        }
        drawn = {name: torch.rand(ids.shape) for name, (ids, _) in forms.items()}
        gradient, seen = torch.randn(5, 55), []
        for is_ours in False, True:
            weights = {name: it.clone().requires_grad_() for name, it in drawn.items()}
            given = {
                name: (*it, weights[name] if is_weighed else None) for name, it in forms.items()
            }
            if is_ours:
                pooled = ours(given)
                values, parts = pooled.values(), [pooled[name] for name in given]
                assert values.device.type == device
            else:
                parts = [plain_bag(theirs[FEATURES.get(k, k)], *it) for k, it in given.items()]
                values = torch.cat(parts, dim=1)
            ((values.cpu() * gradient).sum() + parts[2].cpu().square().sum()).backward()
            outputs = [it.detach().cpu() for it in (values, *parts)]
            seen.append((outputs, [it.grad for it in weights.values()]))
        assert_close(seen[1], seen[0], rtol=1e-4, atol=1e-5)
        assert_trained_alike(job, ours, theirs, f"{number}-")


def check_rows(job, device="cpu"):
    for number, shapes in enumerate([[(4,)] * 4, [(2, 3)] * 4, [(), (5,), (2, 0), (2, 1, 3)]]):
        ours, theirs = twins(job, EmbeddingCollection, f"r{number}-", device, padding_idx=1)
        names = ["user", "seen", "a.b", "items"]
        given = {name: torch.randint(ROWS, it) for name, it in zip(names, shapes, strict=True)}
        found = ours(given)
        expected = {name: theirs[FEATURES.get(name, name)](ids) for name, ids in given.items()}
        assert_close({name: it.cpu() for name, it in found.items()}, expected)
        if number < 2:
            assert_close(found.values().cpu(), torch.cat(list(expected.values()), dim=-1))
        else:
            with refused("cannot lie side by side", "`seen` (5, 16)"):
                found.values()
        for side in found, expected:
            sum(side[name].cpu().exp().sum() for name in names).backward()
        assert_trained_alike(job, ours, theirs, f"r{number}-")


def test_bags_equal_pytorchs_with_empty_bags_shared_tables_padding_and_weights(job):
    check_bags(job)


def test_rows_equal_pytorchs_in_any_shape(job):
    check_rows(job)


@pytest.mark.parametrize("kind", [EmbeddingBagCollection, EmbeddingCollection])
def test_a_keyed_jagged_tensor_gives_what_its_parts_would(job, kind):
    tables = kind(job, WIDTHS, FEATURES)
    values, lengths = tensor([5, 1, 1, 9, 2**62, -1]), tensor([2, 0, 1, 0, 0, 3]).int()
    weights = torch.rand(6) if kind is EmbeddingBagCollection else None
    found = tables(Jagged(["seen", "other", "user"], values, lengths, weights))
    spans = {"seen": (slice(2), slice(2)), "user": (slice(3, 6), slice(4, 6))}
    parts = {
        name: (values[ids], lengths[bags], None if weights is None else weights[ids])
        for name, (ids, bags) in spans.items()
    }
    assert found.keys() == ["seen", "user"] and found.length_per_key() == [16, 3]
    assert_close(found.to_dict(), tables(parts).to_dict(), rtol=0, atol=0)


def test_a_call_is_one_autograd_node_and_keeps_no_rows(job):
    tables = EmbeddingBagCollection(job, WIDTHS)
    node = tables({name: tensor([[1, 2]]) for name in WIDTHS}).values().grad_fn
    assert [type(it).__name__ for it, _ in node.next_functions] == ["AccumulateGrad"] * 3
    assert node.plan.rows == [None] * 3


def test_any_layout_of_the_gradient_gives_the_same_sums(job):
    tables = EmbeddingBagCollection(job, {"a": 2, "b": 1}, init="zeros")
    given, wide = {"a": tensor([1, 1, 2]), "b": tensor([3, 4, 3])}, torch.rand(3, 7)
    for gradient in wide[:, 2:5], wide[:, ::3], wide[:1, :3].expand(3, 3), wide[:, :3].T:
        tables.zero_grad()
        tables(given).values().backward(gradient)
        assert_close(tables["a"].weight.grad[tensor([1])][0], gradient[:2, :2].sum(0))
        assert_close(tables["b"].weight.grad[tensor([3])][0], gradient[::2, 2:].sum(0))


def test_a_backward_pass_for_other_inputs_trains_no_table(job):
    tables, weights = (
        EmbeddingBagCollection(job, {"a": 2, "b": 2}),
        torch.ones(1, requires_grad=True),
    )
    total = tables({"a": (tensor([1]), None, weights), "b": tensor([1])}).values().sum()
    (gradient,) = torch.autograd.grad(total, weights, retain_graph=True)
    assert gradient.item() == pytest.approx(tables["a"].table.pull([1]).sum())
    total.backward(inputs=[weights])
    assert [it.grad for it in tables.parameters()] == [None, None]


def test_each_table_keeps_its_own_options(join):
    job = join(SGD, 'optimizers.slow = { plugin = "sgd", params = { lr = 0.5 } }')
    own = {
        "plain": 1,
        "slow": {"dim": 1, "optimizer": "slow", "dtype": "float16", "transfer": "bfloat16"},
        "mean": {"dim": 1, "mode": "mean"},
        "frozen": {"dim": 1, "freeze": True},
        "shy": {"dim": 1, "admit_after": 2},
    }
    tables = EmbeddingBagCollection(job, own, init="zeros")
    given = dict.fromkeys(own, tensor([[7, 7]]))
    tables(given).values().sum().backward()
    job.step()
    assert tables(given).values().tolist() == [[-4, -2, -1, 0, 0]]
    assert [len(tables[name].table) for name in tables] == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_result_has_the_modules_type_and_sums_lose_nothing(job, dtype):
    tables = EmbeddingBagCollection(job, {"t": 1}, init="zeros").to(dtype)
    values = tables({"t": torch.ones(1000, 1).long()}).values()
    assert values.dtype == dtype
    values.sum().backward()
    job.step()
    assert tables["t"].table.pull([1]).item() == -1000


def test_batches_without_ids_or_samples_change_nothing(job):
    tables, none = EmbeddingBagCollection(job, WIDTHS, mode="mean"), tensor([]).long()
    for feature, samples in [(none, 0), (none.view(2, 0), 2), ((none, tensor([0, 0, 0])), 3)]:
        values = tables(dict.fromkeys(WIDTHS, feature)).values()
        assert_close(values, torch.zeros(samples, 39))
        values.sum().backward()
        job.step()
    assert [len(tables[name].table) for name in tables] == [0, 0, 0]


def test_a_copy_and_a_reader_give_the_trainers_values(job):
    tables, given = EmbeddingBagCollection(job, WIDTHS), dict.fromkeys(WIDTHS, tensor([[1, 9]]))
    tables(dict.fromkeys(WIDTHS, tensor([1]))).values().sum().backward()
    job.step()
    expected = tables(given).values()
    assert torch.equal(copy.deepcopy(tables)(given).values(), expected)
    with sateen.connect(NAME) as reader:
        theirs = EmbeddingBagCollection(reader, WIDTHS)
        assert all(
            torch.equal(theirs(it).values(), expected) for it in theirs.lookahead([given] * 3)
        )
        with refused("only a trainer"):
            theirs(given).values().sum().backward()


def test_wrong_input_names_the_feature_and_what_was_expected(job):
    tables, ids = EmbeddingBagCollection(job, WIDTHS, mode="mean"), tensor([1, 2])
    for given, *expected in [
        (ids, "a dict of features"),
        ({}, "a dict of features"),
        ({"usr": ids}, "no feature `usr`, but `user`, `items`, `a.b`"),
        ({"user": [1, 2]}, "feature `user`", "a tensor of ids"),
        ({"user": ids.float()}, "feature `user`", "integer type"),
        ({"user": ids.view(1, 1, 2)}, "feature `user`", "(batch,) or (batch, n)"),
        ({"user": ids, "items": ids[:1]}, "feature `items` has 1 samples, but `user` has 2"),
        ({"user": (ids, tensor([1, 2]))}, "feature `user`", "add up to the 2 ids"),
        ({"user": (ids, tensor([3, -1]))}, "feature `user`", "not negative"),
        ({"user": (ids, tensor([2.0]))}, "feature `user`", "whole lengths"),
        ({"user": (ids, None, torch.ones(3))}, "feature `user`", "weights of shape (2,)"),
        ({"user": (ids, None, torch.ones(2))}, "feature `user`", 'the mode "sum"'),
        (Jagged(["other"], ids, tensor([2])), "none of the features"),
        (Jagged(["user", "items"], ids, tensor([1, 1, 0])), "same number of samples"),
    ]:
        with refused(*expected):
            tables(given)
    for arguments, expected in [
        ((["user"],), "a dict from names to widths"),
        (({"t": {"mode": "sum"}},), 'table `t`: its options lack "dim"'),
        (({"t": 1}, {"f": "u"}), "feature `f`: there is no table `u`, but `t`"),
        (({"t": {"dim": 1, "mod": "sum"}},), "table `t`: there is no option `mod`"),
        (({"t": 1, "u": 1}, {"t": "u"}), "feature `t` is a table"),
        (({"a.b": 1, "a_b": 1},), "a dot and an underscore"),
    ]:
        with refused(expected):
            EmbeddingBagCollection(job, *arguments)


def test_another_order_of_features_and_a_hook_that_cannot_run_are_pointed_out(job):
    tables, ids = EmbeddingBagCollection(job, WIDTHS), tensor([1])
    first = tables({"user": ids, "items": ids}).values()
    with pytest.warns(match="in another order"):
        assert torch.equal(tables({"items": ids, "user": ids}).values(), first.roll(16, 1))
    tables["user"].register_forward_hook(print)
    with pytest.warns(match="hooks never run"):
        tables({"user": ids})
