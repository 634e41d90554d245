"""Draws throughput against table size. Usage: plot.py RESULTS SVG"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import figures

WIDTH, HEIGHT = 640, 340
LEFT, RIGHT, TOP, BOTTOM = 64, 560, 40, 285
# Middle tones on no background, so that one image suits light and dark pages.
INK = "#7d8590"
SERIES = {"sparse-zipf": ("Zipf", "#2f81f7"), "sparse-uniform": ("Uniform", "#d9730d")}
MOST_TICKS = 6

Points = dict[int, float]


def text(x: float, y: float, words: str, anchor: str = "middle", fill: str = INK) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{fill}">{words}</text>'


def ticks(most: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10(most / MOST_TICKS))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n * MOST_TICKS >= most)
    return [step * n for n in range(math.ceil(most / step) + 1)]


def draw(series: dict[str, Points]) -> Iterator[str]:
    sizes = sorted({rows for points in series.values() for rows in points})
    rates = ticks(max(rate for points in series.values() for rate in points.values()))

    def x(rows: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(rows / sizes[0]) / math.log(sizes[-1] / sizes[0])

    def y(rate: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * rate / rates[-1]

    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="14">'
    )
    yield "<title>Sparse steps a second against the rows in the table</title>"
    yield text(12, TOP - 20, "Steps a second", "start")
    yield text((LEFT + RIGHT) / 2, HEIGHT - 10, "Rows in the table")
    for rate in rates:
        yield f'<path d="M{LEFT} {y(rate):.1f}H{RIGHT}" stroke="{INK}" stroke-opacity="0.35"/>'
        yield text(LEFT - 10, y(rate) + 5, figures.number(rate), "end")
    for rows in sizes:
        yield text(x(rows), BOTTOM + 22, figures.count(rows))
    for name, points in series.items():
        label, color = SERIES[name]
        places = [(round(x(rows), 1), round(y(rate), 1)) for rows, rate in sorted(points.items())]
        path = " ".join(f"{across},{down}" for across, down in places)
        yield f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="2.5"/>'
        for across, down in places:
            yield f'<circle cx="{across}" cy="{down}" r="4" fill="{color}"/>'
        yield text(places[-1][0] + 12, places[-1][1] + 5, label, "start", color)
    yield "</svg>"


def main(results: Path, svg: Path) -> None:
    series: dict[str, Points] = {}
    for line in figures.read(results):
        if "series" in line:
            series.setdefault(line["series"], {})[line["rows"]] = line["value"]
    if not series:
        sys.exit(f"{results} has no figures by table size")
    svg.write_text("\n".join(draw(series)) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
