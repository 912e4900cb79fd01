"""Differences of order two and higher, as in trend filtering, and their discrete B-spline bases."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from numpy.lib.stride_tricks import sliding_window_view

from l1forms.linalg.basis import Basis
from l1forms.linalg.factorization import Factorization, factorize_banded, replace_zeros
from l1forms.linalg.operator import (
    NullSpace,
    Operator,
    build_csr,
    build_particular_solver,
    combine_adjacent,
    get_entries,
)
from l1forms.linalg.spline_face import SplineFace, SplineOperator
from l1forms.utils.typing import Array, Matrix

# A spline's value is a difference of cumulative sums, so its rounding error is at least this times EPS.
MIN_SPLINE_MAGNITUDE = 0.25
MIN_COMPILED_LENGTH = 20_000  # of a spline with knots, whose solver has already loaded numba


class DifferenceOperator(SplineOperator):
    """D = diag(weights) Δ diag(1/h_{k-1}) Δ ... diag(1/h_1) Δ, where Δ is the first difference.

    `spacings` lists the positive vectors h_j, of length p - j. For evenly spaced positions they are all ones.
    """

    def __init__(self, p: int, spacings: Sequence[Array], weights: Array | float = 1.0) -> None:
        self.order = len(spacings) + 1
        self.shape = (p - self.order, p)
        self.spacings = tuple(spacings)
        self.weights = weights

    def _build_matrix(self) -> Matrix:
        q, p = self.shape
        stencils = np.ones((1, p))  # one column for each row of D
        for row_scales in [*(1 / h for h in self.spacings), self.weights]:
            differences = np.zeros((len(stencils) + 1, stencils.shape[1] - 1))
            differences[1:] = stencils[:, 1:]
            differences[:-1] -= stencils[:, :-1]
            stencils = differences * row_scales
        return _build_stencil_matrix(stencils, np.arange(q), p)

    def scale_rows(self, weights: Array) -> Operator:
        return DifferenceOperator(self.shape[1], self.spacings, self.weights * weights)

    def matvec(self, b: Array) -> Array:
        for h in self.spacings:
            b = (b[1:] - b[:-1]) / h
        return self.weights * (b[1:] - b[:-1])

    def rmatvec(self, u: Array) -> Array:
        u = self.weights * u
        for h in reversed(self.spacings):
            u = combine_adjacent(u, np.subtract) / h
        return combine_adjacent(u, np.subtract)

    def abs_matvec(self, b: Array) -> Array:
        """The signs in each stencil alternate, so |D| is the product of its factors' absolute values."""
        for h in self.spacings:
            b = (b[1:] + b[:-1]) / h
        return np.abs(self.weights) * (b[1:] + b[:-1])

    def abs_rmatvec(self, u: Array) -> Array:
        u = np.abs(self.weights) * u
        for h in reversed(self.spacings):
            u = combine_adjacent(u, np.add) / h
        return combine_adjacent(u, np.add)

    def _build_face(self, knots: Array) -> SplineFace:
        splines = SplineBasis(self, knots)
        sensitivity = splines.estimate_dual_sensitivity
        return SplineFace(self, knots, splines, splines.jumps, splines.solve_duals, sensitivity)

    def compute_null_space(self, active_mask: Array) -> NullSpace:
        q, p = self.shape
        face = self.get_face(active_mask)

        def select_pivots() -> tuple[Array, Array]:
            padded_knots = np.concatenate(
                [np.arange(1 - self.order, 0), face.knots, q + np.arange(self.order - 1)]
            )
            centers = compute_spline_centers(padded_knots, self.order)
            return np.flatnonzero(active_mask), np.delete(np.arange(p), centers)

        def solve_duals(g: Array) -> Array:
            return face.solve_duals(g, np.zeros(len(face.knots)))

        return NullSpace(face.basis, True, solve_duals, build_particular_solver(self, select_pivots))


