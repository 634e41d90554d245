"""The `sateen` command that this package's wheel has brought."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata

from sateen import _arguments
from sateen._errors import FailedError, InvalidError
from sateen._plugins._optimizer import Optimizer

_BAD_INPUT = 2


def binary() -> str:
    (path,) = (it.locate() for it in metadata.files("sateen") or [] if it.name == "sateen")
    return str(path)


def environment() -> dict[str, str]:
    """In it, the command compiles plugins with this interpreter."""
    return {"SATEEN_PYTHON": sys.executable, **os.environ}


def plain(value: object) -> object:
    """For `json.dumps`, on the values of a job file."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Optimizer):
        raise InvalidError(
            f"give `{value.__name__}` to `job.swap`, or name its file as the `plugin`"
        )
    if item := getattr(value, "tolist", None):
        return item()
    raise _arguments.unexpected("keys whose values a job file could hold", value)


def swap(job: str, name: str, plugin: object, params: Mapping[str, object]) -> str:
    flags, graph = [f"--param={key}={_typed(value)}" for key, value in params.items()], ""
    if isinstance(plugin, Optimizer):
        graph, flags = plugin._graph(), [*flags, "--traced"]
        plugin = f"{plugin.__name__}.py"
    elif not isinstance(plugin, str | os.PathLike):
        raise _arguments.unexpected("a function with `@sateen.optimizer`, a name or a path", plugin)
    command = [binary(), "swap", *flags, "--", job, name, os.fspath(plugin)]
    done = subprocess.run(command, input=graph, env=environment(), capture_output=True, text=True)
    if done.returncode:
        kind = InvalidError if done.returncode == _BAD_INPUT else FailedError
        raise kind(done.stderr.strip().removeprefix("error: "))
    return done.stdout.strip()


def _typed(value: object) -> str:
    """As one would type it after `--param`."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{json.dumps(k)} = {json.dumps(v)}' for k, v in value.items())}}}"
    return value if isinstance(value, str) else json.dumps(value, default=plain)
