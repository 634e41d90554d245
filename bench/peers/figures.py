"""Single figures, as JSON lines."""

import json
from pathlib import Path
from typing import Any

Line = dict[str, Any]


def record(section: str, name: str, value: float, unit: str = "", **notes: object) -> None:
    line = {"section": section, "figure": name, "value": round(value, 3), "unit": unit, **notes}
    print(json.dumps(line), flush=True)


def read(path: Path) -> list[Line]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == round(value) else f"{value:.3g}"


def count(rows: int) -> str:
    return f"{rows / 1e6:g}M" if rows >= 1e6 else f"{rows / 1e3:g}k"
