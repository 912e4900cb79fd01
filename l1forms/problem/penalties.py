"""Penalties P(v) of v = D b, with any weights folded into D.

`Penalty` defines P once, as a CVXPY expression and a value. The penalized form (lam P in the objective) and
the constrained form (P <= radius) both derive from it. `StructuredPenalty` adds the geometry that the
active-set refinement and the certificate use:

- The rows of v are partitioned into groups, which become zero together. For L1 each row is a group.
- A row is active if the face fixes it at zero. An active group has a dual u in lam times the subdifferential
  of P at 0. For a Euclidean norm that feasible set is the ball ||u|| <= lam.
- On the other rows P is smooth. `subgradient` holds its gradient there, and 0 on the active rows.

A quantity of a group is returned once for each row of the group, unless the method says otherwise.
`Constraints` implements the methods on duals and slacks too, so that one active-set loop handles both.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.operator import Operator, scatter_values
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.utils.typing import Array, Matrix

MIN_DOMINANT_SQUARE = 0.9  # of an entry of a unit vector


@dataclass(frozen=True, eq=False)
class Penalty(ABC):
    """A convex function P of v = D b.

    Attributes
    ----------
    operator
        D, on the canonical coefficients.
    formula
        P as a summary prints it. It is for display only.
    penalized_mask
        Which of the user's rows or groups are in `operator`. None means all of them.
    fixed_mask
        The rows of `operator` with infinite weight, which the model constrains to zero. None means no row.
    has_user_matrix
        Whether the term was given a matrix D. If not, it acts on the coefficients themselves.
    """

    operator: Operator
    formula: str = ""
    penalized_mask: Array | None = None
    fixed_mask: Array | None = None
    has_user_matrix: bool = False

    @abstractmethod
    def build_expression(self, v: Any) -> Any:
        """Return P(v) as a convex CVXPY expression, for an affine expression `v`."""

    @abstractmethod
    def compute_value(self, v: Array) -> float:
        """Return P(v)."""

    def with_operator(self, operator: Operator) -> Self:
        """Return the same function of `operator` @ b."""
        return replace(self, operator=operator)


class StructuredPenalty(Penalty):
    """A sum of Euclidean norms or of squares, with its geometry on a face.

    The geometry is abstract, because a default would be wrong for some subclass without any error.
    """

    @property
    @abstractmethod
    def degree(self) -> int:
        """The degree of homogeneity, 1 or 2: P(c v) = c**degree P(v) for c >= 0."""

    @property
    @abstractmethod
    def is_curved(self) -> bool:
        """Whether P has a nonzero Hessian on a face."""

    @property
    def has_kink(self) -> bool:
        """Whether P is a sum of norms: not differentiable at 0, so that a finite lam gives exact zeros."""
        return self.degree == 1

    @property
    def is_quadratic(self) -> bool:
        """Whether P is a sum of squares: smooth, with a constant Hessian."""
        return self.degree == 2

    def get_unbounded_mask(self) -> Array:
        """Return the fixed rows whose duals `project_duals` leaves unbounded. They need no constraint."""
        return np.zeros(self.operator.shape[0], bool)

    @abstractmethod
    def select_rows(self, row_indices: Array) -> Self:
        """Return the penalty on v[`row_indices`], which must be complete groups. `operator` is unchanged."""

    @abstractmethod
    def find_zero_groups(self, v: Array) -> Array:
        """Return the mask of the rows whose group is exactly zero."""

    @abstractmethod
    def compute_group_products(self, left: Array, right: Array) -> Array:
        """Return the inner product of `left` and `right` over each row's group."""

    @abstractmethod
    def compute_group_norms(self, v: Array) -> Array:
        """Return the Euclidean norm of each row's group."""

    @abstractmethod
    def to_group_mask(self, row_mask: Array) -> Array:
        """Return one entry for each group: whether all its rows are in `row_mask`."""

    @abstractmethod
    def compute_subgradient(self, v: Array) -> Array:
        """Return the gradient of P at `v`, with 0 for a group that is zero."""

    @abstractmethod
    def compute_hessian_factor(self, group_norms: Array, subgradient: Array) -> Matrix:
        """Return a sparse C such that C'C is the Hessian of P in v. `group_norms` must be positive."""

    @abstractmethod
    def compute_subgradient_scale(self, v: Array, row_scales: Array, subgradient: Array) -> Array:
        """Return the scale of the rounding error in `subgradient`, if `row_scales` is that of `v`."""

    @abstractmethod
    def project_duals(self, u: Array, lam: float, subgradient: Array) -> Array:
        """Return the Euclidean projection of the duals `u` on their feasible set."""

    @abstractmethod
    def compute_max_step(self, u: Array, direction: Array, lam: float, subgradient: Array) -> Array:
        """Return, for each row, the largest t for which the dual u + t `direction` is feasible."""

    @abstractmethod
    def compute_outward_normal(self, u: Array, subgradient: Array) -> Array:
        """Return the outward unit normal of the feasible set, for duals `u` on its boundary."""

    @abstractmethod
    def compute_slack(self, v: Array, subgradient: Array) -> Array:
        """Return each row's signed distance from the kink. It is negative if the row has crossed it."""


