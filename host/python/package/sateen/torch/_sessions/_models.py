"""The models that a process trains or evaluates, and which of their tensors the job has."""

import itertools
import warnings
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sateen import _arguments
from sateen._errors import InvalidError
from sateen._job import Job
from sateen.torch._sessions import _mirror, _modules
from sateen.torch._sessions._mirror import Mirror, Role
from sateen.torch._sessions._modules import Place
from sateen.torch._table._weight import Weight

Stored = Mapping[str, tuple[str | None, list[int]]]
"""The job's dense tensors, with the type of each that it does not train, and the shape."""


@dataclass(eq=False)
class _Model:
    root: weakref.ref[nn.Module]
    tables: frozenset[str] = frozenset()
    served: dict[str, Mirror] = field(default_factory=dict)
    """Each holds its parameter, whatever becomes of the module."""
    kept: dict[str, Mirror] = field(default_factory=dict)
    """The other tensors, by their names in the module."""


class Models:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._models: list[_Model] = []
        self._unready: list[Place] = []
        """They have no tensor yet, or one without a shape."""
        self._unkept: dict[str, tuple[Place, Tensor, int]] = {}
        """Tensors of types that the servers lack. That is no loss while they never change."""
        self.unmatched: list[str] = []
        """What the last `follow` did not find among the job's tensors."""
        self._stored: Stored | None = None
        """Fetched only when a tensor is new."""
        self._replaced: set[Mirror] = set()
        self._superseded: weakref.WeakSet[Mirror] = weakref.WeakSet()
        self._trained_by: dict[str, list[weakref.ref[Mirror]]] = {}

    def __iter__(self) -> Iterator[Mirror]:
        return (
            it for model in self._models for it in (*model.served.values(), *model.kept.values())
        )

    @property
    def is_outdated(self) -> bool:
        """Whether a tensor has got a shape, or another one, since the last `follow`."""
        if any(_is_ready(it.holder.get(it.key)) for it in self._unready):
            return True
        return any(
            it.tensor.shape != it.shape for model in self._models for it in model.kept.values()
        )

    def drop_replaced(self, root: nn.Module, name: str, parameter: Tensor) -> None:
        """A layer that takes the place of a trained one begins with its own values."""
        if (old := self._model(root).served.get(name)) and old.tensor is not parameter:
            self._job._native.drop(name)

    def serve(self, root: nn.Module, name: str, parameter: Tensor, optimizer: str) -> Mirror:
        """Makes a parameter the job's dense tensor `name`. A new mirror must be pulled next."""
        _arguments.check_shape(parameter.shape, f"dense tensor `{name}`")
        job, model = self._job, self._model(root)
        place = Place({name: parameter}, name, is_buffer=False)
        if job.is_trainer and not model.served:
            self._stored = None
        if job.is_trainer and self._tensors().get(name, [None])[0]:
            # It was a local parameter so far, in this process or before it began.
            if not any(it.tensor is parameter for it in self):
                _mirror.pull(filter(None, [self._open(name, place, parameter, creates=False)]))
            job._native.drop(name)
        values = _mirror.words(parameter, "float32").reshape(parameter.shape)
        remote = job.dense(name, values, optimizer)._native
        known = (it for it in self if it.role is Role.SERVED and it.tensor is parameter)
        mirror = next((it for it in known if it.name == name), None)
        others = (it for it in self._models if it is not model and it.root() is not None)
        if not mirror and job.is_trainer and any(name in it.served for it in others):
            warnings.warn(
                f"another Optimizer has `{name}` too, so both get the same values; give one "
                "Optimizer all modules, as an `nn.ModuleDict`",
                stacklevel=5,
            )
        if old := model.served.get(name):
            self._superseded.add(old)
        if not mirror:
            mirror = Mirror(name, Role.SERVED, place, remote, "float32")
            if job.is_trainer and job._native.is_sync():
                mirror.offer_gradients()
        model.served[name] = mirror
        self._superseded.discard(mirror)
        return mirror

    def claim(self, mirror: Mirror) -> None:
        """Refuses gradients from two parameters that take turns to train one tensor."""
        trainers = self._trained_by.setdefault(mirror.name, [])
        if not trainers or trainers[-1]() is not mirror:
            if any(it() is mirror for it in trainers):
                raise InvalidError(
                    f"another Optimizer trains a parameter `{mirror.name}` too, and the job has "
                    "one tensor of that name; give one Optimizer all modules, as an `nn.ModuleDict`"
                )
            trainers.append(weakref.ref(mirror))

    def is_replaced(self, mirror: Mirror) -> bool:
        """Whether the module no longer has this served parameter."""
        return mirror in self._replaced or mirror in self._superseded

    def follow(self, roots: Iterable[nn.Module], *, creates: bool) -> list[Mirror]:
        """Mirrors the other tensors of these models, and of earlier ones. Returns new mirrors.

        Unless it `creates` them in the job, it mirrors only those that the job has.
        """
        for root in roots:
            self._model(root)
        self._unready, self.unmatched, self._replaced, self._stored = [], [], set(), None
        seen = {id(it.tensor) for it in self if it.role is Role.SERVED}
        before = set(self)
        for model in self._models:
            if (alive := model.root()) is not None:
                self._follow(model, alive, seen, creates)
        return [it for it in self if it not in before]

    def unused(self) -> set[str]:
        """The job's tensors that no model here has."""
        return self._tensors().keys() - {it.name for it in self}

    def keep_only(self, roots: Iterable[nn.Module]) -> None:
        wanted = set(map(id, roots))
        self._models = [it for it in self._models if it.served or id(it.root()) in wanted]

    def drop_dead(self) -> None:
        self._models = [it for it in self._models if it.root() is not None]

    def forget(self, tensors: Container[int]) -> None:
        """Stops mirroring the tensors that have these `id`s."""
        for mirrors in (it for model in self._models for it in (model.served, model.kept)):
            for name in [name for name, it in mirrors.items() if id(it.tensor) in tensors]:
                del mirrors[name]

    def check_unkept(self) -> None:
        for name, (place, tensor, version) in self._unkept.items():
            if place.holder.get(place.key) is not tensor or tensor._version != version:
                raise InvalidError(
                    f"`{name}` has changed, but the job cannot keep a tensor of {tensor.dtype} and "
                    f"{tensor.layout}; use real numbers, or a buffer with `persistent=False`"
                )

    def _model(self, root: nn.Module) -> _Model:
        if not (model := next((it for it in self._models if it.root() is root), None)):
            self._models.append(model := _Model(weakref.ref(root)))
        return model

    def _tensors(self) -> Stored:
        if self._stored is None:
            self._stored = self._job._native.tensors()
        return self._stored

    def _follow(self, model: _Model, root: nn.Module, seen: set[int], creates: bool) -> None:
        places = dict(_modules.places(root))
        tensors = {name: it.holder[it.key] for name, it in places.items()}
        model.tables = frozenset(it.home.name for it in tensors.values() if type(it) is Weight)
        present = set(map(id, tensors.values()))
        self._replaced.update(it for it in model.served.values() if id(it.tensor) not in present)

        earlier, model.kept = model.kept, {}
        taken = self._names_beside(model, creates)
        for name, place in places.items():
            tensor = tensors[name]
            if type(tensor) is Weight or id(tensor) in seen or name in model.served:
                continue
            if not creates and place.is_buffer and name not in earlier and name not in taken:
                tensor = self._resized(name, place)
            if tensor is None or not _is_ready(tensor):
                self._unready.append(place)
                continue
            seen.add(id(tensor))
            mirror = earlier.get(name)
            if mirror and (mirror.shape == tensor.shape or not creates):
                mirror.place = place
            else:
                numbered = itertools.chain([name], (f"{name}#{it}" for it in itertools.count(2)))
                free = next(it for it in numbered if it not in taken)
                if mirror and (place.is_buffer or self._job.instance == 0):
                    self._job._native.drop(mirror.name)
                    self._stored = None
                mirror = self._open(free, place, tensor, creates=creates)
            if mirror:
                model.kept[name] = mirror

    def _resized(self, name: str, place: Place) -> Tensor | None:
        """A buffer can have grown in training, so it first takes the shape that the job has."""
        tensor, (_, shape) = place.holder[place.key], self._tensors().get(name, (None, None))
        if tensor is not None and not is_lazy(tensor) and shape not in (None, list(tensor.shape)):
            tensor = place.holder[place.key] = tensor.new_zeros(shape or ())
        return tensor

    def _names_beside(self, model: _Model, creates: bool) -> set[str]:
        """Two models on the same tables are one model twice, unless both are trained."""
        others = [it for it in self._models if it is not model and it.root() is not None]
        taken = {name for it in self._models for name in it.tables}
        for other in others:
            if creates or not model.tables or other.tables != model.tables:
                taken.update(it.name for it in (*other.served.values(), *other.kept.values()))
        return taken

    def _open(self, name: str, place: Place, tensor: Tensor, *, creates: bool) -> Mirror | None:
        job, role = self._job, Role.SHARED if place.is_buffer else Role.LOCAL
        if (own := _mirror.element(tensor)) is None:
            if creates and not tensor.is_meta and not tensor.is_inference():
                self._unkept.setdefault(name, (place, tensor, tensor._version))
            return None
        if name not in (stored := self._tensors()) and not creates:
            self.unmatched.append(name)
            return None
        element = (stored[name][0] or "float32") if name in stored else own
        values = _mirror.words(tensor, element)
        try:
            if name in stored and stored[name][0] is None:
                remote = job._native.dense(name, tensor.shape, values, "default")
            else:
                remote = job._native.buffer(name, tensor.shape, element, values)
        except InvalidError:
            # A reader can put a model of its own on the job's tables.
            if job.is_trainer:
                raise
            self.unmatched.append(name)
            return None
        return Mirror(name, role, place, remote, element)


def _is_ready(tensor: Tensor | None) -> bool:
    return tensor is not None and not is_lazy(tensor) and tensor.numel() > 0
