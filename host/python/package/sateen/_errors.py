"""What Sateen raises."""


class Error(Exception):
    """The base of all of Sateen's errors."""


class InvalidError(Error, ValueError):
    """The call was wrong. It changed nothing, and the program can go on."""


class FailedError(Error):
    """The job has ended or failed, no longer accepts this trainer, or the connection is closed."""


class FullError(Error):
    """A server lacks the memory for a push, so none of it is applied. The trainer can go on."""


class TimedOutError(Error, TimeoutError):
    """There was no answer in time: within the job's `training.timeout`, unless one was given."""


class InDoubtError(Error):
    """A change to the store got no answer, so it may or may not have happened."""


class ConflictError(Error):
    """A change did not fit what the store holds, and was not made."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message, reason)
        self.reason = reason
        """One of `missing`, `exists`, `version`, `children`, `ephemeral-parent` and `fence`."""

    def __str__(self) -> str:
        return str(self.args[0])
