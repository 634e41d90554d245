"""A real job in a folder of its own, whose trainers are the calling process or its children."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import sateen
import workloads as w

NAME, GROUP = "bench", "trainer"
SATEEN = Path(sys.executable).with_name("sateen")
ADAGRAD = f"{{ lr = {w.ADAGRAD_LR}, initial_accumulator_value = {w.ADAGRAD_INITIAL} }}"
SETTINGS = f"""name = "{NAME}"
training.timeout = "10m"
optimizers.dense = {{ plugin = "adam", params = {{ lr = {w.ADAM_LR} }} }}"""
ROWWISE = f'optimizers.rowwise = {{ plugin = "rowwise-adagrad", params = {ADAGRAD} }}'
MODES, TRANSPORTS = ("async", "sync"), ("tcp", "auto")
POLLS, POLL_S = 3000, 0.01


@dataclass(frozen=True)
class Server:
    pid: int

    def resident(self) -> int:
        return int(self._field("VmRSS")) * 1024

    def peak(self) -> int:
        return int(self._field("VmHWM")) * 1024

    def reset_peak(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def threads(self) -> dict[int, tuple[str, float]]:
        """Each thread's name and its seconds on a processor so far, by its id."""
        threads = {}
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                seconds = int((task / "schedstat").read_text().split()[0]) / 1e9
                threads[int(task.name)] = (task / "comm").read_text().strip(), seconds
        return threads

    def wait_until_gone(self) -> None:
        """Freeing a large table takes time, and the next job needs that memory."""
        for _ in range(POLLS):
            try:
                if (self._field("State"), self._field("Threads")) == ("Z", "1"):
                    return
            except (FileNotFoundError, ProcessLookupError):
                return
            time.sleep(POLL_S)
        raise TimeoutError(f"the server, process {self.pid}, outlives its job")

    def _field(self, name: str) -> str:
        return Path(f"/proc/{self.pid}/status").read_text().split(f"\n{name}:")[1].split()[0]


@dataclass(frozen=True)
class Running:
    home: Path

    def command(self, *arguments: str | Path, check: bool = True) -> str:
        env = {**os.environ, "SATEEN_HOME": str(self.home)}
        done = subprocess.run([SATEEN, *arguments], env=env, capture_output=True, text=True)
        if check and done.returncode:
            raise RuntimeError(f"`sateen {arguments[0]}` failed: {done.stderr}")
        return done.stdout

    def place(self, instance: int = 0) -> dict[str, str]:
        """The environment of one of the job's trainers."""
        place = {"HOME": self.home, "JOB": NAME, "GROUP": GROUP, "INSTANCE": instance}
        return {f"SATEEN_{name}": str(value) for name, value in place.items()}

    def connect(self, instance: int = 0) -> sateen.Job:
        """Connects in the place of one of the job's trainers."""
        variables = self.place(instance)
        os.environ.update(variables)
        try:
            return sateen.connect()
        finally:
            for name in variables:
                del os.environ[name]

    def server(self) -> Server:
        """The first server, which most jobs here have alone."""
        for _ in range(POLLS):
            if servers := self._servers():
                return servers[0]
            time.sleep(POLL_S)
        raise TimeoutError("the server is not running")

    def stop(self) -> None:
        servers = self._servers()
        self.command("stop", NAME, "--force", check=False)
        for server in servers:
            server.wait_until_gone()

    def _servers(self) -> list[Server]:
        status = json.loads(self.command("status", NAME, "--json", check=False) or "{}")
        instances = status.get("groups", {}).get("servers", {}).get("instances", [])
        return [Server(it["pid"]) for it in instances if it["pid"]]


@contextmanager
def start(
    *settings: str,
    mode: str = "async",
    trainers: int = 1,
    transport: str = "tcp",
    resume: Path | None = None,
    adagrad: str = ADAGRAD,
) -> Iterator[Running]:
    """`settings` are dotted keys for the job file. The job is killed and removed at the end."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The containers only keep the trainers' places, for as long as this process lives.
    keeper = f'["tail", "--pid={os.getpid()}", "-f", "/dev/null"]'
    group = f"groups.{GROUP} = {{ trainer = true, instances = {trainers}, command = {keeper} }}"
    choices = [f'training.mode = "{mode}"', f'servers.transport = "{transport}"']
    choices.append(f'optimizers.default = {{ plugin = "adagrad", params = {adagrad} }}')
    with tempfile.TemporaryDirectory() as home:
        running, file = Running(Path(home)), Path(home, "job.toml")
        file.write_text("\n".join([SETTINGS, *choices, *settings, group]))
        try:
            running.command("run", file, "--detach", *(["--resume", str(resume)] if resume else []))
            yield running
        finally:
            running.stop()
