"""Runs a plugin's source for the `sateen` command. host/plugin/kit/src/python.rs starts it."""

import ast
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

from sateen._connecting import BUILDING
from sateen._errors import InvalidError
from sateen._plugins._optimizer import Optimizer, located


def main(task: str, scratch: str, path: str, choice: str) -> None:
    """Leaves `graph.json`, `plugin.wasm` or `error` in `scratch`, which has the WIT."""
    os.environ[BUILDING] = "1"
    try:
        if task == "bindings":
            _componentize(Path(scratch), choice, "bindings", path)
        else:
            _compile(Path(scratch), Path(path), choice)
    except (Exception, SystemExit) as error:
        message = str(error) if isinstance(error, InvalidError) else located(error, f"{path}: ")
        Path(scratch, "error").write_text(message, errors="replace")


def _compile(scratch: Path, file: Path, function: str) -> None:
    source = file.read_bytes()
    tree = ast.parse(source, str(file))
    classes = {it.name for it in tree.body if isinstance(it, ast.ClassDef)}
    if b"wit_world" in source and (kinds := classes & {"Placement", "Handler"}):
        how = "componentize", "-p", file.parent, file.stem, "-o", scratch / "plugin.wasm"
        _componentize(scratch, min(kinds).lower(), *how)
        return
    sys.argv, sys.path = [str(file)], [str(file.resolve().parent), *sys.path]
    names = runpy.run_path(str(file), run_name="sateen_plugin")
    found = {name: it for name, it in names.items() if isinstance(it, Optimizer)}
    own = {name: it for name, it in found.items() if it.__module__ == "sateen_plugin"} or found
    if not found:
        raise InvalidError(
            f"{file} has no function with `@sateen.optimizer`, and no class `Placement` or "
            "`Handler`; `sateen plugin new KIND DIR --python` starts one"
        )
    if (function not in found) if function else len(set(own.values())) > 1:
        raise InvalidError(
            f"{file} has the optimizers {', '.join(own)}; name one, as in {file}:{next(iter(own))}"
        )
    (scratch / "graph.json").write_text(found[function or next(iter(own))]._graph())


def _componentize(scratch: Path, kind: str, *arguments: str | Path) -> None:
    if not importlib.util.find_spec("componentize_py"):
        raise InvalidError(
            f"a {kind} in Python needs componentize-py: pip install 'sateen[plugins]'"
        )
    script = "import sys; del sys.path[0]; import componentize_py as it; sys.exit(it.script())"
    world = ["-d", str(scratch / "wit" / kind), "-w", f"{kind}-plugin"]
    done = subprocess.run(
        [sys.executable, "-c", script, *world, *arguments], capture_output=True, text=True
    )
    if done.returncode:
        raise InvalidError(f"componentize-py has failed:\n{done.stderr.strip()}")
