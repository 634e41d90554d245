"""Brings a trainer that joins a trained model to where the job is, before its first step."""

import warnings

from sateen.torch._sessions import _mirror, _optimizers
from sateen.torch._sessions._memory import Memory
from sateen.torch._sessions._mirror import Mirror, Role
from sateen.torch._sessions._session import Session


class Restart:
    """The program builds its model as for a new job, and never says when it has done so.

    So this looks again whenever there is a new module, optimizer or scheduler. The job's values win
    over all that the program does while it builds, such as an initialization.
    """

    def __init__(self, session: Session, memory: Memory) -> None:
        self._session, self._memory = session, memory
        self._seen: object = None
        self._checked_with: int | None = None
        """The optimizers' revision when the tensors were last compared with the job's."""
        memory.recall()

    def catch_up(self, *, is_early: bool) -> None:
        session, memory = self._session, self._memory
        if self._seen == session.structure and not session.models.is_outdated:
            return
        structure = session.structure
        matches = (
            [] if is_early else memory.matches({it: session.owns(it) for it in _optimizers.known})
        )
        for optimizer, _ in matches:
            session.optimizers.setdefault(optimizer, session.owns(optimizer))
        if not is_early and self._checked_with != _optimizers.revision:
            self.undo_changes()
            self._checked_with = _optimizers.revision
        self._take(session.models.follow(session.roots(), creates=False))
        for optimizer, entry in matches:
            memory.restore(optimizer, entry)
        self._seen = None if is_early else structure

    def undo_changes(self) -> None:
        changed = [it.mirror for it in _mirror.changes(self._session.models)]
        if served := [it.name for it in changed if it.role is Role.SERVED]:
            warnings.warn(
                f"`{served[0]}` was changed before this trainer's first step, but the job has "
                "trained it already, and its values win; a change after a step holds",
                stacklevel=2,
            )
        self._take(changed)

    def _take(self, mirrors: list[Mirror]) -> None:
        _mirror.pull(mirrors)
        self._memory.restore_tensors(mirrors)
