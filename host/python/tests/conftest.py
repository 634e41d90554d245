import json
import subprocess

import harness
import pytest
import twins

import sateen


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """Each test has a folder and a SATEEN_HOME of its own, and leaves no job behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SATEEN_HOME", str(tmp_path / "home"))
    yield
    for job in json.loads(harness.command("list", "--json")):
        print(harness.command("logs", job["name"]))
        subprocess.run(["sateen", "stop", "--force", job["name"]], capture_output=True)


@pytest.fixture
def join(monkeypatch):
    """Starts a job of idle trainers, and connects this process as the first."""
    joined = []

    def join(*settings, servers=2, trainers=1, flags=()):
        workers = harness.group("workers", None, trainers)
        lines = *(settings or [harness.SGD]), f"servers.instances = {servers}", workers
        harness.start(*lines, flags=flags)
        harness.until("the job to start", lambda: harness.status()["state"] != "starting")
        place = {"JOB": harness.NAME, "GROUP": "workers", "INSTANCE": 0, "INSTANCES": trainers}
        for name, value in place.items():
            monkeypatch.setenv(f"SATEEN_{name}", str(value))
        joined.append(sateen.connect())
        return joined[-1]

    yield join
    for job in joined:
        job.close()


@pytest.fixture
def job(join):
    return join()


@pytest.fixture(params=twins.STYLES)
def style(request):
    return request.param


def pytest_configure(config):
    config.addinivalue_line("markers", "ratings: needs the public ratings of examples/movies")
