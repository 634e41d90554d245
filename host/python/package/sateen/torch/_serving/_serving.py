"""What ties a process's PyTorch models to a read-only model, so that each call sees one step.

A module that has a table among its descendants is a *holder*. A call of a holder or of one of its
methods is a request. Hooks cannot tell where those end, so each holder gets wrappers of its own.
"""

import functools
import inspect
import itertools
import threading
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import compiler, nn
from torch.jit import ScriptModule
from torch.nn.modules.module import register_module_module_registration_hook

from sateen import _native
from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen._serving._model import Model
from sateen._serving._parameters import ModelTable
from sateen._serving._requests import Request
from sateen.torch import _tensors
from sateen.torch._serving import _binding
from sateen.torch._serving._binding import Binding
from sateen.torch._sessions import _modules
from sateen.torch._table._storage import Storage, joined
from sateen.torch._tensors import Ids

Result = TypeVar("Result")

_LIBRARIES = {"builtins", "torch", "sateen", "lightning", "lightning_fabric", "pytorch_lightning"}

_servings: weakref.WeakValueDictionary[int, "Serving"] = weakref.WeakValueDictionary()


class Serving:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.has_read = False
        """Until then the program may still be building its modules, and setting their weights."""
        self._holders: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._binding, self._bound_for = Binding(), object()
        self._was_bound: set[str] = set()
        self._versions: dict[str, int] = {}
        """Those of the tensors that the modules have."""
        self._loaded_for: object = None
        self._complaint: str | None = None
        self._wrapped: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        load = weakref.WeakMethod(self._load)
        model._requests.is_shared = True
        model._requests.share = lambda snapshot: own(snapshot) if (own := load()) else None

    @classmethod
    def of(cls, model: Model) -> "Serving":
        return _servings.get(id(model)) or _servings.setdefault(id(model), cls(model))

    def adopt(self, module: nn.Module) -> None:
        """Makes the module a holder, and all that it is a part of."""
        if module in self._holders:
            return
        self._holders.add(module)
        for name in _methods(type(module)):
            vars(module)[name] = _Method(self, getattr(module, name), is_forward=name == "forward")
        for child in module.children():
            self.wrap_layers(child)
        for parent in _modules.parents(module):
            self.adopt(parent)

    def wrap_layers(self, module: nn.Module) -> None:
        """Makes a request of a call that goes straight to a dense layer, such as a tower."""
        for layer in module.modules():
            is_new = layer not in self._wrapped and layer not in self._holders
            if is_new and not isinstance(layer, ScriptModule) and _has_tensors(layer):
                self._wrapped.add(layer)
                vars(layer)["forward"] = _Layer(self, layer.forward, is_forward=False)

    def expire(self) -> None:
        """The next request gives the modules all their dense weights anew."""
        self._loaded_for = self._bound_for = None

    @_tensors.uncompiled
    def enter(self, *, is_strict: bool) -> Request | None:
        """Begins a request, unless one is open. If it `is_strict`, no weight may be lacking."""
        requests = self.model._requests
        if is_strict and not self.has_read and not requests.held():
            self._await_tensors()
        request = None if requests.held() else requests.begin()
        try:
            self._load(requests.snapshot())
            if is_strict and self._complaint:
                raise InvalidError(self._complaint)
            if is_strict and not self.has_read:
                self._begin_reading()
        except BaseException:
            self.leave(request)
            raise
        return request

    @_tensors.uncompiled
    def leave(self, request: Request | None) -> None:
        if request:
            self.model._requests.end(request)

    def request(self, work: Callable[[], Result], *, is_strict: bool = True) -> Result:
        request = self.enter(is_strict=is_strict)
        try:
            return work()
        finally:
            self.leave(request)

    def _await_tensors(self) -> None:
        """A follower can be ahead of a trainer that has not opened its dense tensors yet."""
        native = self.model._native
        for name in Binding.of(self._roots(), self._holders, native.snapshot()).lacking:
            if name not in native.snapshot_with(name).versions():
                return

    def _begin_reading(self) -> None:
        self.has_read = True
        if lacking := self._binding.lacking:
            warnings.warn(
                f"{self.model} has no `{min(lacking)}`, so that parameter keeps its own values",
                stacklevel=2,
            )

    def _roots(self) -> list[nn.Module]:
        holders = list(self._holders)
        inner = {id(child) for it in holders for child in it.children()}
        return [it for it in holders if id(it) not in inner]

    def _load(self, snapshot: _native.Snapshot) -> None:
        # All open requests have the same dense weights, so none is disturbed by this.
        wanted = snapshot.dense_version(), _modules.revision
        if self.has_read and wanted == self._loaded_for:
            return
        with self._lock:
            versions = snapshot.versions()
            if not self.has_read or (versions.keys(), wanted[1]) != self._bound_for:
                self._bind(snapshot, versions)
                self._bound_for = versions.keys(), wanted[1]
            for name, places in self._binding.bound:
                if self._versions.get(name) != versions[name]:
                    _binding.load(snapshot, name, places)
            self._versions, self._loaded_for = versions, wanted

    def _bind(self, snapshot: _native.Snapshot, versions: dict[str, int]) -> None:
        self._was_bound.update(name for name, _ in self._binding.bound if self.has_read)
        self._binding = binding = Binding.of(self._roots(), self._holders, snapshot)
        self._versions, self._complaint = {}, None
        for root in self._roots():
            self.wrap_layers(root)
        unused = sorted(versions.keys() - {name for name, _ in binding.bound})
        if gone := self._was_bound.intersection(binding.lacking):
            self._complaint = f"{self.model} no longer has `{min(gone)}`, which the module reads"
        elif binding.lacking and unused:
            name, others = min(binding.lacking), ", ".join(f"`{it}`" for it in unused[:8])
            self._complaint = (
                f"the parameter `{name}` {binding.lacking[name]}, and {self.model} has {others}, "
                "which nothing here uses; build the module as the trainers did, and keep layers "
                "of your own in another around it"
            )


