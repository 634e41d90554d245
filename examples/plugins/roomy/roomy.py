"""Chooses the node with the largest share of its memory free."""

import math
from typing import ClassVar

from wit_world import exports
from wit_world.imports import host, types


class Placement(exports.Placement):
    # Each call gets a new object, so the class keeps what `configure` was given.
    avoid: ClassVar[list[str]] = []

    def parameters(self) -> list[types.Parameter]:
        return [types.Parameter("avoid", "Nodes that get no container", types.Value_Texts([]))]

    def configure(self, values: list[types.Value]) -> None:
        (avoid,) = values
        assert isinstance(avoid, types.Value_Texts)
        Placement.avoid = avoid.value

    def place(self, request: host.Request) -> list[types.Verdict]:
        nodes = zip(request.is_named(self.avoid), request.node_memory(), strict=True)
        return [verdict(is_avoided, memory) for is_avoided, memory in nodes]


def verdict(is_avoided: bool, memory: types.Capacity) -> types.Verdict:
    if is_avoided:
        return types.Verdict_Refuse("it is to be avoided")
    return types.Verdict_Score(memory.free / memory.total if math.isfinite(memory.total) else 1.0)
