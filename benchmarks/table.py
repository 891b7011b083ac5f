"""The table that the benchmark prints."""

from typing import NamedTuple

HEADING = f"{'':76}{'current':>10}{'other':>10}{'ratio':>8}  the other is"


class Row(NamedTuple):
    title: str
    figure: float
    other_figure: float | None = None
    other_name: str = "the baseline"

    def __str__(self):
        line = f"{self.title:76}{self.figure:10.2f}"
        if self.other_figure is None:
            return line
        ratio = f"{self.figure / self.other_figure:.2f}" if self.other_figure else ""
        return f"{line}{self.other_figure:10.2f}{ratio:>8}  {self.other_name}"
