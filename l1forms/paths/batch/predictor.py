"""Polynomial extrapolation of a vector x along a line of a grid, with an adaptive degree.

For the positions t_0, t_1, ... of the previous points on the line, latest first, Newton's form is

    P_k(t) = sum_{j <= k} c_j x[t_0, ..., t_j],    c_j = (t - t_0) ... (t - t_{j-1}).

The errors give the next divided differences, as x[t, t_0, ..., t_k] = (x(t) - P_k(t)) / c_{k+1}.
The next prediction has the degree whose error was smallest: 1 after a knot, and a higher one where x is
smooth.
"""

from itertools import accumulate
from operator import mul

import numpy as np

from l1forms.utils.typing import Array

COLLINEARITY_TOLERANCE = 1e-9  # relative, of each lam
DEGREE_PENALTY = 3.0  # on the squared error, for each degree; a high degree amplifies the next knot
MAX_STEP_GROWTH = 2  # after a longer step, relative to the previous one, the degree is at most 1


class Predictor:
    """Call `predict_state` and `append_state` in turn, once for each point."""

    def __init__(self, max_degree: int) -> None:
        self._max_degree = max_degree
        self._lower_triangle = np.tri(max_degree + 1)
        self._error_factors = DEGREE_PENALTY ** np.arange(max_degree + 1)
        self._degree = 0
        self._lams: list[list[float]] = []  # of the points on the current line, latest first
        self._differences = self._predictions = np.zeros((0, 0))
        self._products: list[float] = []  # c_1, c_2, ...

    def predict_state(self, lam: list[float]) -> Array | None:
        """Return the extrapolation to `lam`, or None at the first point."""
        if not self._lams:
            self._lams = [lam]
            return None
        distances = self._compute_distances(lam)
        count = max(len(distances), 1)
        self._lams = [lam, *self._lams[: min(len(distances), self._max_degree)]]
        self._products = list(accumulate(distances, mul))
        weights = self._lower_triangle[:count, :count] * [1.0, *self._products[: count - 1]]
        self._predictions = weights @ self._differences[:count]
        degree = min(self._degree, count - 1)
        if degree > 1 and abs(distances[0]) > MAX_STEP_GROWTH * abs(distances[1] - distances[0]):
            degree = 1
        return self._predictions[degree].copy()

    def append_state(self, state: Array) -> None:
        """Record the solution at the lam of the last prediction."""
        differences = np.empty((1 + len(self._products), len(state)))
        differences[0] = state
        if self._products:
            errors = np.subtract(state, self._predictions, out=differences[1:])
            degree = int((np.vecdot(errors, errors) * self._error_factors[: len(errors)]).argmin())
            errors /= np.array(self._products)[:, None]
            self._degree = max(degree + (degree + 1 == len(errors)), 1)
        del self._lams[self._degree + 2 :]
        self._differences = differences

    def _compute_distances(self, lam: list[float]) -> list[float]:
        """Return t - t_j for the leading points that are on a line with `lam`, and differ from it."""
        latest = self._lams[0]
        if len(lam) > 1 and len(self._lams) > 1 and not _are_collinear(lam, latest, self._lams[1]):
            del self._lams[1:]
        axis = _find_axis(lam, latest)
        distances = [lam[axis] - other[axis] for other in self._lams]
        return distances[: distances.index(0.0)] if 0.0 in distances else distances


def _find_axis(lam: list[float], other: list[float]) -> int:
    """Return the index of the first term whose lam differs, or 0."""
    return next((index for index, value in enumerate(lam) if value != other[index]), 0)


def _are_collinear(lam: list[float], latest: list[float], previous: list[float]) -> bool:
    axis = _find_axis(latest, previous)
    ratio = (lam[axis] - latest[axis]) / (latest[axis] - previous[axis])
    return all(
        abs(b + ratio * (b - c) - a) <= COLLINEARITY_TOLERANCE * (a + b)
        for a, b, c in zip(lam, latest, previous)
    )
