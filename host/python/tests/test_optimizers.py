"""`@sateen.optimizer`, in the servers' sandbox and on NumPy."""

import json
import math
import operator
import os
import random
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import NAME, REPOSITORY, SGD, command, follow_guide, refused, status
from numpy.testing import assert_allclose

import sateen
from sateen import ops

SOURCE = REPOSITORY / "examples/plugins/optimizers.py"
EXAMPLES = runpy.run_path(str(SOURCE))
SCHEDULED = {"lr": 0.05, "schedule": "cosine", "decay_steps": 9, "warmup_steps": 2, "clip_value": 1}
BUNDLED = {
    "adam": SCHEDULED,
    "adagrad": {"lr": 0.3},
    "rowwise_adagrad": SCHEDULED,
    "lion": {"lr": 0.01, "weight_decay": 0.1},
    "ftrl": {"l1": 2.0, "l2": 0.5},
}


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def trained(job, optimizers, steps=12):
    """What each optimizer makes of the same table and the same dense tensor."""
    ids, start = np.arange(37), noise(0, 37, 7)
    pairs = [(job.table(it, 7, it), job.dense(f"{it}.dense", start, it)) for it in optimizers]
    for table, _ in pairs:
        table.warm_start(ids, start)
    for step in range(steps):
        for table, dense in pairs:
            table.push(ids, noise(step + 1, 37, 7))
            dense.push(noise(step + 1, 37, 7))
        job.step()
    return [np.stack([table.pull(ids), dense.pull()]) for table, dense in pairs]


def entry(name, plugin, params):
    values = ", ".join(f"{key} = {json.dumps(value)}" for key, value in params.items())
    return f'optimizers.{name} = {{ plugin = "{plugin}", params = {{ {values} }} }}'


def adan_of_the_paper(w, gradients, lr, decay, b1=0.02, b2=0.08, b3=0.01):
    m = v = n = 0
    for k, (last, g) in enumerate(zip([gradients[0], *gradients], gradients, strict=False), 1):
        m, v = (1 - b1) * m + b1 * g, (1 - b2) * v + b2 * (g - last)
        n = (1 - b3) * n + b3 * (g + (1 - b2) * (g - last)) ** 2
        m_, v_, n_ = (x / (1 - (1 - b) ** k) for x, b in [(m, b1), (v, b2), (n, b3)])
        w = (w - lr * (m_ + (1 - b2) * v_) / (np.sqrt(n_) + 1e-8)) / (1 + lr * decay)
    return w


def test_the_examples_match_the_bundled_plugins_torch_and_the_paper(join):
    own = BUNDLED | {"radam": {"lr": 0.05}, "adan": {"lr": 0.05, "weight_decay": 0.1}}
    job = join(
        *(entry(it, f"{SOURCE}:{it}", params) for it, params in own.items()),
        *(entry(f"{it}_", it.replace("_", "-"), params) for it, params in BUNDLED.items()),
    )
    names = [*own, *(f"{it}_" for it in BUNDLED)]
    got = dict(zip(names, trained(job, names), strict=True))
    gradients = [noise(step + 1, 37, 7) for step in range(12)]
    weight = torch.tensor(noise(0, 37, 7))
    radam = torch.optim.RAdam([weight], 0.05)
    for gradient in gradients:
        weight.grad = torch.tensor(gradient)
        radam.step()
    got["radam_"] = weight.numpy()
    got["adan_"] = adan_of_the_paper(noise(0, 37, 7), np.float64(gradients), 0.05, 0.1)
    for it in own:
        assert abs(got[it] - got[f"{it}_"]).max() < 1e-5 < abs(got[it] - noise(0, 37, 7)).max(), it


@pytest.mark.parametrize("name", [*BUNDLED, "radam", "adan"])
def test_each_example_is_small_and_passes_its_checks(name):
    shutil.copy(SOURCE, ".")
    built = Path(command("plugin", "build", f"optimizers.py:{name}").strip())
    assert built == Path(f"{name}.wasm") and built.stat().st_size < 100_000
    command("plugin", "test", built)


