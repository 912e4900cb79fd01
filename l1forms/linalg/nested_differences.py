"""Rows that are differences of several orders on the same positions: a trend and its shape constraints.

Let s_0 = b, and s_j = Δ s_{j-1} / h_j for the spacings h_j of a `DifferenceOperator`, or h_j = 1 beyond them.
Each row is a multiple of one entry of some s_j. Products that go through the s_j have rounding errors
relative to each s_j, whereas those of an assembled matrix are relative to b.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import maximum_bipartite_matching

from l1forms.linalg.basis import Basis
from l1forms.linalg.operator import NullSpace, Operator, build_csr, combine_adjacent, scatter_values
from l1forms.linalg.operators.difference import DifferenceOperator, SplineBasis
from l1forms.linalg.operators.sparse import SparseOperator
from l1forms.linalg.structure_detection import to_canonical_csr
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array, Matrix

MAX_ORDER = 6  # of a row, unless the trend that gives the spacings has a higher order
STENCIL_TOLERANCE = 16 * EPS  # relative, between an entry of a row and that of the matching difference


class NestedDifferences(NamedTuple):
    """Row r is `weights[r]` times entry `indices[r]` of s_j, for j = `orders[r]`."""

    spacings: Array  # row j - 1 is h_j, padded with ones to the length of b
    orders: Array
    indices: Array
    weights: Array

    def gather_rows(self, states: Array) -> Array:
        """Return the rows' values from `states`, whose row j is s_j."""
        return self.weights * states.ravel()[self.orders * states.shape[1] + self.indices]

    def scatter_rows(self, values: Array) -> Array:
        """Return the adjoint of `gather_rows`."""
        max_order, p = self.spacings.shape
        totals = np.bincount(self.orders * p + self.indices, self.weights * values, (max_order + 1) * p)
        return totals.reshape(-1, p)

    def matvec(self, b: Array) -> Array:
        states = np.zeros((len(self.spacings) + 1, len(b)))
        states[0] = b
        for order, h in enumerate(self.spacings, 1):
            states[order, :-1] = np.diff(states[order - 1]) / h[:-1]
        return self.gather_rows(states)

    def rmatvec(self, u: Array) -> Array:
        totals = self.scatter_rows(u)
        for order in range(len(self.spacings), 0, -1):
            totals[order - 1] += combine_adjacent(
                (totals[order] / self.spacings[order - 1])[:-1], np.subtract
            )
        return totals[0]

    def find_implied_zeros(self, zero_mask: Array) -> Array:
        """Return the mask of the rows that are multiples or differences of the rows in `zero_mask`."""
        is_zero = self._replace(weights=np.ones(len(zero_mask))).scatter_rows(zero_mask) > 0
        for lower, higher in pairwise(is_zero):
            higher[:-1] |= lower[:-1] & lower[1:]
        return is_zero[self.orders, self.indices]

    def build_tie_matrix(self) -> Matrix:
        """Return the P for which P b = b in the null space, and P b has exact zeros and ties for any b."""
        p = self.spacings.shape[1]
        is_run_start = np.ones(p, bool)
        is_run_start[self.indices[self.orders == 1] + 1] = False
        run_indices = is_run_start.cumsum() - 1
        rows = np.flatnonzero(~np.isin(run_indices, run_indices[self.indices[self.orders == 0]]))
        return build_csr(np.ones(len(rows)), rows, np.flatnonzero(is_run_start)[run_indices[rows]], (p, p))