class Local(Storage):
    """A read-only model's table, as one embedding reads it."""

    def __init__(self, serving: Serving, table: ModelTable) -> None:
        initial = serving.model._requests.snapshot().initial(table.name)
        super().__init__(table.name, table.dim, initial)
        self.serving, self.table = serving, table

    def read(self, ids: Ids) -> Floats:
        return self.serving.request(lambda: self.table.pull(ids))

    def initial_rows(self, ids: Ids) -> Floats:
        # The next run of a job can have another seed.
        self.initial = self.serving.model._requests.snapshot().initial(self.name)
        return super().initial_rows(ids)

    def stored_ids(self) -> Ids:
        return self.stored()[0]

    def stored(self) -> tuple[Ids, Floats]:
        self.check_copy(len(self.table))
        return self.serving.request(lambda: joined(self.table.scan(), self.dim), is_strict=False)

    def write(self, ids: Ids, rows: Floats, *, replaces: bool) -> None:
        # The code that builds the model may load the rows that training began with.
        if self.serving.has_read:
            self.serving.expire()
            raise InvalidError(f"{self} is read-only; change a `deepcopy` of the module")


class _Method:
    """Runs a holder's method as a request. A copy of the holder gets the plain method."""

    def __init__(self, serving: Serving, method: Callable[..., Any], *, is_forward: bool) -> None:
        functools.update_wrapper(self, method, updated=())
        self._serving, self._method, self._is_forward = serving, method, is_forward

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        # `torch.compile` leaves the first and the last call as they are, and compiles the method.
        request = self._serving.enter(is_strict=self._is_forward)
        try:
            return self._method(*arguments, **named)
        finally:
            self._serving.leave(request)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._method,)


class _Layer(_Method):
    """A dense layer's `forward`, which is nearly always called within a request."""

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if compiler.is_compiling() or self._serving.model._requests.held():
            return self._method(*arguments, **named)
        return super().__call__(*arguments, **named)


def _has_tensors(module: nn.Module) -> bool:
    return any(True for _ in itertools.chain(module.parameters(), module.buffers()))


def _methods(kind: type) -> set[str]:
    """`forward`, the program's public methods, and those that precede a copy or a conversion."""
    own = (it for it in kind.__mro__ if it.__module__.split(".")[0] not in _LIBRARIES)
    names = {name for it in own for name in vars(it) if not name.startswith("_")}
    is_method = (
        it for it in names if isinstance(inspect.getattr_static(kind, it), types.FunctionType)
    )
    return {
        "forward",
        "train",
        "__getstate__",
        *(it for it in is_method if not hasattr(nn.Module, it)),
    }


def _note_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    for serving in list(_servings.values()) if child is not None else ():
        if child in serving._holders:
            serving.adopt(parent)
        elif child is not None and parent in serving._holders:
            serving.wrap_layers(child)


register_module_module_registration_hook(_note_child)
