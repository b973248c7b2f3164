"""The geometry of a plot. The page's template draws it as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

TICKS = 4  # about as many labels as a phone has room for
PREFIXES = " kMGTPEZ"

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: list[float]  # the first and the last are its ends

    @classmethod
    def around(cls, label: str, values: Sequence[float]) -> Self:
        """Steps of 1, 2 or 5 times a power of ten."""
        low, high = min(values), max(values)
        rough = (high - low or abs(high) or 1) / TICKS
        power = 10 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        return cls(label, [step * count for count in range(math.floor(low / step), math.floor(high / step) + 2)])

    def place(self, value: float) -> float:
        """From 0 at the first tick to 1 at the last."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    series: dict[str, list[Points]]  # for each name, runs of points that are joined by a line

    @classmethod
    def of(cls, title: str, x_label: str, y_label: str, series: dict[str, list[Points]]) -> Self:
        xs, ys = zip(*(point for lines in series.values() for line in lines for point in line))
        return cls(title, Axis.around(x_label, [0, *xs]), Axis.around(y_label, ys), series)


def brief(number: float, digits: int = 3) -> str:
    """1234567 -> 1.23M"""
    number = float(f"{number:.{digits}g}")
    thousands = min(int(math.log10(max(abs(number), 1))) // 3, len(PREFIXES) - 1)
    return f"{number / 1000**thousands:g}{PREFIXES[thousands]}".strip()
