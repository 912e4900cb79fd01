"""Linear constraints lower <= A b <= upper.

The active-set refinement treats a row at its bound like a penalty row at zero, so `Constraints` has the
methods of `StructuredPenalty` that concern duals and slacks, with each row as a group. `bound_side` takes the
role of the subgradient: 1 at the upper bound, -1 at the lower bound, and 0 for an equality. A dual is
feasible if dual * bound_side >= 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from l1forms.errors import InputError
from l1forms.linalg.operator import Operator
from l1forms.linalg.structure_detection import detect_operator, to_canonical_csr
from l1forms.utils.typing import Array, Matrix


class RowConstraint(NamedTuple):
    """A CVXPY constraint on some `rows` of a block. Their signed duals are `sign` times its dual value."""

    rows: Array | slice
    sign: int
    constraint: Any


@dataclass(frozen=True, eq=False)
class Constraints:
    """lower <= `operator` @ b <= upper. A bound may be infinite.

    The last `fixed_row_count` rows are equalities that repeat the penalties' rows of infinite weight, in the
    order of the terms.
    """

    operator: Operator
    lower: Array
    upper: Array
    fixed_row_count: int = 0

    is_curved = False

    @cached_property
    def is_homogeneous(self) -> bool:
        """Whether every finite bound is 0."""
        bounds = np.concatenate([self.lower, self.upper])
        return not bounds[np.isfinite(bounds)].any()

    @property
    def contains_zero(self) -> bool:
        """Whether b = 0 is feasible."""
        return bool(self.lower.max() <= 0 <= self.upper.min())

    @property
    def user_row_count(self) -> int:
        """The number of leading rows that come from the `constraints` argument."""
        return len(self.lower) - self.fixed_row_count

    def get_user_block(self) -> tuple[Matrix, Array, Array]:
        """Return (A, lower, upper) for the rows that come from the `constraints` argument."""
        rows = slice(self.user_row_count)
        return self.operator.matrix[rows], self.lower[rows], self.upper[rows]

    def build_constraints(self, v: Any) -> list[RowConstraint]:
        """Return the equalities, the upper bounds and the lower bounds on the CVXPY expression `v` = A b."""
        equality_mask = self.lower == self.upper
        constraints = []
        if len(rows := np.flatnonzero(equality_mask)):
            constraints.append(RowConstraint(rows, 1, v[rows] == self.upper[rows]))
        if len(rows := np.flatnonzero(~equality_mask & np.isfinite(self.upper))):
            constraints.append(RowConstraint(rows, 1, v[rows] <= self.upper[rows]))
        if len(rows := np.flatnonzero(~equality_mask & np.isfinite(self.lower))):
            constraints.append(RowConstraint(rows, -1, v[rows] >= self.lower[rows]))
        return constraints

    def get_bound_side(self, v: Array) -> Array:
        """Return the side of the bound that is nearer to each row of `v`."""
        return np.where(self.upper - v < v - self.lower, 1.0, -1.0) * (self.lower < self.upper)

    def get_active_bounds(self, bound_side: Array) -> Array:
        """Return the bound on each row's `bound_side`. An inequality whose side is 0 gets 0."""
        upper_mask = (bound_side > 0) | (self.lower == self.upper)
        return np.where(bound_side < 0, self.lower, np.where(upper_mask, self.upper, 0.0))

    def select_rows(self, row_indices: Array) -> Constraints:
        """Return the bounds of the rows `row_indices`. `operator` is unchanged."""
        return Constraints(self.operator, self.lower[row_indices], self.upper[row_indices])

    def compute_group_products(self, left: Array, right: Array) -> Array:
        return left * right

    def compute_group_norms(self, v: Array) -> Array:
        return np.abs(v)

    def project_duals(self, u: Array, lam: float, bound_side: Array) -> Array:
        return np.where(u * bound_side < 0, 0.0, u)

    def compute_max_step(self, u: Array, direction: Array, lam: float, bound_side: Array) -> Array:
        return np.divide(-u, direction, out=np.full(len(u), np.inf), where=direction * bound_side < 0)

    def compute_outward_normal(self, u: Array, bound_side: Array) -> Array:
        return -bound_side

    def compute_slack(self, v: Array, bound_side: Array) -> Array:
        """Return each row's distance from the bound on its `bound_side`. It is negative if violated."""
        return np.where(bound_side > 0, self.upper - v, v - self.lower)


def stack_constraints(blocks: Sequence[tuple[Matrix, Any, Any]]) -> Constraints | None:
    """Stack the blocks (A, lower, upper), dropping zero and unbounded rows. Return None if no row remains.

    Raise InputError if a row is infeasible by itself.
    """
    if not blocks:
        return None
    A = to_canonical_csr(sp.vstack([sp.csr_array(matrix) for matrix, _, _ in blocks]))
    lower = np.concatenate([np.broadcast_to(bound, matrix.shape[0]) for matrix, bound, _ in blocks])
    upper = np.concatenate([np.broadcast_to(bound, matrix.shape[0]) for matrix, _, bound in blocks])
    zero_row_mask = np.diff(A.indptr) == 0
    infeasible_mask = ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)
    infeasible_mask |= zero_row_mask & ((lower > 0) | (upper < 0))
    if infeasible_mask.any():
        row = np.argmax(infeasible_mask)
        row_value = "0" if zero_row_mask[row] else "A b"
        raise InputError(
            f"Row {row} of constraints is infeasible: it requires "
            f"{lower[row]:g} <= {row_value} <= {upper[row]:g}. Correct its bounds."
        )
    rows = np.flatnonzero(~zero_row_mask & (np.isfinite(lower) | np.isfinite(upper)))
    if not len(rows):
        return None
    return Constraints(detect_operator(A[rows]), lower[rows].astype(float), upper[rows].astype(float))
