"""Aborts the job after too many failures. `wit_world/imports` shows what else a handler can do."""

from typing import ClassVar

from wit_world import exports
from wit_world.imports import host, types


class Handler(exports.Handler):
    # Each call gets a new object, so the class keeps what `configure` was given.
    limit: ClassVar[int] = 0

    def parameters(self) -> list[types.Parameter]:
        return [types.Parameter("limit", "Failures that end the job", types.Value_Integer(10))]

    def configure(self, values: list[types.Value]) -> None:
        (limit,) = values
        assert isinstance(limit, types.Value_Integer)
        Handler.limit = limit.value

    def handle(self, event: types.Event, time: int, job: host.Job, state: bytes) -> bytes:
        """The host keeps `state` from one event to the next. Here, it counts the failures."""
        count = int(state or b"0")
        if isinstance(event, types.Event_ContainerStopped) and event.value.failed:
            count += 1
            host.log(f"failure {count}: {event.value.container.group} {event.value.how}")
            if count >= self.limit:
                job.abort("too many containers have failed")
        return str(count).encode()
