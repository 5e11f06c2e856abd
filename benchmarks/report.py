"""Rows of figures, and the Markdown table that shows them."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """`target` is the least speed-up that is aimed for, so "at most 3x the time" is 1 / 3.

    A unit that ends in "/s" is a rate, of which more is better. Of any other, less is.
    """

    what: str
    baseline: float
    ours: float
    unit: str
    target: float | None = None

    @property
    def speed_up(self) -> float:
        return self.ours / self.baseline if self.unit.endswith("/s") else self.baseline / self.ours

    @property
    def met(self) -> bool:
        return self.target is None or self.speed_up >= self.target


def table(rows: Iterable[Row]) -> str:
    lines = ["| what | baseline | mstar | ratio | target |", "|---|---:|---:|---|---|"]
    for row in rows:
        figures = [f"{_rounded(figure)} {row.unit}" for figure in (row.baseline, row.ours)]
        target = "" if row.target is None else f"{_ratio(row.target)}: {'met' if row.met else '**missed**'}"
        lines.append(f"| {' | '.join([row.what, *figures, _ratio(row.speed_up), target])} |")
    return "\n".join(lines)


def main(run: Callable[[str], list[Row]], description: str | None) -> None:
    """The command line of one benchmark."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda", "xpu"], default="cpu")
    print(table(run(parser.parse_args().device)))


def _rounded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def _ratio(speed_up: float) -> str:
    return f"{_rounded(speed_up)}x better" if speed_up >= 1 else f"{_rounded(1 / speed_up)}x the cost"