def match_nested_differences(A: Matrix, spacings: Sequence[Array]) -> NestedDifferences | None:
    """Return the rows of a CSR array with sorted indices as differences, or None if one is not."""
    p = A.shape[1]
    entry_counts = np.diff(A.indptr)
    orders = entry_counts.astype(np.intp) - 1
    indices = A.indices[A.indptr[:-1]].astype(np.intp)
    if (
        orders.max() > max(len(spacings) + 1, MAX_ORDER)
        or (A.indices[A.indptr[1:] - 1] != indices + orders).any()
    ):
        return None
    padded_spacings = np.ones((max(orders.max(), 1), p))
    for padded, h in zip(padded_spacings, spacings):
        padded[: len(h)] = h
    weights = A.data[A.indptr[1:] - 1]
    for order in np.flatnonzero(np.bincount(orders)[1:]) + 1:
        divisors = [padded_spacings[j, : p - j - 1] for j in range(order)]
        rows = np.flatnonzero(orders == order)
        stencils = DifferenceOperator(p, divisors[:-1], 1 / divisors[-1]).matrix.data.reshape(-1, order + 1)[
            indices[rows]
        ]
        weights[rows] /= stencils[:, -1]
        entries = A.data[np.add.outer(A.indptr[rows], np.arange(order + 1))]
        if (np.abs(weights[rows, None] * stencils / entries - 1) > STENCIL_TOLERANCE).any():
            return None
    return NestedDifferences(padded_spacings, orders, indices, weights)


def get_trend_spacings(operators: Iterable[Operator]) -> Sequence[Array]:
    """Return the spacings of the trend of highest order. Without a trend there are none."""
    return max((D.spacings for D in operators if isinstance(D, DifferenceOperator)), key=len, default=())


def compute_spline_null_space(rows: NestedDifferences, splines: SplineBasis) -> NullSpace:
    """Return the null space of `rows` in the coordinates z of `splines`, without forming differences of b.

    For b = N z, s_j = N_j J_j z, where N_j holds the B-splines of j degrees less. An interval on which s_j
    is 0 has many dependent rows of N_j, which are replaced by the rows of J_j that they force to 0.
    """
    row_count = len(rows.orders)
    identity = sp.eye_array(row_count, format="csc")
    reduced_blocks = []
    expansion_blocks = []  # the rows are expansion @ reduced
    for order in np.flatnonzero(np.bincount(rows.orders)):
        row_indices = np.flatnonzero(rows.orders == order)
        lower_splines, J = splines.factorize_differences(int(order))
        values = to_canonical_csr(lower_splines[rows.indices[row_indices]])
        zero_mask = _find_overdetermined_columns(values)
        is_independent = abs(values) @ (~zero_mask).astype(float) > 0
        scatter = identity[:, row_indices] @ sp.diags_array(rows.weights[row_indices])
        reduced_blocks += [J[zero_mask], values[is_independent][:, ~zero_mask] @ J[~zero_mask]]
        expansion_blocks += [scatter @ values[:, zero_mask], scatter[:, is_independent]]
    reduced = to_canonical_csr(sp.vstack(reduced_blocks))
    size = splines.shape[1]
    if not reduced.shape[0]:
        return NullSpace(
            Basis(sp.eye_array(size, format="csr")),
            False,
            lambda _: np.zeros(row_count),
            lambda _: np.zeros(size),
        )
    expansion = Basis(sp.hstack(expansion_blocks, "csr"))
    null_space = SparseOperator(reduced, has_common_units=True).compute_null_space(
        np.ones(reduced.shape[0], bool)
    )
    return NullSpace(
        null_space.basis,
        null_space.has_independent_rows and reduced.shape[0] == row_count,
        lambda g: expansion.matvec(expansion.factorize_gram().solve(null_space.solve_duals(g))),
        lambda v: null_space.solve_particular(expansion.compute_coordinates(v)),
    )


def _find_overdetermined_columns(values: Matrix) -> Array:
    """Return the mask of the columns in the overdetermined block of the Dulmage-Mendelsohn decomposition.

    By the Schoenberg-Whitney theorem, a matrix of B-spline values has the rank of its sparsity pattern.
    """
    matched_columns = maximum_bipartite_matching(values, "column")
    column_mask = np.zeros(values.shape[1], bool)
    row_mask = matched_columns < 0
    while row_mask.any():
        columns = values[row_mask].indices
        new_mask = scatter_values(~column_mask[columns], columns, len(column_mask))
        column_mask |= new_mask
        row_mask = np.append(new_mask, False)[matched_columns]
    return column_mask
