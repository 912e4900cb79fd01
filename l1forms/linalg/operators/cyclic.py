"""Periodic differences of order two and higher, and their B-spline bases."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.basis import Basis, RunBasis
from l1forms.linalg.operator import NullSpace, Operator, build_particular_solver
from l1forms.linalg.operators.difference import DifferenceOperator, SplineBasis, compute_spline_centers
from l1forms.linalg.operators.sparse import SparseOperator
from l1forms.linalg.spline_face import SplineFace, SplineOperator
from l1forms.utils.typing import Array, Matrix

MAX_EXCHANGE_STEPS = 100


class CyclicOperator(SplineOperator):
    """A `DifferenceOperator` with p rows that wrap around. Row i begins at column i + `shift`.

    Each spacing has p entries. The rows have one linear dependence: D'(1 / weights) = 0.
    """

    def __init__(
        self, p: int, spacings: Sequence[Array], weights: Array | float = 1.0, shift: int = 0
    ) -> None:
        self.order = len(spacings) + 1
        self.shape = (p, p)
        self.spacings = tuple(spacings)
        self.weights = weights
        self.shift = shift

    def unroll_rows(self, first_row: int, row_count: int) -> tuple[DifferenceOperator, Array]:
        """Return `row_count` rows from `first_row` as a non-periodic operator, and its columns in D."""
        p = self.shape[1]
        indices = np.arange(first_row, first_row + row_count + self.order) % p
        spacings = [h[indices[:-j]] for j, h in enumerate(self.spacings, 1)]
        weights = np.broadcast_to(self.weights, p)[indices[:row_count]]
        return DifferenceOperator(len(indices), spacings, weights), (indices + self.shift) % p

    def _build_matrix(self) -> Matrix:
        unrolled, columns = self.unroll_rows(0, self.shape[0])
        return (unrolled.matrix @ _build_scatter_matrix(columns, self.shape[1]).T).sorted_indices()

    def scale_rows(self, weights: Array) -> Operator:
        return CyclicOperator(self.shape[1], self.spacings, self.weights * weights, self.shift)

    def matvec(self, b: Array) -> Array:
        b = np.roll(b, -self.shift)
        for h in self.spacings:
            b = np.diff(b, append=b[0]) / h
        return self.weights * np.diff(b, append=b[0])

    def _solve_duals_without_jumps(self, knots: Array, g: Array, knot_duals: Array) -> Array:
        """Return a u with D'u = g by cumulative sums, for at most one knot.

        The constant of each sum makes the next one periodic. The last constant gives a single knot its dual
        or, with no knot, minimizes max |u|.
        """
        v = np.roll(g, -self.shift)
        for h in [np.ones(len(g)), *self.spacings]:
            sums = np.cumsum(h * (v - np.average(v, weights=h)))
            positions = np.cumsum(h)
            v = positions * (sums[-1] / positions[-1]) - sums
        weights = np.broadcast_to(self.weights, len(g))
        if len(knots):
            return (v - v[knots] + weights[knots] * knot_duals) / weights
        return self.minimize_duals(v / weights)

    def minimize_duals(self, u: Array) -> Array:
        """Return the u + c / weights of minimum max norm, by exchanging the two rows that determine c."""
        weights = np.broadcast_to(self.weights, len(u))
        abs_weights = np.abs(weights)
        v = u * weights
        lam = 0.0
        for _ in range(MAX_EXCHANGE_STEPS):
            upper_row = np.argmax(v - lam * abs_weights)
            lower_row = np.argmin(v + lam * abs_weights)
            next_lam = (v[upper_row] - v[lower_row]) / (abs_weights[upper_row] + abs_weights[lower_row])
            if next_lam <= lam:
                break
            lam = next_lam
        # The row of smaller weight determines c more accurately.
        if abs_weights[upper_row] <= abs_weights[lower_row]:
            return (v - v[upper_row] + lam * abs_weights[upper_row]) / weights
        return (v - v[lower_row] - lam * abs_weights[lower_row]) / weights

    def _build_face(self, knots: Array) -> SplineFace:
        p = self.shape[1]
        if len(knots) < 2:  # the jumps sum to zero, so a single knot has none
            solve_duals = partial(self._solve_duals_without_jumps, knots)
            sensitivity = SplineBasis(self.unroll_rows(0, p)[0], knots[:0]).estimate_dual_sensitivity
            return SplineFace(self, knots, RunBasis(np.zeros(1, int), p), None, solve_duals, sensitivity)
        splines = PeriodicSplineBasis(self, knots)
        return SplineFace(
            self, knots, splines, splines.jumps, splines.solve_duals, lambda: splines.dual_sensitivity
        )

    def compute_null_space(self, active_mask: Array) -> NullSpace:
        p = self.shape[1]
        face = self.get_face(active_mask)
        knot_count = len(face.knots)

        def select_pivots() -> tuple[Array, Array]:
            rows = np.flatnonzero(active_mask)
            if knot_count < 2:
                return rows[: p - 1], np.arange(1, p)
            centers = compute_spline_centers(_extend_knots(face.knots, self.order - 2, p), self.order)
            return rows, np.delete(np.arange(p), (centers + self.shift) % p)

        def solve_duals(g: Array) -> Array:
            return face.solve_duals(g, np.zeros(knot_count))

        return NullSpace(
            face.basis, knot_count > 0, solve_duals, build_particular_solver(self, select_pivots)
        )


class PeriodicSplineBasis(Basis):
    """One B-spline for each of two or more knots: non-periodic B-splines, summed modulo p."""

    def __init__(self, D: CyclicOperator, knots: Array) -> None:
        p = D.shape[1]
        knot_count = len(knots)
        unrolled_knots = _extend_knots(knots, D.order, p) - knots[0]
        unrolled, columns = D.unroll_rows(knots[0], unrolled_knots[-1] + 1)
        splines = SplineBasis(unrolled, unrolled_knots)
        interior = slice(D.order, D.order + knot_count)
        super().__init__(_build_scatter_matrix(columns, p) @ splines.matrix[:, interior])
        knot_indices = np.arange(len(unrolled_knots)) % knot_count
        jumps = _build_scatter_matrix(knot_indices, knot_count) @ splines.jumps.matrix[:, interior]
        self.jumps = SparseOperator(jumps.sorted_indices())
        self._operator = D
        self._knots = knots
        first_row = unrolled_knots[D.order // 2]
        sensitivity = splines.estimate_dual_sensitivity()[first_row : first_row + p]
        self.dual_sensitivity = np.roll(sensitivity, knots[0] + first_row)

    @cached_property
    def _padded_splines(self) -> tuple[SplineBasis, Array, int]:
        """The non-periodic splines on one padded period, their columns in D, and the period's first row.

        At each cumulative sum, the boundary affects one more run per degree. The padding covers those runs.
        """
        D = self._operator
        padding = D.order * (D.order - 1) // 2 + 1
        unrolled_knots = _extend_knots(self._knots, 2 * padding + 1, D.shape[1]) - self._knots[0]
        unrolled, columns = D.unroll_rows(self._knots[0], unrolled_knots[-1] + 1)
        return SplineBasis(unrolled, unrolled_knots), columns, unrolled_knots[padding]

    def solve_duals(self, g: Array, knot_duals: Array) -> Array:
        """Return the u with D'u = g and u = `knot_duals` at the knots."""
        splines, columns, first_row = self._padded_splines
        unrolled_duals = splines.solve_duals(g[columns], np.resize(knot_duals, splines.jumps.shape[0]))
        return np.roll(unrolled_duals[first_row : first_row + len(g)], self._knots[0] + first_row)


def _extend_knots(knots: Array, extra_count: int, period: int) -> Array:
    """Return `knots`, followed by the next `extra_count` knots of their periodic extension."""
    period_indices, knot_indices = np.divmod(np.arange(len(knots) + extra_count), len(knots))
    return knots[knot_indices] + period * period_indices


def _build_scatter_matrix(targets: Array, row_count: int) -> Matrix:
    """Return the matrix that adds entry i of a vector to entry `targets[i]` of the result."""
    sources = np.arange(len(targets))
    return sp.csr_array((np.ones(len(targets)), (targets, sources)), shape=(row_count, len(targets)))
