"""Starts a job whose trainer is this process."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from sateen import _arguments, _command, _connecting, _native
from sateen._errors import Error, FailedError, InvalidError
from sateen._job import Job

_Path = str | os.PathLike[str]


class _Keeper:
    """The process that keeps the job, and ends it in order once its input closes.

    host/tools/cli/src/keeper.rs describes what the two say.
    """

    def __init__(self) -> None:
        # In a session of its own, it outlives a Ctrl-C and the restart of a notebook's kernel.
        self._process = subprocess.Popen(
            [_command.binary(), "keeper"],
            env=_command.environment(),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._input = cast(IO[bytes], self._process.stdin)
        self._output = cast(IO[bytes], self._process.stdout)
        _keepers.add(self)

    def ask(self, line: str) -> dict[str, Any]:
        # If it has died, the answer says so.
        with suppress(BrokenPipeError):
            self._input.write(f"{line}\n".encode())
        return self._answer()

    def _answer(self) -> dict[str, Any]:
        if not (line := self._output.readline()):
            raise FailedError("the process that keeps the job has died; see `sateen list`")
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise (InvalidError if answer["is_bad_input"] else FailedError)(answer["error"])
        return answer

    def release(self) -> None:
        self._input.close()

    def finish(self, cause: BaseException | None) -> None:
        """Returns when the job has ended: by itself, unless there is a `cause` to stop it."""
        try:
            if cause is None:
                self._answer()
        finally:
            self.release()
            self._process.wait()
            self._output.close()
            _keepers.discard(self)


_keepers: set[_Keeper] = set()
_started: dict[str, Job] = {}
"""By the name that each was to have."""


def _forget() -> None:
    """A forked child must not keep the job alive."""
    while _keepers:
        _keepers.pop().release()
    _started.clear()


os.register_at_fork(after_in_child=_forget)


def _default_name() -> str:
    script = getattr(sys.modules["__main__"], "__file__", None)
    name = re.sub(r"[^A-Za-z0-9_-]", "-", Path(script).stem) if script else "notebook"
    return name.strip("-_")[:48] or "job"


def _is_one_of_several() -> bool:
    """Whether a launcher has started other ranks of this program."""
    is_rank = "RANK" in os.environ or "LOCAL_RANK" in os.environ
    ranks = os.getenv("WORLD_SIZE" if is_rank else "SLURM_STEP_NUM_TASKS")
    return ranks not in (None, "", "1")


def start(
    job: _Path | Mapping[str, Any] | None = None,
    *,
    group: str | None = None,
    resume: _Path | None = None,
    warm_start: _Path | None = None,
    rename: Mapping[str, str] | None = None,
    drop: Iterable[str] = (),
) -> Job:
    """Starts a job, from a job file or a dict of its keys, and connects as its trainer.

    This process takes the place of the job's trainers, or of their `group` if there are several.
    Closing the connection saves and ends the job, and so does this process's death. The other
    arguments are as the options of `sateen run`.

    In a container that `sateen run` has started, this is `connect()`, so one script serves both.
    """
    _connecting.check_not_building()
    if _connecting.is_in_container():
        return _connecting.connect()
    if _is_one_of_several():
        raise InvalidError(_connecting.SEVERAL_RANKS)
    if resume is not None and warm_start is not None:
        raise InvalidError("give either `resume` or `warm_start`")
    checkpoint = warm_start if resume is None else resume
    drops = [drop] if isinstance(drop, str) else [_arguments.text(it, "drop") for it in drop]
    if checkpoint is None and (rename or drops):
        raise InvalidError("`rename` and `drop` need `resume` or `warm_start`")
    is_file = job is not None and not isinstance(job, Mapping)
    request = {
        "file": _arguments.path(job, "job") if is_file else None,
        "keys": {} if is_file or job is None else job,
        "default_name": _default_name(),
        "group": None if group is None else _arguments.text(group, "group"),
        "checkpoint": None if checkpoint is None else _arguments.path(checkpoint, "resume"),
        "is_warm_start": warm_start is not None,
        "renames": list((rename or {}).items()),
        "drops": drops,
    }
    try:
        line = json.dumps(request, default=_command.plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"sateen.start(): {error}") from None

    keeper = _Keeper()
    try:
        wanted = keeper.ask(line)["name"]
        # A notebook's cell that is run again.
        if earlier := _started.pop(wanted, None):
            with suppress(Error):
                earlier._close(None)
        ready = keeper.ask("")
        place = _native.Place(ready["group"], 0, True)
        started = _connecting.attach(ready["name"], ready["ticket"], ready["group"], place)
    except BaseException as error:
        keeper.finish(error)
        raise

    def end(cause: BaseException | None) -> None:
        _started.pop(wanted, None)
        keeper.finish(cause)

    started._is_here = True
    started._after_close.append(end)
    _started[wanted] = started
    return started
