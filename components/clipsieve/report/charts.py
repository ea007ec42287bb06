"""The geometry of small charts, which the templates draw as inline SVG."""

import math
from dataclasses import dataclass, field

import numpy as np

MARGIN_TOP, MARGIN_RIGHT, MARGIN_BOTTOM, MARGIN_LEFT = 8, 14, 40, 44


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    label: str = ""
    unit: str = ""
    ticks: int = 5  # at most this many gaps between labels; 0 for none

    @staticmethod
    def around(values: np.ndarray, label: str = "", unit: str = "", ticks: int = 5) -> "Axis":
        low, high = float(values.min()), float(values.max())
        room = 0.03 * (high - low) if high - low > 1e-6 * abs(high) else 0.1 * abs(high) or 1
        return Axis(low - room, high + room, label, unit, ticks)

    def share(self, values: np.ndarray) -> np.ndarray:
        """How far along the axis each value lies, from 0 to 1."""
        return (np.asarray(values, dtype=float) - self.low) / (self.high - self.low)

    def round_values(self) -> np.ndarray:
        if not self.ticks:
            return np.empty(0)
        gap = (self.high - self.low) / self.ticks
        power = 10.0 ** math.floor(math.log10(gap))
        step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= gap * (1 - 1e-9))
        return step * np.arange(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)


@dataclass
class Chart:
    """Marks are SVG paths, each with the CSS classes that colour it. Later marks lie on top."""

    title: str
    x: Axis
    y: Axis
    width: int = 500
    height: int = 300
    marks: list[tuple[str, str]] = field(default_factory=list)

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of the area that holds the marks."""
        left = MARGIN_LEFT if self.y.ticks else MARGIN_RIGHT
        bottom = MARGIN_BOTTOM if self.x.label else MARGIN_BOTTOM // 2 if self.x.ticks else MARGIN_TOP
        return left, MARGIN_TOP, self.width - MARGIN_RIGHT, self.height - bottom

    def x_ticks(self) -> list[tuple[float, str]]:
        return [(float(self._across(x).round(1)), f"{x:,g}{self.x.unit}") for x in self.x.round_values()]

    def y_ticks(self) -> list[tuple[float, str]]:
        return [(float(self._down(y).round(1)), f"{y:,g}{self.y.unit}") for y in self.y.round_values()]

    def line(self, x: np.ndarray, y: np.ndarray, series: str) -> None:
        self.marks.append((f"line {series}", "M" + " ".join(self._points(x, y))))

    def dots(self, x: np.ndarray, y: np.ndarray, series: str) -> None:
        # A stroke of no length with round caps is a dot, at a third of the bytes of a <circle>.
        self.marks.append((f"dots {series}", "".join(f"M{point}h0" for point in dict.fromkeys(self._points(x, y)))))

    def histogram(self, edges: np.ndarray, heights: np.ndarray, series: str) -> None:
        outline = self._points(np.repeat(edges, 2), np.pad(np.repeat(heights, 2), 1))
        self.marks.append((f"area {series}", "M" + " ".join(outline)))

    def _points(self, x: np.ndarray, y: np.ndarray) -> list[str]:
        return [f"{across:.1f},{down:.1f}" for across, down in zip(self._across(x), self._down(y), strict=True)]

    def _across(self, x: np.ndarray) -> np.ndarray:
        left, _, right, _ = self.box
        return left + (right - left) * self.x.share(x)

    def _down(self, y: np.ndarray) -> np.ndarray:
        _, top, _, bottom = self.box
        return bottom - (bottom - top) * self.y.share(y)