UNARY = [
    *(ops.abs, ops.sign, ops.floor, ops.square, ops.tanh, ops.cos, operator.neg),
    *(ops.row_sum, ops.row_mean, ops.row_max, ops.row_min),
    lambda x: ops.sqrt(abs(x)),
    lambda x: ops.rsqrt(abs(x) + 1),
    lambda x: ops.exp(-abs(x)) + ops.expm1(ops.minimum(x, 1)),
    lambda x: ops.log(abs(x) + 0.5) - ops.log1p(abs(x)),
    lambda x: ops.clip(x, -1, 2) ** 3 + (abs(x) + 1) ** -2,
    lambda x: x % -0.3 + x // 0.7,
]
BINARY = [
    *(operator.add, operator.sub, operator.mul, ops.minimum, ops.maximum),
    lambda a, b: a / (abs(b) + 0.5),
    lambda a, b: (abs(a) + 0.5) ** ops.tanh(b),
    lambda a, b: ops.where((a > 0.1) & (b <= 0.3) | (a < -1), a, -b),
    lambda a, b: 1.0 * ((a >= 0.2) ^ (b != 0)) + ops.where(ops.logical_not(a == 0), b, 2),
]


def random_optimizer(seed):
    @sateen.optimizer(slots={f"e{seed}": 0.25}, row_slots={f"r{seed}": "a"})
    def rule(w, g, each, row, step, sparse, width, a=0.7, b=(0.4, -1.3), on=True):
        choose, values = random.Random(seed), [w, g, each, row, a, *b, 1.0 * on, 0.6]
        values += [ops.where(sparse, 0.3, -0.8), 1 / width + 0.01, ops.cos(step), w, g]
        for _ in range(choose.randrange(4, 30)):
            count = choose.choice([1, 2])
            function = choose.choice(UNARY if count == 1 else BINARY)
            values.append(function(*choose.choices(values[-9:] + values, k=count)))
        last = [ops.tanh(it) for it in values[14:]]
        return w + sum(last) + each + row, last[-1], ops.row_mean(last[-2])

    return rule


def test_random_graphs_give_in_the_sandbox_what_they_give_in_numpy(job):
    shapes = [(33, 1), (5, 3), (2, 4), (3, 7), (7, 21), (1, 67), (1,), (15,), (53,)]
    own = [
        job.table(str(place), it[1]) if len(it) == 2 else job.dense(str(place), np.zeros(it))
        for place, it in enumerate(shapes)
    ]
    for seed in range(int(os.getenv("GRAPHS", 40))):
        job.swap("default", rule := random_optimizer(seed))
        slots = [[] for _ in shapes]
        for turn in range(2):
            expected = []
            for parameter, shape, kept in zip(own, shapes, slots, strict=True):
                ids, gradient = [range(shape[0])][: len(shape) - 1], noise([seed, turn], *shape)
                new = rule(parameter.pull(*ids), gradient, *kept, step=job.current_step)
                kept[:] = new[1:]
                expected.append((parameter, ids, new[0]))
                parameter.push(*ids, gradient)
            job.step()
            for parameter, ids, new in expected:
                assert_allclose(parameter.pull(*ids), new, 1e-5, 1e-4, err_msg=f"seed {seed}")
        for parameter, shape in zip(own, shapes, strict=True):
            start = noise([seed, 9], *shape)
            parameter.assign(*[range(shape[0])][: len(shape) - 1], start)
        job.step()


def endless(w, g):
    for _ in range(10**12):
        w = w + g


def deep(w, g):
    for _ in range(9):
        g = g / ops.row_sum(g)
    return g


def masked(w, g):
    w[g > 0] = 0


def test_what_cannot_be_traced_is_refused_at_its_line_with_what_to_write(job):
    for function, words, is_at_a_line in [
        (lambda w, g: w if g > 0 else -w, "ops.where(condition, a, b)", True),
        (lambda w, g, lr=1.0: w - max(lr, 1) * g, "ops.maximum", True),
        (lambda w, g: w - math.sqrt(g), "ops.sqrt(x)", True),
        (lambda w, g: w - torch.sqrt(g), "write ops.sqrt(x)", True),
        (lambda w, g: w - g.mean(), "write ops.row_mean(x)", True),
        (lambda w, g: w - np.linalg.norm(g), "ops.row_sum(x * x)", True),
        (lambda w, g: w - np.ones(3) * g, "rows of any width", True),
        (lambda w, g: (w > 0) + (g > 0), "1.0 * (x > 0)", True),
        (lambda w, g: w - missing, "NameError", True),  # noqa: F821
        (masked, "for a mask", True),
        (endless, "at most 1,000 operations", True),
        (lambda w, g: w - random.random() * g, "no random numbers", False),
        (lambda w, g, up=False: w + g if up is True else w - g, "`isinstance`", False),
        (lambda w, g, lr=1: w - g * isinstance(lr, int), "ops.where(flag, a, b)", False),
        (lambda w, g: (w > 0) * (g > 0) + (g > 1), "1.0 * (x > 0)", True),
        (lambda w, g: (w, g), "must end with `return w`", False),
    ]:
        line = function.__code__.co_firstlineno + {masked: 1, endless: 2}.get(function, 0)
        with refused(f"{__file__}:{line}: ", words, "\n    " if is_at_a_line else ""):
            job.swap("default", sateen.optimizer(function))
    with refused("at most 8 sums"):
        job.swap("default", sateen.optimizer(deep))
    with refused("ops.row_mean(x)"):
        job.swap("default", sateen.optimizer(lambda w, g, s: (w, g), row_slots=["s"]))
    with refused("must take (weight, gradient), not (w, g, m)"):
        sateen.optimizer(lambda w, g, m: w)
    with refused("the job gives `step`"):
        sateen.optimizer(lambda w, g, step=0.1: w)
    with refused("a function with `@sateen.optimizer`"):
        job.swap("default", deep)
    with refused("`lr`", "at least 0"):
        job.swap("default", EXAMPLES["adam"], lr=-1)
    assert status()["optimizers"]["default"]["plugin"] == "sgd"


