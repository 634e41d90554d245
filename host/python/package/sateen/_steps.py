"""The end of a trainer's step, in which `sateen.torch` can take part."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from sateen import _native
from sateen._arguments import Floats, Ids

RowGradients: TypeAlias = list[tuple[str, _native.Table, Ids, Floats]]
"""Each with the name of its table. The native step empties the list."""
DenseGradients: TypeAlias = list[tuple[_native.Dense, Floats]]


class Companion(Protocol):
    """It holds a model's gradients, and its copies of what is on the servers."""

    is_mid_step: bool
    """Whether a batch has been run for the step that is open."""
    progress: int
    """It rises with each gradient."""

    def step(self) -> None:
        """Does the work of `Job.step`."""

    def settle(self) -> None:
        """Ends the job's step, if a local optimizer has taken one that the job lacks."""

    def before_read(self) -> None:
        """As `settle`, for a program that has never ended a step itself."""

    def pull(self) -> None:
        """Catches up with the steps that other trainers have taken."""

    def flush(self) -> None:
        """Sends what has changed in the model since the last step."""


class Steps:
    """What a job shares with its tables, tensors and pieces."""

    def __init__(self, native: _native.Job) -> None:
        self.native = native
        self.companion: Companion | None = None
        self.has_pushed = False
        self.has_edited = False
        """Whether the program has assigned or deleted anything since the last step."""
        self.after_next: dict[object, Callable[[], None]] = {}
        """What to do once the open step has ended, by who has asked for it."""

    def before_read(self) -> None:
        if self.companion:
            self.companion.before_read()

    def end(
        self,
        rows: Sequence[RowGradients] = (),
        dense: DenseGradients | None = None,
        edits: Sequence[_native.Edits] = (),
    ) -> None:
        self.native.step(rows, [] if dense is None else dense, edits)
        self.has_pushed = self.has_edited = False
        while self.after_next:
            self.after_next.popitem()[1]()
