"""Prefers the node with the fewest peers. `wit_world/imports` shows what else a policy can see."""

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
        """A verdict for each node that has room. The highest score wins."""
        nodes = zip(request.is_named(self.avoid), request.node_peers(), strict=True)
        refusal = types.Verdict_Refuse("it is to be avoided")
        return [refusal if avoided else types.Verdict_Score(-float(n)) for avoided, n in nodes]
