"""Train on a Sateen job's servers, and serve the model. `sateen.torch` has the PyTorch modules."""

from sateen import ops
from sateen._connecting import connect
from sateen._coordination import Announcement, Candidacy, Endpoint, Fence, Leader, Lock, Watch
from sateen._errors import (
    ConflictError,
    Error,
    FailedError,
    FullError,
    InDoubtError,
    InvalidError,
    TimedOutError,
)
from sateen._events import Event, Events, LogLevels, Message, Resized, SecretChanged, Stop
from sateen._job import Job
from sateen._native import VERSION as _VERSION
from sateen._parameters import Dense, Prefetch, Table
from sateen._pieces import Pieces
from sateen._plugins._optimizer import optimizer
from sateen._serving._model import Model, follow, open
from sateen._serving._parameters import ModelDense, ModelTable
from sateen._starting import start
from sateen._store import Entry, Store

__version__ = _VERSION
__all__ = [
    "Announcement",
    "Candidacy",
    "ConflictError",
    "Dense",
    "Endpoint",
    "Entry",
    "Error",
    "Event",
    "Events",
    "FailedError",
    "Fence",
    "FullError",
    "InDoubtError",
    "InvalidError",
    "Job",
    "Leader",
    "Lock",
    "LogLevels",
    "Message",
    "Model",
    "ModelDense",
    "ModelTable",
    "Pieces",
    "Prefetch",
    "Resized",
    "SecretChanged",
    "Stop",
    "Store",
    "Table",
    "TimedOutError",
    "Watch",
    "connect",
    "follow",
    "open",
    "ops",
    "optimizer",
    "start",
]
