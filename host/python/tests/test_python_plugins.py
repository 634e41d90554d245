"""Policies and handlers written in Python, whose runtime imports WASI."""

import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
from harness import NAME, REPOSITORY, command, group, start, status, until

EXAMPLES = REPOSITORY / "examples/plugins"
PRYING = """

import os
import socket


def attempt(call):
    try:
        return repr(call())
    except OSError:
        return "refused"


def pry(self, request, place=Placement.place):
    if "pry" in self.avoid:
        address = "127.0.0.1", int(self.avoid[2])
        print("variable:", os.environ.get("PRIVATE"))
        print("file:", attempt(lambda: open(self.avoid[1]).read()))
        print("socket:", attempt(lambda: socket.socket().connect(address)), flush=True)
    return place(self, request)


Placement.place = pry
"""


def test_the_python_example_places_containers_and_gets_nothing_of_the_machine(monkeypatch):
    shutil.copytree(EXAMPLES / "roomy", "roomy")
    with open("roomy/roomy.py", "a") as policy:
        policy.write(PRYING)
    built = command("plugin", "build", "roomy").strip()
    command("plugin", "test", built, "--scenario", EXAMPLES / "scenario.toml")

    monkeypatch.setenv("PRIVATE", "hush")
    Path("private").write_text("hush")
    start('cluster.nodes = [{ name = "a" }, { name = "b" }]', group("g", None, trainer=False))
    until("the first container", lambda: status()["state"] == "running")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        avoid = f'avoid=["pry", "{Path("private").resolve()}", "{listener.getsockname()[1]}", "a"]'
        command("swap", NAME, "default", built, "--param", avoid)
        command("scale", NAME, "g=2")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert [it["node"] for it in status()["groups"]["g"]["instances"]] == ["a", "b"]
    log = command("logs", NAME, "master")
    assert all(line in log for line in ["variable: None", "file: refused", "socket: refused"]), log


def test_a_new_handler_is_swapped_in_from_its_source():
    start('handlers.h.plugin = "circuit-breaker"', 'groups.g.command = ["sleep", "infinity"]')
    command("plugin", "new", "handler", "my-own", "--python")
    assert Path("my-own/wit_world/imports/host.py").exists()
    assert "to my_own.py (limit=1)" in command(
        "swap", NAME, "h", "my-own/my_own.py", "--param=limit=1"
    )
    pid = until("its process", lambda: status()["groups"]["g"]["instances"][0]["pid"])
    os.kill(pid, signal.SIGKILL)
    assert "too many containers have failed" in command("wait", NAME, status=1)


def test_a_policy_that_a_swap_would_refuse_fails_its_test():
    command("plugin", "new", "placement", "mine", "--python")
    source = Path("mine/mine.py")
    greedy = source.read_text().replace("-float(n)", "request.node_memory()[0].free")
    source.write_text(greedy)
    Path("s.toml").write_text(
        'nodes = [{ name = "a", memory = "1GiB" }]\ncontainers = [{ group = "g" }]'
    )
    assert "1 of 3 checks have failed" in command(
        "plugin", "test", source, "--scenario=s.toml", status=1
    )