class _EuclideanPenalty(StructuredPenalty):
    """The geometry of a sum of Euclidean norms, by default of single rows. The built-in penalties use it."""

    degree: ClassVar[int] = 1
    is_curved: ClassVar[bool] = True

    def select_rows(self, row_indices: Array) -> Self:
        return self

    def find_zero_groups(self, v: Array) -> Array:
        return v == 0

    def compute_group_products(self, left: Array, right: Array) -> Array:
        return left * right

    def compute_group_norms(self, v: Array) -> Array:
        return np.abs(v)

    def to_group_mask(self, row_mask: Array) -> Array:
        return row_mask

    def compute_subgradient(self, v: Array) -> Array:
        norms = self.compute_group_norms(v)
        return v / np.where(norms > 0, norms, 1.0)

    def compute_hessian_factor(self, group_norms: Array, subgradient: Array) -> Matrix:
        return sp.csr_array((0, len(subgradient)))

    def compute_subgradient_scale(self, v: Array, row_scales: Array, subgradient: Array) -> Array:
        return self.compute_group_norms(subgradient)

    def project_duals(self, u: Array, lam: float, subgradient: Array) -> Array:
        norms = self.compute_group_norms(u)
        return u * np.divide(lam, norms, out=np.ones(len(u)), where=norms > lam)

    def compute_max_step(self, u: Array, direction: Array, lam: float, subgradient: Array) -> Array:
        # The positive root of ||u + t direction||² = lam², which is a t² + 2 b t = c.
        a = self.compute_group_products(direction, direction)
        b = self.compute_group_products(u, direction)
        c = np.maximum(lam**2 - self.compute_group_products(u, u), 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(a > 0, (np.sqrt(b * b + a * c) - b) / a, np.inf)

    def compute_outward_normal(self, u: Array, subgradient: Array) -> Array:
        return self.compute_subgradient(u)

    def compute_slack(self, v: Array, subgradient: Array) -> Array:
        return self.compute_group_products(subgradient, v)


class L1Penalty(_EuclideanPenalty):
    """P(v) = sum |v_i|. Its duals lie in [-lam, lam], except that those of fixed rows are unbounded."""

    is_curved = False

    def build_expression(self, v: Any) -> Any:
        import cvxpy as cp

        return cp.norm1(v)

    def compute_value(self, v: Array) -> float:
        return float(np.abs(v).sum())

    def compute_subgradient(self, v: Array) -> Array:
        return np.sign(v)

    def project_duals(self, u: Array, lam: float, subgradient: Array) -> Array:
        projected = np.maximum(u, -lam)
        np.minimum(projected, lam, out=projected)
        return projected if self.fixed_mask is None else np.where(self.fixed_mask, u, projected)

    def compute_max_step(self, u: Array, direction: Array, lam: float, subgradient: Array) -> Array:
        steps = super().compute_max_step(u, direction, lam, subgradient)
        return steps if self.fixed_mask is None else np.where(self.fixed_mask, np.inf, steps)

    def get_unbounded_mask(self) -> Array:
        return super().get_unbounded_mask() if self.fixed_mask is None else self.fixed_mask


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupPenalty(_EuclideanPenalty):
    """P(v) = sum over groups g of ||v_g||. Group g is `group_sizes[g]` consecutive rows."""

    group_sizes: Array

    @cached_property
    def group_starts(self) -> Array:
        """The index of each group's first row."""
        return self.group_sizes.cumsum() - self.group_sizes

    @cached_property
    def is_coupled(self) -> bool:
        """Whether the rows of D combine coefficients and are dependent, as in isotropic total variation."""
        if isinstance(self.operator, SelectionOperator):
            return False
        row_count, column_count = self.operator.shape
        if row_count > column_count:
            return True
        return not self.operator.compute_null_space(np.ones(row_count, bool)).has_independent_rows

    def stack_by_group_size(self, v: Any) -> list[Any]:
        """Return `v` as one CVXPY matrix for each distinct group size, with one group in each row.

        One atom for each group would compile far more slowly.
        """
        return [v[rows.ravel()].reshape(rows.shape, order="C") for rows in self._iter_rows_by_group_size()]

    def _iter_rows_by_group_size(self) -> Iterator[Array]:
        """Yield a matrix of row indices for each distinct group size, with one group in each row."""
        for group_size in np.unique(self.group_sizes):
            yield self.group_starts[self.group_sizes == group_size, None] + np.arange(group_size)

    def build_expression(self, v: Any) -> Any:
        import cvxpy as cp

        def sum_norms(rows: Array) -> Any:
            group_count, group_size = rows.shape
            values = v[rows.ravel()]
            if group_size == 1:
                return cp.norm1(values)
            if group_count == 1:
                return cp.norm(values)
            return cp.sum(cp.norm(values.reshape(rows.shape, order="C"), axis=1))

        return sum(map(sum_norms, self._iter_rows_by_group_size()))

    def compute_value(self, v: Array) -> float:
        return float(self.compute_group_norms(v)[self.group_starts].sum())

    def select_rows(self, row_indices: Array) -> Self:
        row_mask = scatter_values(np.ones(len(row_indices), bool), row_indices, self.group_sizes.sum())
        return type(self)(self.operator, group_sizes=self.group_sizes[row_mask[self.group_starts]])

    def find_zero_groups(self, v: Array) -> Array:
        return self.compute_group_norms(v) == 0

    def compute_group_products(self, left: Array, right: Array) -> Array:
        return np.add.reduceat(left * right, self.group_starts).repeat(self.group_sizes)

    def compute_group_norms(self, v: Array) -> Array:
        return np.sqrt(np.add.reduceat(v * v, self.group_starts)).repeat(self.group_sizes)

    def to_group_mask(self, row_mask: Array) -> Array:
        return np.logical_and.reduceat(row_mask, self.group_starts)

    def build_radial_matrix(self, subgradient: Array) -> Matrix:
        """Return the sparse matrix whose row g is `subgradient` on group g, and 0 elsewhere."""
        row_count = len(subgradient)
        indptr = np.append(self.group_starts, row_count)
        shape = (len(self.group_sizes), row_count)
        return sp.csr_array((subgradient, np.arange(row_count), indptr), shape=shape)

    def compute_hessian_factor(self, group_norms: Array, subgradient: Array) -> Matrix:
        """Return the blocks (I - e e') / sqrt(||v_g||) of the nonzero groups, where e = v_g / ||v_g||."""
        size_by_row = np.repeat(self.group_sizes, self.group_sizes)
        start_by_row = np.repeat(self.group_starts, self.group_sizes)
        curved_rows = np.flatnonzero((self.compute_group_norms(subgradient) > 0) & (size_by_row > 1))
        entry_counts = size_by_row[curved_rows]
        indptr = np.append(0, np.cumsum(entry_counts))
        rows = np.repeat(curved_rows, entry_counts)
        columns = np.arange(indptr[-1]) + np.repeat(start_by_row[curved_rows] - indptr[:-1], entry_counts)
        # 1 - e_i² would cancel for a dominant entry, and hide that the block is singular.
        is_dominant = subgradient**2 > MIN_DOMINANT_SQUARE
        other_squares = self.compute_group_products(subgradient, subgradient * ~is_dominant)
        diagonal = np.where(is_dominant, other_squares, 1 - subgradient**2)
        entries = np.where(rows == columns, diagonal[rows], -subgradient[rows] * subgradient[columns])
        entries /= np.sqrt(group_norms[rows])
        return sp.csr_array((entries, columns, indptr), shape=(len(curved_rows), len(subgradient)))

    def multiply_hessian_factor(self, group_norms: Array, subgradient: Array, matrix: Matrix) -> Matrix:
        """Return the Hessian factor times a sparse `matrix`, with zero rows for the groups that are zero."""
        radial = self.build_radial_matrix(subgradient)
        is_nonzero = self.compute_group_norms(subgradient) > 0
        row_scales = np.divide(1, np.sqrt(group_norms), out=np.zeros(len(group_norms)), where=is_nonzero)
        return sp.csr_array(sp.diags_array(row_scales) @ (matrix - radial.T @ (radial @ matrix)))


class SquaredPenalty(_EuclideanPenalty):
    """P(v) = sum v_i². It has no kink, so its rows are active only at radius = 0, where lam = inf."""

    degree = 2

    def build_expression(self, v: Any) -> Any:
        import cvxpy as cp

        return cp.sum_squares(v)

    def compute_value(self, v: Array) -> float:
        return float(v @ v)

    def compute_subgradient(self, v: Array) -> Array:
        return 2 * v

    def compute_hessian_factor(self, group_norms: Array, subgradient: Array) -> Matrix:
        return np.sqrt(2) * sp.eye_array(len(subgradient), format="csr")

    def compute_subgradient_scale(self, v: Array, row_scales: Array, subgradient: Array) -> Array:
        return 2 * row_scales

    def project_duals(self, u: Array, lam: float, subgradient: Array) -> Array:
        return u if lam == np.inf else np.zeros(len(u))

    def compute_slack(self, v: Array, subgradient: Array) -> Array:
        return np.full(len(v), np.inf)
