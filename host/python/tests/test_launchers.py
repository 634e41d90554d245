"""Trainers under torchrun, in distributed groups, under Lightning, and on another machine.

As a program, this is such a trainer: test_launchers.py FUNCTION [ARGUMENT...].
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import twins
from harness import NAME, SGD, command, start, status, until
from torch import distributed, nn
from torch.testing import assert_close

import sateen.torch

STEPS = 8
SAVED = 'checkpoint.dir = "saved"'
ATTACHED = "groups.workers = { attached = true, trainer = true, instances = 2 }"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1", "--rdzv-conf=is_host=1"]


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")


def launched(program, *settings):
    lines = ["[groups.workers]", f"command = {json.dumps(program)}", "trainer = true", *settings]
    return "\n".join(lines)


def rank(style, *deaths):
    """Each of `deaths` is RANK-STEP-PLACE, at which that rank is killed once."""
    distributed.init_process_group("gloo")
    job = sateen.connect("test", group="workers")
    model = nn.parallel.DistributedDataParallel(twins.model(job).eval())
    if style == "served":
        optimizer = sateen.torch.Optimizer(job, model)
    else:
        optimizer = torch.optim.Adagrad(model.parameters(), twins.RATE)

    def may_die(step, place):
        if (mark := f"{job.instance}-{step}-{place}") in deaths and not Path(mark).exists():
            Path(mark).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    for step in range(job.current_step, STEPS):
        optimizer.zero_grad()
        twins.loss(model, 2 * step + job.instance).backward()
        may_die(step, "before")
        optimizer.step()
        style == "served" or job.step()
        may_die(step, "after")
    distributed.destroy_process_group()


def assert_is_as_one_plain_process(steps=STEPS, ranks=2):
    plain = twins.Side(kind=torch.optim.Adagrad)
    plain.model.eval()
    for step in range(steps):
        plain.optimizer.zero_grad()
        (sum(twins.loss(plain.model, ranks * step + it) for it in range(ranks)) / ranks).backward()
        plain.step()
    command("wait", "test")
    assert status()["step"] == steps
    assert_close(twins.exported("saved"), twins.values(plain.model), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("style", "deaths"),
    [("local", []), ("local", ["1-2-before", "0-5-after"]), ("served", ["0-3-before"])],
)
def test_two_ranks_under_torchrun_equal_one_process_even_if_one_is_killed(style, deaths):
    start(twins.settings("adagrad"), SAVED, ATTACHED)
    restarts = f"--max-restarts={len(deaths)}"
    subprocess.run([*TORCHRUN, restarts, __file__, "rank", style, *deaths], check=True)
    assert all(Path(it).exists() for it in deaths)
    assert_is_as_one_plain_process()


def test_a_distributed_group_runs_ddp_and_restarts_together():
    program = [sys.executable, __file__, "rank", "local", "1-4-before"]
    start(
        twins.settings("adagrad"), SAVED, launched(program, "instances = 2", "distributed = true")
    )
    assert_is_as_one_plain_process()
    assert [it["restarts"] for it in status()["groups"]["workers"]["instances"]] == [1, 1]


def slow_rank():
    """Rank 1 is slow before its forward pass, and rank 0 once a file says so, after its own."""
    distributed.init_process_group("gloo")
    job, device = sateen.connect(), "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.parallel.DistributedDataParallel(twins.model(job).to(device))
    optimizer = torch.optim.Adagrad(model.parameters(), twins.RATE)
    while True:
        is_late = Path("late").exists()
        time.sleep(0.2 * (job.instance == 1 and not is_late))
        loss = model(torch.arange(8)).square().mean()
        time.sleep(0.2 * (job.instance == 0 and is_late))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        job.step()


def test_a_slow_rank_is_named_whether_the_others_wait_for_buffers_or_for_gradients():
    def await_straggler(name):
        until(name, lambda: f"{name} is a straggler" in command("status", NAME))

    program = [sys.executable, __file__, "slow_rank"]
    start(twins.settings("adagrad"), launched(program, "instances = 2", "distributed = true"))
    await_straggler("workers/1")
    Path("late").touch()
    await_straggler("workers/0")


def test_several_ranks_in_one_instance_are_told_the_two_ways():
    Path("train.py").write_text("import sateen; sateen.connect().events().wait()")
    start(launched([*TORCHRUN, "train.py"]))
    reason = command("wait", "test", status=1)
    assert "`distributed = true`" in reason and "`attached = true`" in reason


def fit(job, style, ranks=1, **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, job, rate):
            super().__init__()
            self.save_hyperparameters()
            model = twins.model(job).eval()
            # A state is loaded in this order, so some of it comes before the rows.
            self.top, self.users = model.top, model.users

        forward = twins.Model.forward

        def training_step(self, number):
            return twins.loss(self, ranks * number + self.global_rank)

        def validation_step(self, number):
            self.log("loss", twins.loss(self, 100 + number), batch_size=1)

        def configure_optimizers(self):
            if style == "served":
                return sateen.torch.Optimizer(job, self)
            return torch.optim.Adagrad(self.parameters(), self.hparams.rate)

    trainer = lightning.Trainer(accelerator="cpu", enable_progress_bar=False, **options)
    module = Module(job, twins.RATE)
    last = next(Path().glob("lightning_logs/*/checkpoints/*"), None)
    trainer.fit(module, range(STEPS // 2), range(2), ckpt_path=last, weights_only=False)
    return module


@pytest.mark.parametrize("resume", [None, "saved"])
@pytest.mark.parametrize("style", twins.STYLES)
def test_lightning_clips_accumulates_and_resumes_as_in_plain_pytorch(style, resume, monkeypatch):
    from lightning.pytorch.callbacks import ModelCheckpoint

    options = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    Path("plain").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("plain")
        plain = fit(None, "local", max_epochs=4, **options)
    Path("job.toml").write_text(f'name = "test"\n{twins.settings("adagrad")}\n{SAVED}')
    with sateen.start("job.toml") as job:
        # Lightning's checkpoint is then older than the job's.
        fit(job, style, max_epochs=3, callbacks=[ModelCheckpoint(every_n_epochs=2)], **options)
    with sateen.start("job.toml", resume=resume) as job:
        fit(job, style, max_epochs=4, **options)
    assert_close(twins.exported("saved"), twins.values(plain), rtol=0, atol=1e-5)


def test_an_algorithm_that_does_not_reach_the_rows_of_a_job_without_settings_is_named():
    with sateen.start() as job:
        model = twins.model(job)
        twins.loss(model, 0).backward()
        with pytest.warns(UserWarning, match="with `adagrad`, not with this `Adam`"):
            torch.optim.Adam(model.parameters(), 0.01).step()


def lightning_rank():
    options = {"devices": 2, "strategy": "ddp", "max_epochs": 1}
    fit(sateen.connect("test", group="workers"), "local", 2, **options)


@pytest.mark.parametrize("launcher", ["lightning", "sateen"])
def test_lightning_runs_ddp(launcher):
    program, settings = [sys.executable, __file__, "lightning_rank"], twins.settings("adagrad")
    if launcher == "sateen":
        start(settings, SAVED, launched(program, "instances = 2", "distributed = true"))
    else:
        start(settings, SAVED, ATTACHED)
        subprocess.run(program, check=True)
    assert_is_as_one_plain_process(STEPS // 2)


@pytest.fixture
def machines():
    """Two network namespaces, at 10.9.0.1 and .2. Gives what runs a command in each."""
    names = [f"sateen-{os.getpid()}-{it}" for it in (1, 2)]

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    for name in names:
        ip(f"netns add {name}")
    ip(f"link add eth0 netns {names[0]} type veth peer eth0 netns {names[1]}")
    for number, name in enumerate(names, 1):
        ip(f"-n {name} address add 10.9.0.{number}/24 dev eth0")
        ip(f"-n {name} link set eth0 up")
        ip(f"-n {name} link set lo up")
    yield [["nsenter", f"--net=/run/netns/{name}"] for name in names]
    for name in names:
        ip(f"netns delete {name}")


COUNTS_ONCE = """
import pathlib, sateen
from os import dup
from socket import AF_INET, SO_KEEPALIVE, SOL_SOCKET, socket
job = sateen.connect({}, group="workers")
table = job.table("count", 1)
table.push([0], [[-1.0]])
job.step()
files = [it for it in pathlib.Path("/proc/self/fd").iterdir() if it.is_socket()]
sockets = [socket(fileno=dup(int(it.name))) for it in files]
kept = set(it.getsockopt(SOL_SOCKET, SO_KEEPALIVE) for it in sockets if it.family == AF_INET)
print(table.pull([0]), "keepalive:", kept)
raise KeyError("so that the instance is free for the next")
"""


def test_a_trainer_on_another_machine_needs_a_valid_ticket(machines):
    here, there = machines

    def sateen_here(*arguments):
        subprocess.run([*here, "sateen", *arguments], check=True)

    def train(ticket, arguments="'test'"):
        program = [*there, sys.executable, "-c", COUNTS_ONCE.format(arguments)]
        env = {**os.environ, "SATEEN_HOME": "absent", "SATEEN_TICKET": ticket}
        done = subprocess.run(program, capture_output=True, env=env)
        return (done.stdout + done.stderr).decode()

    Path("job.toml").write_text(f'name = "test"\n{SGD}\n{ATTACHED.replace("2", "1")}')
    sateen_here("run", "job.toml", "--detach")
    sateen_here("ticket", "test", "earlier")
    assert "cannot be reached from here" in train("earlier")
    sateen_here("stop", "test")

    sateen_here("run", "job.toml", "--detach", "--set", "cluster.listen=10.9.0.1")
    for name in ["valid", "revoked"]:
        sateen_here("ticket", "test", name)
    assert "[[1.]] keepalive: {1}" in train("revoked")
    sateen_here("ticket", "test", "revoked", "--revoke")
    assert "does not accept this ticket" in train("revoked")
    assert "there is no job" in train("")
    forged = json.loads(Path("valid").read_text())
    forged["credentials"]["token"] = json.loads(Path("earlier").read_text())["credentials"]["token"]
    Path("forged").write_text(json.dumps(forged))
    assert "does not accept this ticket" in train("forged")
    assert "[[2.]]" in train("", "ticket='valid'")
    sateen_here("stop", "test")
    until("the end", lambda: status()["step"] == 2)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