def test_an_update_in_place_means_the_same_traced_and_on_arrays(job):
    @sateen.optimizer(slots=["b", "a"])
    def rule(w, g, a, b, lr=1):
        old = w
        w -= lr * np.sign(g)
        return old + w + a, a + 1, b

    weights, tensor = np.float32([4, 6]), job.dense("d", [4, 6])
    assert [it.tolist() for it in rule(weights, [1, -1], lr=0.5)] == [[7, 13], [1, 1], [0, 0]]
    assert "rule.py" in job.swap("default", rule, lr=0.5)
    tensor.push([1, -1])
    job.step()
    assert (tensor.pull().tolist(), weights.tolist()) == ([7, 13], [4, 6])


def test_an_optimizer_within_another_gets_the_facts_of_the_batch(job):
    @sateen.optimizer(slots=["m", "v"])
    def outer(w, g, m, v, lr=0.1):
        return EXAMPLES["adam"](w, g, m, v, lr=lr, eps=0.1)

    job.swap("default", outer)
    tensor, state = job.dense("d", [1, 2]), [[1, 2]]
    for step in range(4):
        tensor.push([step, 1])
        job.step()
        state = outer(state[0], [step, 1], *state[1:], step=step)
    assert_allclose(tensor.pull(), state[0], 1e-6)


def test_a_source_is_pinned_and_saved_and_never_runs_in_the_job(join):
    command("plugin", "new", "optimizer", "mine", "--python")
    source = Path("mine/mine.py")
    source.write_text(source.read_text() + "open('runs', 'a').write('x')")
    shown = command("plugin", "inspect", source)
    assert "Share of the last update to keep" in shown and "warmup_steps" in shown
    digest = shown.split("digest: ")[1].split()[0]
    pinned = f'optimizers.default = {{ plugin = "{source}", sha256 = "{digest}" }}'
    job = join(pinned, 'checkpoint.dir = "saved"')
    job.dense("d", [0]).push([1])
    job.step()
    command("scale", NAME, "servers=3")
    command("stop", NAME)
    assert Path("runs").read_text() == "xx"

    source.write_text("import sateen\nsateen.start()")
    error = command("run", "job.toml", "--resume", "saved", status=2)
    assert "mine.py:2: " in error and "__main__" in error
    source.unlink()
    command("run", "job.toml", "--resume", "saved", "--detach")
    assert status()["optimizers"]["default"]["digest"] == digest


def test_a_file_with_a_mistake_says_where(join):
    join(SGD)
    for text, words in [
        ("def f(:", "x.py:1: "),
        ("1", "has no function with `@sateen.optimizer`"),
        (SOURCE.read_text(), "name one, as in x.py:adam"),
        ("import sys\nsys.exit(3)", "x.py:2: SystemExit"),
    ]:
        Path("x.py").write_text(text, "utf-8-sig")
        assert words in command("swap", NAME, "default", "x.py", status=2)
    assert "y.py: No such file" in command("plugin", "test", "y.py", status=2)


def test_the_guide_to_swapping_needs_only_the_wheel():
    page = (REPOSITORY / "docs/guides/swapping-an-optimizer.md").read_text()
    tools = Path("tools").resolve()
    tools.mkdir()
    for name in ["bash", "cat", "grep", "sed", "sleep", "xargs"]:
        (tools / name).symlink_to(shutil.which(name))
    wheel = os.getenv("BARE_PATH") or Path(shutil.which("sateen")).parent
    assert not shutil.which("cargo", path=f"{wheel}:{tools}")
    follow_guide(page.split("## The same in Rust")[0], PATH=f"{wheel}:{tools}")
