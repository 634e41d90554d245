"""One of a module's tensors, and its copy on the servers."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sateen import _native
from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen.torch import _devices, _tensors
from sateen.torch._sessions._modules import Place

LARGE_BYTES = 16 << 20
"""A tensor beyond this that gets no gradient is too costly to compare or to pull in every step."""
OFFERED_BYTES = 256 << 10
"""A smaller gradient takes less time to send than a hook takes to run."""

_UNSENT = -1
_ELEMENTS = {
    getattr(torch, name): name
    for name in ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"]
}


class Role(Enum):
    SERVED = auto()
    """A parameter that the job's optimizer trains."""
    SHARED = auto()
    """A buffer. All trainers send it, and go on with the first one's values."""
    LOCAL = auto()
    """A parameter of which each trainer has its own values. The job's are those of instance 0."""


def element(tensor: Tensor) -> str | None:
    """The type as which the servers keep a tensor that they do not train, if there is one."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        return None
    return _ELEMENTS.get(tensor.dtype, "float32" if tensor.is_floating_point() else None)


def words(tensor: Tensor, element: str) -> Floats:
    """Its elements' bytes, four to a value. It shares the tensor's memory where it can."""
    data = tensor.detach().to("cpu", getattr(torch, element)).contiguous().numpy().ravel()
    data = data.view(np.uint8)
    values = (np.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data).view(np.float32)
    return values if values.flags.aligned else values.copy()


def _checksum(values: Floats) -> int:
    return _native.checksum(values.view(np.uint8))


class Mirror:
    """A checksum finds changes, since PyTorch counts none through `data` or by BatchNorm."""

    def __init__(self, name: str, role: Role, place: Place, remote: _native.Dense, element: str):
        self.name, self.role, self.place, self.remote = name, role, place, remote
        self.shape = self.tensor.shape
        self._element = element
        self._agreed: int | None = _UNSENT
        """The checksum when it was last sent or pulled. It is None during a pull."""
        self._version: tuple[int, int] | None = None

    @property
    def tensor(self) -> Tensor:
        tensor = self.place.holder.get(self.place.key)
        return torch.empty(0) if tensor is None else tensor

    @property
    def is_new(self) -> bool:
        """Whether it was never sent or pulled."""
        return self._agreed == _UNSENT

    @property
    def is_large_and_still(self) -> bool:
        tensor = self.tensor
        return not tensor.requires_grad and tensor.nbytes > LARGE_BYTES

    def _may_differ(self, is_thorough: bool) -> bool:
        if self._agreed is None or self.tensor.shape != self.shape:
            return False
        return is_thorough or not self.is_large_and_still or self._version != self._count()

    def offer_gradients(self) -> None:
        """Has a large parameter's gradient leave as soon as a backward pass has made it."""
        if self.tensor.requires_grad and self.tensor.nbytes >= OFFERED_BYTES:
            hook = self.tensor.register_post_accumulate_grad_hook(
                partial(_offer, weakref.ref(self))
            )
            weakref.finalize(self, hook.remove)

    def expire(self) -> None:
        """Makes the tensor count as changed, since the servers' values may have moved on."""
        if not self.is_large_and_still:
            self._agreed = _UNSENT

    def agree(self, checksum: int) -> None:
        self._agreed, self._version = checksum, self._count()

    def _count(self) -> tuple[int, int]:
        tensor = self.tensor
        return id(tensor), 0 if tensor.is_inference() else tensor._version

    def _take(self, prefetch: _native.Prefetch) -> None:
        tensor, agreed = self.tensor.detach(), self._agreed
        is_plain = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
        self._agreed = None
        if self.role is Role.SERVED and is_plain:
            prefetch.wait(values := tensor.numpy().ravel())
            # Autograd then refuses a graph that was built from the old values.
            torch.autograd.graph.increment_version(tensor)
            self.agree(_checksum(values))
            return
        values, elements = self._elements(prefetch)
        if _checksum(values) != agreed or agreed != _checksum(words(tensor, self._element)):
            with torch.inference_mode(tensor.is_inference()):
                tensor.copy_(elements)
            agreed = _checksum(words(tensor, self._element))
        self.agree(agreed)

    def _elements(self, prefetch: _native.Prefetch) -> tuple[Floats, Tensor]:
        size = self.shape.numel() * np.dtype(self._element).itemsize
        prefetch.wait(values := np.empty(-(-size // 4), np.float32))
        elements = values.view(np.uint8)[:size].view(self._element).reshape(self.shape)
        return values, torch.from_numpy(elements)


def _offer(reference: "weakref.ref[Mirror]", parameter: Tensor) -> None:
    mirror, gradient = reference(), parameter.grad
    if mirror and type(gradient) is Tensor and gradient.is_cpu and gradient.layout == torch.strided:
        # A forked child has no connection.
        with suppress(InvalidError):
            mirror.remote.offer(_tensors.floats(gradient).ravel())


class Change(NamedTuple):
    mirror: Mirror
    values: Floats
    checksum: int

    def assignment(self) -> _native.Edits:
        return self.mirror.remote.assignment(self.values)


def changes(mirrors: Iterable[Mirror], *, is_thorough: bool = True) -> list[Change]:
    """What this process has done to the tensors."""
    due, found = [it for it in mirrors if it._may_differ(is_thorough)], []
    for mirror, tensor in zip(due, _devices.fetch([it.tensor for it in due]), strict=True):
        values = words(tensor, mirror._element)
        if (checksum := _checksum(values)) != mirror._agreed:
            found.append(Change(mirror, values, checksum))
    return found


def pull(mirrors: Iterable[Mirror], meanwhile: Callable[[], None] = lambda: None) -> None:
    """Gives the tensors the servers' values, in one round trip."""
    started = [(it, it.remote.prefetch()) for it in mirrors if it.tensor.shape == it.shape]
    meanwhile()
    afar = defaultdict[tuple[torch.device, torch.dtype], list[tuple[Mirror, Tensor]]](list)
    for mirror, prefetch in started:
        if (tensor := mirror.tensor).is_cpu:
            mirror._take(prefetch)
        else:
            values = mirror._elements(prefetch)[1].to(tensor.dtype)
            afar[tensor.device, tensor.dtype].append((mirror, values))
    for members in afar.values():
        _copy_to(members)


def _copy_to(members: list[tuple[Mirror, Tensor]]) -> None:
    """The values cross as one flat buffer, and the device is not waited for."""
    checksums = [_checksum(words(values, mirror._element)) for mirror, values in members]
    targets = []
    for (mirror, _), checksum in zip(members, checksums, strict=True):
        # Through `data`, autograd does not take unchanged values for a change.
        targets.append(mirror.tensor.data if checksum == mirror._agreed else mirror.tensor.detach())
        mirror._agreed = None
    with torch.inference_mode(any(it.is_inference() for it in targets)):
        _devices.fill(targets, [values for _, values in members])
    for (mirror, _), checksum in zip(members, checksums, strict=True):
        mirror.agree(checksum)
