"""What a step costs, as measured while running."""

from typing import NamedTuple

_MEMORY = 0.98
_USUAL_ROWS = 9  # that cost as much as reading the weights does, until measurements say otherwise
_OUTLIER = 1.5


class Line(NamedTuple):
    fixed: float
    per_row: float

    def at(self, rows: float) -> float:
        return self.fixed + self.per_row * rows


class StepCost:
    """Fits a line to the seconds of recent steps by their rows. While these hardly vary, it keeps the usual slope."""

    def __init__(self) -> None:
        self.steps = 0
        self._rows = self._seconds = self._variance = self._covariance = 0.0

    def observe(self, rows: int, seconds: float) -> None:
        if self.steps:  # another process may have had the core, while more rows cannot cost more than in proportion
            seconds = min(seconds, _OUTLIER * self._seconds * max(rows / self._rows, 1))
        self.steps += 1
        weight = max(1 / self.steps, 1 - _MEMORY)
        more = rows - self._rows
        longer = seconds - self._seconds
        self._rows += weight * more
        self._seconds += weight * longer
        self._variance = (1 - weight) * (self._variance + weight * more * more)
        self._covariance = (1 - weight) * (self._covariance + weight * more * longer)

    def line(self) -> Line:
        """Before any measurement, only its proportions mean something."""
        if not self.steps:
            return Line(_USUAL_ROWS, 1)
        usual = self._seconds / (self._rows + _USUAL_ROWS)
        trust = self._variance + 0.25
        slope = min(max((self._covariance + 0.25 * usual) / trust, usual / 10), self._seconds / self._rows)
        return Line(self._seconds - slope * self._rows, slope)
