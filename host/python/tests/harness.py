"""Real jobs, through the installed `sateen` command, whose containers run the tests' functions.

As a program, this is such a container: harness.py MODULE FUNCTION.
"""

import importlib
import json
import os
import pickle
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import sateen

REPOSITORY = Path(__file__).resolve().parents[3]
NAME = "test"
PATIENCE = 120
"""In seconds. Only a failing test waits this long."""
SGD = 'optimizers.default = { plugin = "sgd", params = { lr = 1 } }'
"""A weight then holds minus the sum of its gradients."""
ASYNC = 'training.mode = "async"'


def until(awaited, probe):
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {awaited}"
        time.sleep(0.005)
    return found


@contextmanager
def refused(*texts, error=sateen.InvalidError):
    with pytest.raises(error) as caught:
        yield
    assert isinstance(caught.value, sateen.Error)
    for text in texts:
        assert text in str(caught.value)


def command(*arguments, status=0):
    done = subprocess.run(["sateen", *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stderr


def follow_guide(page, **environment):
    """Runs a guide's `sh` blocks in one shell, and finds the lines of its `text` in their output.

    A block with `file=PATH` is written there, an `untested` one is left out, and `…` is anything.
    """
    script, expected = ["exec >output 2>&1", "trap 'jobs -p | xargs -r kill' EXIT"], []
    for language, name, text in re.findall(r"```(\w+)(?: file=(\S+))?\n(.*?)```", page, re.DOTALL):
        if name:
            script.append(f"cat >{name} <<'END OF FILE'\n{text}END OF FILE")
        script += [text] if language == "sh" else []
        expected += text.splitlines() if language == "text" else []
    environment = {**os.environ, "no_proxy": "127.0.0.1", **environment}
    done = subprocess.run(["bash", "-euc", "\n".join(script)], env=environment, timeout=600)
    printed = Path("output").read_text()
    assert done.returncode == 0 and expected, printed
    output = " ".join(printed.split())
    for line in expected:
        parts = (re.escape(" ".join(it.split())) for it in line.split("…"))
        assert re.search(".*?".join(parts), output), f"expected {line!r} in:\n{printed}"
    return output


def status():
    return json.loads(command("status", NAME, "--json"))


def group(name, function, instances=1, trainer=True):
    """Its containers call `function` with their connection, or idle if it is None."""
    program = ["sleep", "infinity"]
    if function:
        program = [sys.executable, __file__, function.__module__, function.__name__]
    return f"""[groups.{name}]
        command = {json.dumps(program)}
        instances = {instances}
        trainer = {json.dumps(trainer)}
        max_restarts = 0
        env = {{ OMP_NUM_THREADS = "1" }}"""


def start(*lines, flags=(), argument=None):
    if argument is not None:
        Path("argument").write_bytes(pickle.dumps(argument))
    head = [f'name = "{NAME}"', f'training.timeout = "{PATIENCE}s"']
    Path("job.toml").write_text("\n".join([*head, *lines]))
    command("run", "job.toml", "--detach", *flags)


def results(name="workers"):
    """Waits for the job to complete, and returns what each of a group's functions returned."""
    command("wait", NAME)
    return [pickle.loads(path.read_bytes()) for path in sorted(Path().glob(f"{name}-*.result"))]


def run(function, *settings, servers=1, trainers=1, argument=None, flags=()):
    """`function` is each trainer. It gets `argument` too, if there is one."""
    workers = group("workers", function, trainers)
    start(*settings, f"servers.instances = {servers}", workers, flags=flags, argument=argument)
    returned = results()
    assert len(returned) == trainers
    return returned


if __name__ == "__main__":
    function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    arguments = [pickle.loads(path.read_bytes()) for path in Path().glob("argument")]
    result = function(sateen.connect(), *arguments)
    name = "{SATEEN_GROUP}-{SATEEN_INSTANCE}.result".format_map(os.environ)
    Path(name).write_bytes(pickle.dumps(result))
