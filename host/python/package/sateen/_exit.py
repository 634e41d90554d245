"""How the program is ending, which Python does not tell the functions that run at its exit."""

import dis
import sys
import threading
from types import CodeType, FrameType

_UNKNOWN = "Python before 3.12 does not tell its status, so close the job before `sys.exit`"


class _Program:
    outermost: FrameType | None = None
    """The first frame of the main thread, once it is watched."""
    raised: BaseException | None = None
    """What has left that frame."""


def failure(exception: BaseException | None) -> BaseException | None:
    """Lightning leaves on SIGTERM by a kind of `SystemExit` that has no code."""
    return None if type(exception) is SystemExit and not exception.code else exception


def watch() -> None:
    """For a process whose exit status Sateen does not see."""
    if _Program.outermost:
        return
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    _Program.outermost = frame
    if sys.version_info >= (3, 12):

        def note(code: CodeType, _: int, exception: BaseException) -> None:
            if frame and code is frame.f_code:
                _Program.raised = exception

        # Python has given the other numbers to debuggers and profilers.
        tool = 3 if sys.monitoring.get_tool(4) else 4
        sys.monitoring.use_tool_id(tool, "sateen")
        sys.monitoring.register_callback(tool, sys.monitoring.events.PY_UNWIND, note)
        sys.monitoring.set_events(tool, sys.monitoring.events.PY_UNWIND)


def is_in_doubt() -> bool:
    """Whether a `SystemExit` ends the program, and its status cannot be known."""
    frame = _Program.outermost
    if not frame or sys.version_info >= (3, 12) or {"ps1", "last_value"} & vars(sys).keys():
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] != "RETURN_VALUE"


def cause() -> BaseException | None:
    """Why the program has failed, if it has."""
    if is_in_doubt():
        return SystemExit(_UNKNOWN)
    # An interactive session has `last_value` after any exception, and a script after its last.
    return None if hasattr(sys, "ps1") else failure(getattr(sys, "last_value", _Program.raised))
