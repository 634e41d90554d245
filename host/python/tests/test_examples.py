"""The examples and the manual's scripts, outside the checkout."""

import difflib
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import REPOSITORY, command, follow_guide
from safetensors.torch import load_file

MOVIES = REPOSITORY / "examples/movies"
DEEPFM = REPOSITORY / "examples/deepfm"

DIES = """
import os, runpy, signal, torch, sateen
from pathlib import Path

def die(module, *_):
    step = sateen.connect().current_step
    if isinstance(module, torch.nn.BatchNorm1d) and step in (60, 200, 350):
        if not (mark := Path(f"died-{step}")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

torch.nn.modules.module.register_module_forward_hook(die)
runpy.run_path("train.py")
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE).stdout


def movies():
    """Runs the example as its README says, and returns its AUC."""
    for file in [*MOVIES.glob("*.py"), MOVIES / "job.toml"]:
        shutil.copy(file, ".")
    command("run", "job.toml")
    auc = json.loads(command("status", "movies", "--json"))["metrics"]["auc"]
    command("checkpoint", "export", "checkpoints", "movies.safetensors")
    Path("sateen.py").write_text("raise ImportError('serving must not need Sateen')")
    served = python("serve.py", "movies.safetensors").splitlines()
    served_auc, difference = (float(line.split()[-1]) for line in served)
    assert served_auc == pytest.approx(auc, abs=1e-4) and difference < 1e-6
    command("checkpoint", "export", "checkpoints", "small.safetensors", "--dtype", "int8")
    small_auc = float(python("serve.py", "small.safetensors").split()[1])
    print("AUC with int8 rows:", small_auc)
    assert small_auc == pytest.approx(auc, abs=0.002)
    return auc


@pytest.mark.ratings
def test_movies_reaches_an_auc_of_0_76_and_the_same_with_16_bit_rows(monkeypatch, tmp_path):
    places = [MOVIES, REPOSITORY / "../shared/data/movietweetings"]
    found = [file for place in places for file in place.glob("ratings.dat")]
    found = [os.environ["RATINGS"]] if "RATINGS" in os.environ else found
    assert found, "examples/movies/README.md says where its ratings are"
    monkeypatch.setenv("RATINGS", str(found[0]))
    aucs = []
    for dtype in ["float32", "float16", "bfloat16"]:
        (tmp_path / dtype).mkdir()
        monkeypatch.chdir(tmp_path / dtype)
        monkeypatch.setenv("DTYPE", dtype)
        aucs.append(movies())
        saved = json.loads(command("checkpoint", "inspect", "checkpoints", "--json"))
        assert saved["parameters"]["users"]["storage"]["dtype"] == dtype
    print("AUCs:", aucs)
    assert aucs[0] >= 0.76 and aucs == pytest.approx([aucs[0]] * 3, abs=0.003)


def test_movies_learns_generated_ratings(monkeypatch):
    monkeypatch.delenv("RATINGS", raising=False)
    draw = random.Random(1).randrange
    pairs = [(draw(500), draw(3000)) for _ in range(20_000)]
    lines = (f"{u}::{f:07}::{5 + u % 4 + f % 3}::{draw(10**9)}\n" for u, f in pairs)
    Path("ratings.dat").write_text("".join(lines))
    assert movies() > 0.95


def deepfm(program):
    """Returns the job's last model, and its validation loss at each step."""
    for file in DEEPFM.glob("*.py"):
        shutil.copy(file, ".")
    Path("job.toml").write_text((DEEPFM / "job.toml").read_text().replace("train.py", program))
    command("run", "job.toml")
    command("checkpoint", "export", "checkpoints", "export")
    return load_file("export"), losses(command("logs", "deepfm"))


def losses(output):
    found = re.findall(r"step (\d+): validation loss (\S+)", output)
    return {int(step): float(loss) for step, loss in found}


def test_deepfm_moves_by_five_lines_and_a_killed_trainer_changes_nothing(monkeypatch):
    lines = [(DEEPFM / name).read_text().split("\n") for name in ["plain.py", "train.py"]]
    changed = [it for it in difflib.ndiff(*lines) if it.strip("+- ")]
    assert sum(it[0] == "+" for it in changed) == 5 and sum(it[0] == "-" for it in changed) == 3

    model, ours = deepfm("train.py")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    theirs = losses(python("plain.py").decode())
    best = torch.load("best.pt")
    assert 200 <= best["step"] < max(theirs) < 999 and ours == pytest.approx(theirs, abs=1e-4)
    rows = {name: it for name, it in model.items() if name != "features.ids"}
    print(
        "largest difference:",
        max((it - best["model"][name]).abs().max() for name, it in rows.items()),
    )
    torch.testing.assert_close(rows, dict(best["model"]), rtol=0, atol=1e-4)

    Path("dies.py").write_text(DIES)
    torch.testing.assert_close(deepfm("dies.py")[0], model, rtol=0, atol=0)
    assert len(list(Path().glob("died-*"))) == 3


def test_the_manuals_two_scripts_both_learn():
    page = (REPOSITORY / "docs/python.md").read_text()
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)
    for name, block in zip(["plain.py", "train.py", "job.toml"], blocks, strict=False):
        Path(name).write_text(block)
    assert float(python("plain.py")) < 0.1
    command("run", "job.toml")
    assert json.loads(command("status", "clicks", "--json"))["metrics"]["loss"] < 0.1


def test_the_guide_to_serving_works():
    shutil.copytree(REPOSITORY / "examples/serving", ".", dirs_exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    follow_guide((REPOSITORY / "docs/guides/serving.md").read_text().replace("8080", port))


def test_the_guide_to_daily_training_covers_every_record_once():
    page = (REPOSITORY / "docs/guides/daily-training.md").read_text()
    page = page[: page.index("## With `sateen train`")] + page[page.index("## With Python") :]
    trained = re.findall(r"day-(\d).csv: records (\d+) to", follow_guide(page))
    assert trained == [(day, str(start)) for day in "123" for start in range(0, 1000, 100)]


def dlrm():
    for file in (REPOSITORY / "examples/dlrm").glob("*.*"):
        shutil.copy(file, ".")


def test_dlrm_learns_made_up_clicks():
    dlrm()
    python("criteo.py", "train.txt", "60000")
    command("run", "job.toml")
    assert json.loads(command("status", "dlrm", "--json"))["metrics"]["auc"] > 0.75


def test_dlrm_reads_a_file_as_windows_saves_it_and_names_a_bad_line(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "examples/dlrm")
    import criteo

    path = Path("clicks.txt")
    criteo.make_up(path, 40)

    def read():
        return [it.__getitems__(range(len(it))) for it in criteo.split(path, 0.25)]

    clean, text = read(), path.read_bytes()
    assert [len(it.labels) for it in clean] == [30, 10]
    for saved in [b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n", text[:-1]]:
        path.write_bytes(saved)
        torch.testing.assert_close(read(), clean)
    path.write_bytes(text + b"1,2,3\n")
    with pytest.raises(ValueError, match="clicks.txt, line 41: expected 0 or 1"):
        read()
