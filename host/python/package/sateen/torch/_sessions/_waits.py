"""Times a rank's waits for the other ranks of DDP, which would otherwise count as its compute."""

import functools
import time
import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook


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


def watch(model: DistributedDataParallel, note: Callable[[float], None]) -> None:
    """Has `note` called with the seconds of each wait for the model's gradients or buffers."""
    trained = [it for it in model._module_parameters if it.requires_grad]
    if model in _watched or not trained:
        return
    _watched[model] = stopwatch = _Stopwatch(trained[-1].device, note)
    _time_broadcasts()
    after_backward = Variable._execution_engine.queue_callback

    # DDP waits in a callback that it queues after its last gradient. So the callback that this
    # hook queues runs just before that one, and the callback that it queues in turn runs after.
    def around_the_wait(_: Tensor) -> None:
        after_backward(lambda: after_backward(stopwatch.start()))

    trained[-1].register_hook(unserializable_hook(around_the_wait))


@functools.cache
def _time_broadcasts() -> None:
    """DDP has no hook around the broadcast of buffers, with which a forward pass begins."""
    broadcast = DistributedDataParallel._sync_buffers

    def timed(model: DistributedDataParallel) -> None:
        stop = _watched[model].start() if model in _watched else lambda: None
        broadcast(model)
        stop()

    setattr(DistributedDataParallel, broadcast.__name__, torch.compiler.disable(timed))
