"""`sateen.start()`, in scripts and in notebooks."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from harness import REPOSITORY, SGD, command, group, refused, start, status, until

import sateen

KEYS = {"name": "test", "optimizers": {"default": {"plugin": "sgd", "params": {"lr": 1}}}}
COUNTS = f"""
import os, sys, sateen
job = sateen.start({{**{KEYS}, "coordination": {{"heartbeat_timeout": "1s"}}}})
def count():
    job.table("count", 1).push([0], [[-1.0]])
    job.step()
count(); count()
"""


def count(job):
    table = job.table("count", 1)
    table.push([0], [[-1.0]])
    job.step()
    return table.pull([0]).item()


def saved_step():
    return json.loads(command("checkpoint", "inspect", status()["checkpoint"], "--json"))["step"]


def has_ended():
    return status()["state"] not in ("starting", "running")


def script(text, **options):
    Path("train.py").write_text(text)
    return subprocess.Popen([sys.executable, "train.py"], text=True, **options)


def readmes_example():
    return re.search(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)[1]


def test_the_readmes_example_runs_as_a_script():
    output, _ = script(readmes_example(), stdout=subprocess.PIPE).communicate()
    assert float(output.split()[-1]) < 0.1
    assert json.loads(command("status", "train", "--json"))["state"] == "completed"


def test_the_readmes_example_runs_in_a_notebook_whose_cells_can_be_run_again():
    opens = "job = sateen.start(); job.step(); print(job.name, job.current_step)"
    cells = [readmes_example(), opens, opens]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, shutdown_kernel="immediate")
    example, *others = (
        "".join(it.text for it in cell.outputs if it.get("name") == "stdout")
        for cell in notebook.cells
    )
    assert float(example.split()[-1]) < 0.1 and others == ["notebook 1\n"] * 2
    left = lambda: json.loads(command("status", "notebook", "--json"))  # noqa: E731
    until("the job to end with its kernel", lambda: left()["state"] != "running")
    assert left()["checkpoint"]


def test_leaving_the_block_saves_and_ends_the_job_and_the_next_can_resume():
    with sateen.start({**KEYS, "checkpoint": {"dir": Path("saved")}}) as job:
        assert (count(job), count(job), sateen.connect()) == (1, 2, job)
        command("scale", job.name, "servers=2")
    assert (status()["state"], saved_step()) == ("completed", 2)
    with sateen.start(KEYS, resume="saved") as job:
        assert (job.current_step, count(job)) == (2, 3)


def test_an_exception_saves_the_ended_steps_and_fails_the_job():
    with pytest.raises(KeyError), sateen.start(KEYS) as job:
        count(job)
        job.table("count", 1).push([0], [[-100.0]])
        raise KeyError("column")
    assert "raised KeyError: 'column'" in status()["reason"]
    with sateen.start(KEYS, resume=status()["checkpoint"]) as job:
        assert count(job) == 2


@pytest.mark.parametrize(
    ("end", "state"),
    [
        ("", "completed"),
        ("sys.exit(0)", "completed"),
        ("sys.exit(3)", "failed"),
        ("raise SystemExit(3)", "failed"),
        ("raise type('Preempted', (SystemExit,), {})", "failed"),
        ("try: sys.exit(3)\nexcept SystemExit: pass", "completed"),
        ("1 / 0", "failed"),
        ("os.kill(os.getpid(), 9)", "stopped"),
        ("os.fork() and os.kill(os.getpid(), 9); input()", "stopped"),
    ],
)
def test_however_a_script_ends_its_job_is_saved(end, state):
    with script(COUNTS + end, stdin=subprocess.PIPE) as program:
        program.wait()
        until("the job to end", has_ended)
    assert (status()["state"], saved_step()) == (state, 2)


def test_an_attached_process_has_failed_unless_its_status_is_0():
    start("groups.g = { attached = true, trainer = true }")
    text = "import sys, sateen\nsys.exit(sateen.connect('test', group='g').step() or {})"
    assert script(text.format(3)).wait() == 3
    assert "SystemExit: 3" in status()["groups"]["g"]["instances"][0]["exit"]
    assert script(text.format(0)).wait() == 0
    assert "completed at step 2" in command("wait", "test")


def test_a_launcher_that_does_not_fit_the_group_is_refused(monkeypatch):
    start("groups.g = { attached = true, trainer = true, instances = 2 }")
    monkeypatch.setenv("NODE_RANK", "1")
    with refused("NODE_RANK", "name the instance"):
        sateen.connect("test", group="g")
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    with refused("srun's tasks, is 3"):
        sateen.connect("test", group="g")
    with refused("`attached = true`"):
        sateen.start()


def test_a_debuggers_pause_is_no_death():
    def instance():
        return status()["groups"]["idler"]["instances"][0]

    # A container that stops at the same time shows when the heartbeats are overdue.
    idler = [sys.executable, "-c", "import sateen; job = sateen.connect(); job.events().wait()"]
    groups = {"idler": {"command": idler, "service": True, "ready": "connected"}}
    text = COUNTS.replace('"coordination"', f'"groups": {groups}, "coordination"')
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with script(text + "breakpoint()\ncount()", **pipes) as program:
        program.stdout.readline()
        until("the idler", lambda: instance()["ready"])
        program.send_signal(signal.SIGSTOP)
        try:
            os.kill(instance()["pid"], signal.SIGSTOP)
            until("its restart", lambda: instance()["restarts"])
        finally:
            program.send_signal(signal.SIGCONT)
        program.communicate("continue\n")
    assert (program.returncode, status()["state"], saved_step()) == (0, "completed", 3)


def test_one_script_and_its_job_file_run_with_python_and_with_sateen_run():
    Path("train.py").write_text(COUNTS.replace("sateen.start(", "sateen.start('job.toml' or "))
    trainers = f'groups.g = {{ command = ["{sys.executable}", "train.py"], trainer = true }}'
    start(SGD, trainers)
    command("wait", "test")
    first = status()["checkpoint"]
    subprocess.run([sys.executable, "train.py"], check=True)
    assert (status()["state"], saved_step()) == ("completed", 2) and status()["checkpoint"] != first


def test_two_scripts_of_one_name_get_a_job_each():
    text = "import sateen; print(sateen.start().name, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    both = [script(text, **pipes) for _ in range(2)]
    assert {it.stdout.readline() for it in both} == {"train\n", "train-2\n"}
    for program in both:
        program.communicate("\n")
        assert program.returncode == 0


def test_mistakes_are_named_and_start_nothing():
    with refused("`sateen.start()` starts a job"):
        sateen.connect()
    with refused("sateen.start()", "`servers.instance`", "`instances`"):
        sateen.start({"servers": {"instance": 2}})
    with refused("absent.toml", "No such file"):
        sateen.start("absent.toml")
    with refused("absent"):
        sateen.start(resume="absent")
    assert json.loads(command("list", "--json")) == []
    start(group("workers", None))
    with refused("`test` is running"):
        sateen.start(KEYS)
    assert not has_ended()
