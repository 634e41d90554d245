"""Policies written in Python, whose runtime imports WASI."""

import shutil
import socket
import subprocess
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
    with open("roomy/policy.py", "a") as policy:
        policy.write(PRYING)
    world = ["-d", REPOSITORY / "wit/placement", "-w", "placement-plugin"]
    build = ["componentize-py", *world, "componentize", "-p", "roomy", "policy", "-o", "roomy.wasm"]
    subprocess.run(build, check=True)
    command("plugin", "test", "roomy.wasm", "--scenario", EXAMPLES / "scenario.toml")

    monkeypatch.setenv("PRIVATE", "hush")
    Path("private").write_text("hush")
    start('cluster.nodes = [{ name = "a" }, { name = "b" }]', group("g", None, trainer=False))
    until("the first container", lambda: status()["state"] == "running")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        avoid = f'avoid=["pry", "{Path("private").resolve()}", "{listener.getsockname()[1]}", "a"]'
        command("swap", NAME, "default", "roomy.wasm", "--param", avoid)
        command("scale", NAME, "g=2")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert [it["node"] for it in status()["groups"]["g"]["instances"]] == ["a", "b"]
    log = command("logs", NAME, "master")
    assert all(line in log for line in ["variable: None", "file: refused", "socket: refused"]), log
