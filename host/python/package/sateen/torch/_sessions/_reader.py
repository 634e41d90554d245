"""A reader's session, which keeps its dense weights and buffers as new as its rows."""

import itertools
import warnings
import weakref
from collections.abc import Callable

from torch import nn

from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen._job import Job
from sateen._parameters import Table
from sateen.torch import _tensors
from sateen.torch._sessions import _mirror
from sateen.torch._sessions._mirror import Role
from sateen.torch._sessions._session import Read, Session, open_sessions
from sateen.torch._table._storage import Storage
from sateen.torch._table._weight import Weight
from sateen.torch._tensors import Ids


class Reader(Session):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        """Each call of these begins with `refresh`."""
        self._seen: object = None
        self._revision: int | None = None
        self.has_read = False
        self._has_warned = False

    def open(self, storage: Storage, table: Table) -> None:
        super().open(storage, table)
        self.watch_forward(is_on=True)

    def catch_up(self, *, is_early: bool = False) -> None:
        if not is_early and (self._seen != self.structure or self.models.is_outdated):
            self.refresh()

    def read(self, rows: Callable[[], Read]) -> Read:
        read = rows()
        self.has_read = True
        self.watch_forward(is_on=False)
        self.refresh()
        return read

    def write(self, table: Table, ids: Ids, rows: Floats, *, replaces: bool) -> None:
        # An evaluator runs the code with which the trainers build the model.
        if self.has_read:
            raise InvalidError(f"{table}: only a trainer can change rows; change a `deepcopy`")
        table.warm_start(ids, rows)

    def note_gradient(self, weight: Weight) -> None:
        pass

    def pull(self) -> None:
        self.freshness += 1
        self.expire()
        self.refresh()

    def expire(self) -> None:
        """The next `refresh` pulls, whether or not the job has changed."""
        self._revision = None

    def refresh(self) -> None:
        """Pulls the model's tensors, if the job has changed since they were pulled."""
        native, models = self.job._native, self.models
        is_rebuilt = self._seen != self.structure or models.is_outdated
        if not (is_rebuilt or models.unmatched or any(models)):
            return
        revision = native.revision()
        is_stale, new = revision != self._revision, []
        if is_rebuilt or (is_stale and models.unmatched):
            new = self._follow()
        try:
            _mirror.pull(models if is_stale else new)
        except InvalidError:
            # A trainer drops a buffer that has changed its shape, and makes it anew.
            models.forget({id(it.tensor) for it in models if it.role is not Role.SERVED})
            self._follow()
            _mirror.pull(models)
        self._revision = revision

    def _follow(self) -> list[_mirror.Mirror]:
        structure, roots = self.structure, self.roots()
        new = self.models.follow(roots, creates=False)
        for root in filter(self.has_table, roots):
            if _refresh_first not in root._forward_pre_hooks.values():
                root.register_forward_pre_hook(_refresh_first, prepend=True)
            self.watched.add(root)
        self._seen = structure
        if self.models.unmatched and not self._has_warned:
            self._warn_of_other_names(self.models.unused())
        return new

    def _warn_of_other_names(self, unused: set[str]) -> None:
        for own, theirs in itertools.product(self.models.unmatched, sorted(unused)):
            if own.endswith(theirs) or theirs.endswith(own):
                self._has_warned = True
                warnings.warn(
                    f"this model's `{own}` is not the job's `{theirs}` by name and shape, so it "
                    "keeps its own values; build the model as the trainers do",
                    stacklevel=2,
                )
                return


@_tensors.uncompiled
def _refresh_first(module: nn.Module, arguments: object) -> None:
    """A copy of the module has this hook too, but no reader watches it."""
    for session in open_sessions():
        if isinstance(session, Reader) and module in session.watched:
            session.refresh()
