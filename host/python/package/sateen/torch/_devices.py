"""Moves many tensors between the host and a device in one copy for each type, with one wait."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

FLAT_BYTES = 256 << 20
"""The most that share a buffer, which is a second copy on the device. Others cross one by one."""


class Lane:
    """The way to and from one device. Here, a copy has ended when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device="cpu")

    def upload(self, host: Tensor) -> Tensor:
        return host.to(self.device)

    def download(self, flat: Tensor, host: Tensor) -> None:
        host.copy_(flat.cpu())

    def wait(self) -> None:
        """Returns once all downloads have arrived."""


class _CudaLane(Lane):
    """Copies go through pinned memory on a stream of their own, beside the model's kernels."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)

    def upload(self, host: Tensor) -> Tensor:
        computing = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._stream):
            flat = host.to(self.device, non_blocking=True)
        computing.wait_stream(self._stream)
        # Each stream has memory of its own, which it would otherwise use again too early.
        flat.record_stream(computing)
        return flat

    def download(self, flat: Tensor, host: Tensor) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            host.copy_(flat, non_blocking=True)
        flat.record_stream(self._stream)

    def wait(self) -> None:
        self._stream.synchronize()


_lanes: dict[torch.device, Lane] = {}
_downloading: set[Lane] = set()
_lock = threading.RLock()


def _lane(device: torch.device) -> Lane:
    if device not in _lanes:
        _lanes[device] = (_CudaLane if device.type == "cuda" else Lane)(device)
    return _lanes[device]


def _cut(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.tensor_split(list(itertools.accumulate(it.numel() for it in like[:-1])))
    return [part.view(it.shape) for part, it in zip(parts, like, strict=True)]


def _fitting(tensors: Sequence[Tensor]) -> list[bool]:
    room, fits = FLAT_BYTES, []
    for size in (it.numel() * it.element_size() for it in tensors):
        fits.append(size <= room)
        room -= size if fits[-1] else 0
    return fits


def to_host(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    """Those on a device, as `dtype`. Their values must not be read before `wait`."""
    hosts, groups = list(tensors), defaultdict[tuple[torch.device, torch.dtype], list[int]](list)
    if not (afar := [place for place, it in enumerate(tensors) if not it.is_cpu]):
        return hosts
    for place, fits in zip(afar, _fitting([tensors[it] for it in afar]), strict=True):
        if fits:
            groups[tensors[place].device, tensors[place].dtype].append(place)
        else:
            hosts[place] = tensors[place].detach().to("cpu", dtype)
    for (device, own), places in groups.items():
        members, lane = [tensors[it].detach() for it in places], _lane(device)
        dense = (it if it.layout == torch.strided else it.to_dense() for it in members)
        flat = torch.cat([it.reshape(-1) for it in dense]).to(dtype or own)
        host = lane.buffer(len(flat), flat.dtype)
        with _lock:
            lane.download(flat, host)
            _downloading.add(lane)
        for place, part in zip(places, _cut(host, members), strict=True):
            hosts[place] = part
    return hosts


def wait() -> None:
    if _downloading:
        with _lock:
            for lane in _downloading:
                lane.wait()
            _downloading.clear()


def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    """As `to_host`, and waits."""
    hosts = to_host(tensors)
    if any(host is not tensor for host, tensor in zip(hosts, tensors, strict=True)):
        wait()
    return hosts


def joined(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The values of tensors of one type, one after another on `device`."""
    lane = _lane(device)
    host = lane.buffer(sum(it.numel() for it in tensors), tensors[0].dtype)
    return lane.upload(torch.cat([it.reshape(-1) for it in tensors], out=host))


def to_device(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Tensors of one type."""
    return _cut(joined(tensors, device), tensors)


def fill(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copies `values` to tensors of their type on one device."""
    fits = _fitting(values)
    if together := list(itertools.compress(values, fits)):
        moved = to_device(together, targets[0].device)
        torch._foreach_copy_(list(itertools.compress(targets, fits)), moved)
    for target, own, has_crossed in zip(targets, values, fits, strict=True):
        if not has_crossed:
            target.copy_(own)