def compute_spline_centers(padded_knots: Array, order: int) -> Array:
    """Return the column at the center of each B-spline: the mean of `order` - 1 consecutive knots, shifted.

    By the Schoenberg-Whitney condition, the active rows of D are nonsingular without these columns.
    """
    knot_sums = np.convolve(padded_knots, np.ones(order - 1, int), "valid")
    return (knot_sums + order * (order - 1) // 2) // (order - 1)


class SplineBasis(Basis):
    """Discrete B-splines, which are local, non-negative and well-conditioned for any knot spacing.

    Those of degree 0 are the indicators of the runs between knots. If F_i is the cumulative sum of h times
    spline i, normalized to end at 1, the splines of the next degree are F_{i-1} - F_i.
    """

    _values: Array  # on run s, row a contains spline s + a
    _run_starts: Array
    _run_lengths: Array
    _integrals: list[Array]  # the normalizers of the cumulative sums, from the highest degree down

    def __init__(self, D: DifferenceOperator, knots: Array) -> None:
        q, p = D.shape
        self.shape = (p, len(knots) + D.order)
        self._operator = D
        self._knots = knots
        if not D.spacings:
            self._run_starts = np.append(0, knots + 1)
            self._run_lengths = np.diff(knots, prepend=-1, append=q)
            self._values = np.broadcast_to(1.0, (1, p))
            self._integrals = []
            return
        lower_basis = SplineBasis(DifferenceOperator(p - 1, D.spacings[1:], D.weights), knots)
        normalized_sums, integrals = lower_basis._integrate_splines(D.spacings[0])
        self._lower_basis = lower_basis
        self._integrals = [integrals, *lower_basis._integrals]
        self._values = np.empty((D.order, p))
        self._values[:, 0] = np.arange(D.order) == 0
        np.subtract(1.0, normalized_sums[0], out=self._values[0, 1:])
        np.subtract(normalized_sums[:-1], normalized_sums[1:], out=self._values[1:-1, 1:])
        self._values[-1, 1:] = normalized_sums[-1]
        self._run_starts = lower_basis._run_starts + 1
        self._run_starts[0] = 0
        self._run_lengths = lower_basis._run_lengths.copy()
        self._run_lengths[0] += 1

    def _integrate_splines(self, spacing: Array) -> tuple[Array, Array]:
        """Return each F_i, which rises from exactly 0 to exactly 1, and its normalizer."""
        starts = self._run_starts
        lengths = self._run_lengths
        run_count = len(starts)
        increments = self._values * spacing
        first_increments = increments[:, starts]
        # Reset the cumulative sum to about 0 at each run, so that rounding errors do not accumulate.
        increments[:, starts[1:]] -= np.add.reduceat(increments, starts, axis=1)[:, :-1]
        sums = self._accumulate_rows(increments)
        run_offsets = sums[:, starts] - first_increments
        run_sums = sums[:, starts + lengths - 1] - run_offsets
        integrals = np.zeros(run_count + len(sums) - 1)
        for a in reversed(range(len(sums))):
            sums[a] += np.repeat(integrals[a : a + run_count] - run_offsets[a], lengths)
            integrals[a : a + run_count] += run_sums[a]
        for a, row in enumerate(sums):
            row /= np.repeat(integrals[a : a + run_count], lengths)
        return sums, integrals

    def _accumulate_rows(self, rows: Array) -> Array:
        """Replace each of `rows` by its cumulative sum, and return `rows`."""
        if rows.shape[1] < MIN_COMPILED_LENGTH or not len(self._knots):
            return rows.cumsum(axis=1, out=rows)
        from l1forms.linalg.operators.difference_kernels import accumulate_rows

        accumulate_rows(rows)
        return rows

    def solve_duals(self, g: Array, knot_duals: Array) -> Array:
        """Return the u with D'u = g and u = `knot_duals` at the knots, provided that N'g = J' knot_duals.

        Each cumulative sum satisfies the same condition for the splines of the next lower degree. Its local
        deviation from that condition is rounding error, and is subtracted before the next sum.
        """
        D = self._operator
        sums = self._accumulate_rows(-g[None])[0]
        if not D.spacings:
            run_ends = self._run_starts + self._run_lengths - 1
            errors = sums[run_ends] - np.append(self.jumps.weights * knot_duals, 0.0)
            slopes = np.diff(errors, prepend=0.0) / self._run_lengths
            drift = self.matvec(run_ends.astype(float))
            drift -= np.arange(len(sums), dtype=float)
            drift *= self.matvec(-slopes)
            drift += self.matvec(errors)
            sums -= drift
            duals = sums[:-1]
            duals /= D.weights
            duals[self._knots] = knot_duals
            return duals
        h = D.spacings[0]
        sums = sums[:-1]
        lower_basis = self._lower_basis
        errors = lower_basis.rmatvec(h * sums) - lower_basis.jumps.rmatvec(knot_duals)
        sums -= lower_basis.matvec(errors / self._integrals[0])
        sums *= h
        return lower_basis.solve_duals(sums, knot_duals)

    def estimate_dual_sensitivity(self) -> Array:
        """Return, for each row, its distance to the nearest knot times the local widths of the splines."""
        row_count = self._operator.shape[0]
        ends = np.concatenate([[-1], self._knots, [row_count]])
        lengths = np.diff(ends)
        widths = np.ones(len(lengths))
        for integrals in self._integrals:
            widths *= sliding_window_view(integrals, len(lengths)).max(axis=0)
        offsets = np.arange(row_count + 1) - np.repeat(ends[:-1], lengths)
        distances = np.minimum(offsets, np.repeat(lengths, lengths) - offsets)
        return (distances * np.repeat(widths, lengths))[:-1] / np.abs(self._operator.weights)

    @cached_property
    def matrix(self) -> Matrix:  # type: ignore[override]
        run_indices = np.repeat(np.arange(len(self._run_lengths)), self._run_lengths)
        return _build_stencil_matrix(self._values, run_indices, self.shape[1])

    @cached_property
    def jumps(self) -> DifferenceOperator:
        """J: the rows of D N at the knots, computed without the cancellation in that product."""
        weights = np.broadcast_to(self._operator.weights, self._operator.shape[0])
        return DifferenceOperator(self.shape[1], self._integrals, weights[self._knots])

    def factorize_differences(self, order: int) -> tuple[Matrix, Matrix]:
        """Return (M, J) such that M J z is the unweighted divided difference of N z of this `order`.

        M holds the B-splines of `order` degrees less, or the indicators of the knots at the order of D.
        """
        size = self.shape[1]
        if order == 0:
            return self._build_supported_matrix(), sp.eye_array(size, format="csr")
        if order >= self._operator.order:
            assert order == self._operator.order or not len(self._knots)
            indicators = sp.eye_array(self._operator.shape[0], format="csr")[:, self._knots]
            return indicators, DifferenceOperator(size, self._integrals).matrix
        lower_basis = self
        for _ in range(order):
            lower_basis = lower_basis._lower_basis
        J = DifferenceOperator(size, self._integrals[: order - 1], 1 / self._integrals[order - 1])
        return lower_basis._build_supported_matrix(), J.matrix

    def _build_supported_matrix(self) -> Matrix:
        """Return N without the rounding errors that lie outside each spline's support."""
        order = self._operator.order
        knots = np.concatenate(
            [np.arange(-order, 0), self._knots, self._operator.shape[0] + np.arange(order)]
        )
        values, rows, columns = get_entries(self.matrix)
        is_supported = (knots[columns] + order <= rows) & (rows <= knots[columns + order])
        return build_csr(values[is_supported], rows[is_supported], columns[is_supported], self.shape)

    def matvec(self, z: Array) -> Array:
        run_count = len(self._run_lengths)
        if len(self._values) == 1:
            return z.repeat(self._run_lengths)
        windows = np.array([z[a : a + run_count] for a in range(len(self._values))])
        return np.einsum("ij,ij->j", self._values, windows.repeat(self._run_lengths, axis=1))

    def rmatvec(self, v: Array) -> Array:
        return self._sum_by_spline(v[None] if len(self._values) == 1 else self._values * v)

    def abs_rmatvec(self, v: Array) -> Array:
        """Return |N|'v, with each stored entry of N raised to at least `MIN_SPLINE_MAGNITUDE`."""
        products = self._values.clip(MIN_SPLINE_MAGNITUDE, np.inf)
        products *= v
        return self._sum_by_spline(products)

    def _compute_gram_bands(self, weights: Array | None) -> list[Array]:
        """Return the diagonal and the subdiagonals of N' diag(weights) N."""
        values = self._values
        order = len(values)
        weighted = values if weights is None else values * weights
        return [self._sum_by_spline(weighted[: order - offset] * values[offset:]) for offset in range(order)]

    def _compute_gram_diagonal(self, weights: Array) -> Array:
        return self._sum_by_spline(self._values**2 * weights)

    def compute_gram(self, weights: Array | None) -> Matrix:
        bands = self._compute_gram_bands(weights)
        size = self.shape[1]
        offsets = range(1 - len(bands), len(bands))
        rows = np.concatenate([np.arange(max(-offset, 0), size - max(offset, 0)) for offset in offsets])
        columns = rows + np.repeat(offsets, size - np.abs(offsets))
        return build_csr(np.concatenate(bands[:0:-1] + bands), rows, columns, (size, size))

    def _build_factorization(self, weights: Array | None) -> Factorization:
        """The Gram matrix is banded. Zero weights can make it singular."""
        bands = np.zeros((len(self._values), self.shape[1]), order="F")
        for row, band in zip(bands, self._compute_gram_bands(weights)):
            row[: len(band)] = band
        if weights is None or weights.all():
            squared_scales = bands[0].copy()
        else:
            squared_scales = self._compute_gram_diagonal(replace_zeros(weights))
        return factorize_banded(bands, squared_scales)

    def _sum_by_spline(self, products: Array) -> Array:
        """Return the sum of each spline's entries of `products`, which has the layout of `_values`."""
        run_count = len(self._run_starts)
        totals = np.zeros(run_count + len(products) - 1)
        for a, run_sums in enumerate(np.add.reduceat(products, self._run_starts, axis=1)):
            totals[a : a + run_count] += run_sums
        return totals


def _build_stencil_matrix(stencils: Array, first_columns: Array, column_count: int) -> Matrix:
    """Return the CSR array whose row i contains `stencils[:, i]`, starting at column `first_columns[i]`."""
    width, row_count = stencils.shape
    indices = np.empty((row_count, width), np.intp)
    for offset in range(width):
        indices[:, offset] = first_columns + offset
    indptr = width * np.arange(row_count + 1)
    return sp.csr_array((stencils.T.ravel(), indices.ravel(), indptr), shape=(row_count, column_count))
