"""Times a rank's waits for the other ranks of DDP, which would otherwise count as its compute."""

import functools
import time
import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors
from torch.utils.hooks import unserializable_hook

from sateen.torch import _tensors


class _Stopwatch:
    """On a GPU it is the stream that waits, so its events are timed once they have passed."""

    def __init__(self, device: torch.device, note: Callable[[float], None]) -> None:
        self._device, self._note = device, note
        self._open: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    def start(self) -> Callable[[], None]:
        """Gives the call that stops it."""
        if self._device.type != "cuda":
            began = time.perf_counter()
            return lambda: self._note(time.perf_counter() - began)
        if torch.cuda.is_current_stream_capturing():
            return lambda: None
        while self._open and self._open[0][1].query():
            start, end = self._open.popleft()
            self._note(start.elapsed_time(end) / 1000)
        start = self._mark()
        return lambda: self._open.append((start, self._mark()))

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


_watched: weakref.WeakKeyDictionary[DistributedDataParallel, _Stopwatch] = (
    weakref.WeakKeyDictionary()
)
_timed_backward: int | None = None


def watch(model: DistributedDataParallel, note: Callable[[float], None]) -> None:
    """Has `note` called with the seconds of each wait for the model's gradients or buffers."""
    if model not in _watched:
        _watched[model] = _Stopwatch(model.device, note)
        model.register_forward_hook(_hook_outputs)
        _time_broadcasts()


@_tensors.uncompiled
def _hook_outputs(model: DistributedDataParallel, _: object, outputs: object) -> None:
    if stopwatch := _watched.get(model):
        for output in _find_tensors(outputs):
            if output.grad_fn:
                output.register_hook(unserializable_hook(lambda _: _time_backward(stopwatch)))


def _time_backward(stopwatch: _Stopwatch) -> None:
    """DDP waits in a callback that it queues after its last gradient.

    So a callback that is queued now runs before that one, and one that it queues runs after.
    """
    global _timed_backward
    if _timed_backward != (backward := torch._C._current_graph_task_id()):
        _timed_backward = backward
        queue = Variable._execution_engine.queue_callback
        queue(lambda: queue(stopwatch.start()))


@functools.cache
def _time_broadcasts() -> None:
    """DDP has no hook around the broadcast of buffers, with which a forward pass begins."""
    broadcast = DistributedDataParallel._sync_buffers

    def timed(model: DistributedDataParallel) -> None:
        stop = _watched[model].start() if model in _watched else lambda: None
        broadcast(model)  # type: ignore[no-untyped-call]
        stop()

    setattr(DistributedDataParallel, broadcast.__name__, _tensors.uncompiled(timed))
