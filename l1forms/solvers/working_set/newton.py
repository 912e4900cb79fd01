"""Newton's method on the support of a working set, in the notation of `kernels`.

The support here excludes the coefficients at a bound. On it the objective is smooth, with the Hessian

    H = X'X + diag(2 q + k) - sum_g k_g u_g u_g',    k_g = c_g / ||b_g||,    u_g = b_g / ||b_g||.

A term P with the gradient s has dP/dlam = -s'H⁻¹s, which gives the Newton step for the multiplier of a
radius.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import blas, lapack

from l1forms.linalg.conjugate_gradients import CG_ITERATION_OVERHEAD, build_iterative_solver
from l1forms.linalg.factorization import (
    FACTORIZATION_SPEEDUP,
    Cholesky,
    LinearMap,
    apply_woodbury,
    factorize_capacitance,
    factorize_cholesky,
)
from l1forms.linalg.operator import scatter_values
from l1forms.problem.least_squares import MAX_DENSE_HESSIAN_ASPECT_RATIO, GramBlock
from l1forms.solvers.working_set.kernels import GRAM, GROUP, L1, SQUARED, delete_cholesky_column
from l1forms.utils.typing import Array, Matrix

if TYPE_CHECKING:
    from l1forms.solvers.working_set.subproblem import WorkingSetSubproblem

DIAGONAL_SHIFTS = (1e-13, 1e-9)  # relative, tried in turn; they give a null direction a long, finite step
SCHUR_DIAGONAL_SHIFT = 1e-10
MIN_SQUARED_PIVOT = 1e-4  # relative to the diagonal; below it the Hessian counts as ill-conditioned
MIN_RIDGE_CURVATURE = 1e-8  # relative to ||x_j||²; below it a column counts as unregularized
MIN_WOODBURY_COLUMNS_PER_ROW = 1.3
MAX_WOODBURY_CORRECTIONS_PER_ROW = 1.2
MAX_FACTORED_GROUP_SIZE = 100  # the Hessian of a group is dense, and a larger one would fill a sparse factor
MIN_SATURATED_COLUMNS_PER_ROW = 0.9
MAX_SATURATED_DIMENSION = 4000  # of a dense Hessian for a sparse X
MAX_BACKTRACKING_STEPS = 30
WORK_PER_DELETION_ENTRY = 3  # of the Hessian, for each column that a step removes
WORK_PER_HESSIAN_ENTRY = 20  # for forming and copying it


class RadiusConstraint(NamedTuple):
    term_index: int
    radius: float
    degree: int  # of homogeneity of the term


class NewtonSystem:
    """The Hessian on the support of a subproblem's current coefficients, and its solver."""

    def __init__(self, subproblem: WorkingSetSubproblem, penalty_weights: Array) -> None:
        self.subproblem = subproblem
        coef = subproblem.coef
        self.support = subproblem.find_free_columns().nonzero()[0]
        self._cholesky: Cholesky | None = None
        self.solve: LinearMap = np.copy
        if not len(self.support):
            return
        block_norms = subproblem.compute_block_norms(coef) if subproblem.has_groups else np.abs(coef)
        block_norms = block_norms[self.support]
        self._ridge_curvatures = 2 * penalty_weights[SQUARED, self.support]
        self._group_curvatures = penalty_weights[GROUP, self.support] / block_norms
        self._directions = coef[self.support] / block_norms
        self.solve = (
            self._build_woodbury_solver() or self._build_cholesky_solver() or self._build_iterative_solver()
        )

    @cached_property
    def _block_indices(self) -> Array:
        return np.searchsorted(self.subproblem.starts, self.support, "right") - 1

    def _is_saturated(self) -> bool:
        """Return whether the support of a wide X is so close to n that conjugate gradients would stall."""
        design = self.subproblem.quadratic.design
        max_size = min(MAX_DENSE_HESSIAN_ASPECT_RATIO * design.n, MAX_SATURATED_DIMENSION)
        is_wide = self.subproblem.quadratic.prefers_rows(design.p)
        return is_wide and MIN_SATURATED_COLUMNS_PER_ROW * design.n < len(self.support) <= max_size

    def _build_cholesky_solver(self) -> LinearMap | None:
        """Return None if H is too large to form, or is numerically indefinite."""
        subproblem = self.subproblem
        size = len(self.support)
        if subproblem.loss.layout == GRAM:
            columns = self.support
            gram_block = GramBlock(np.arange(len(subproblem.coef)), subproblem.loss.matrix)
        elif subproblem.quadratic.can_factorize(size) or self._is_saturated():
            columns = subproblem.columns[self.support]
            gram_block = subproblem.quadratic.get_gram_block(columns, subproblem.gram_block)
            subproblem.gram_block = gram_block
        else:
            return None
        for shift in DIAGONAL_SHIFTS:
            subproblem.budget.spend_work(
                size**2 * (WORK_PER_HESSIAN_ENTRY + size / (3 * FACTORIZATION_SPEEDUP))
            )
            H = gram_block.get_submatrix(columns)
            if subproblem.has_groups:
                i, j = np.nonzero(self._block_indices[:, None] == self._block_indices)
                H[i, j] -= (self._group_curvatures * self._directions)[i] * self._directions[j]
            diagonal = (H.diagonal() + self._ridge_curvatures + self._group_curvatures) * (1 + shift)
            H.flat[:: size + 1] = diagonal
            cholesky = factorize_cholesky(H, overwrite=True)
            if cholesky is not None:
                self._cholesky = cholesky
                subproblem.is_ill_conditioned = bool(
                    (cholesky.pivots**2 < MIN_SQUARED_PIVOT * diagonal).any()
                )
                has_curvature = self._ridge_curvatures.any() or self._group_curvatures.any()
                if not (has_curvature or subproblem.is_ill_conditioned or subproblem.approximate_block):
                    subproblem.quadratic.independent_columns = subproblem.columns[self.support]
                return cholesky.solve_vector
        return None

    def _build_woodbury_solver(self) -> LinearMap | None:
        """Use the Woodbury identity. Return None unless the support is much larger than n.

        H = X'X + E - U U', where E is diagonal and U has one column for each block whose penalty has a
        direction of zero curvature. In coordinates where E = I, and with K = I + X X', (I + X'X)⁻¹ = I -
        X'K⁻¹X. The Schur complement for U is I - U'U + U'X'K⁻¹X U.
        """
        subproblem = self.subproblem
        support = self.support
        design = subproblem.quadratic.design
        if subproblem.loss.layout == GRAM or len(support) < MIN_WOODBURY_COLUMNS_PER_ROW * design.n:
            return None
        if design.is_sparse and not (subproblem.has_groups and len(support) <= MAX_SATURATED_DIMENSION):
            return None
        if not subproblem.quadratic.can_factorize(design.n):
            return None
        in_group = self._group_curvatures > 0
        squared_norms = subproblem.column_norms[support] ** 2
        is_unregularized = self._ridge_curvatures < MIN_RIDGE_CURVATURE * squared_norms
        curvatures = np.where(in_group, self._group_curvatures, squared_norms * is_unregularized)
        corrected_indices = np.flatnonzero(curvatures)
        labels = np.where(in_group, subproblem.starts[self._block_indices], support)[corrected_indices]
        correction_indices = np.unique(labels, return_inverse=True)[1]
        correction_count = correction_indices.max(initial=-1) + 1
        diagonal = curvatures + self._ridge_curvatures
        if correction_count > MAX_WOODBURY_CORRECTIONS_PER_ROW * design.n or not diagonal.all():
            return None

        subproblem.budget.spend_work(
            design.n * len(support) * (WORK_PER_HESSIAN_ENTRY + design.n / (2 * FACTORIZATION_SPEEDUP))
        )
        scales = diagonal**-0.5
        entries = np.where(in_group, self._directions, 1.0) * np.sqrt(curvatures) * scales
        U_transposed = sp.csr_array(
            (entries[corrected_indices], (correction_indices, corrected_indices)),
            shape=(correction_count, len(support)),
        )
        X_transposed = design.whiten_columns(design.matrix[:, subproblem.columns[support]]).T
        X_transposed *= scales[:, None]
        capacitance = factorize_capacitance(X_transposed.T @ X_transposed)
        if capacitance is None:
            return None
        V = blas.dtrsm(1.0, capacitance.factor, (U_transposed @ X_transposed).T, lower=True)
        schur_complement = V.T @ V + np.diag(np.maximum(1 - U_transposed.power(2).sum(axis=1), 0))
        schur_complement.flat[:: correction_count + 1] *= 1 + SCHUR_DIAGONAL_SHIFT
        schur = factorize_cholesky(schur_complement, overwrite=True)
        if schur is None:
            return None

        def solve_uncorrected(rhs: Array) -> Array:
            return apply_woodbury(
                rhs, X_transposed.__rmatmul__, capacitance.solve_vector, X_transposed.__matmul__
            )

        def solve_hessian(rhs: Array) -> Array:
            x = solve_uncorrected(scales * rhs)
            if correction_count:
                x = x + solve_uncorrected(schur.solve_vector(U_transposed @ x) @ U_transposed)
            return scales * x

        return solve_hessian

    def _build_iterative_solver(self) -> LinearMap:
        subproblem = self.subproblem
        diagonal = self._ridge_curvatures + self._group_curvatures

        def multiply_hessian(v: Array) -> Array:
            subproblem.budget.spend_work(subproblem.epoch_flops + CG_ITERATION_OVERHEAD)
            state_change = subproblem.compute_state_change(self._scatter_support(v))
            result = subproblem.compute_correlations(state_change)[self.support] + diagonal * v
            if subproblem.has_groups:
                radial = np.bincount(self._block_indices, self._directions * v)[self._block_indices]
                result -= self._group_curvatures * self._directions * radial
            return result

        scales = np.sqrt(subproblem.column_norms[self.support] ** 2 + diagonal)
        is_sparse = subproblem.quadratic.design.is_sparse
        return build_iterative_solver(
            multiply_hessian, scales, self._build_sparse_factor if is_sparse else None
        ).solve

    def _build_sparse_factor(self) -> Matrix:
        """Return a sparse F with F'F = H, but for the centering of X and a rank-one term per large group."""
        subproblem = self.subproblem
        size = len(self.support)
        blocks = [
            subproblem.quadratic.design.get_weighted_columns(subproblem.columns[self.support]),
            sp.diags_array(np.sqrt(self._ridge_curvatures)),
        ]
        if subproblem.has_groups:
            is_small_group = np.bincount(self._block_indices)[self._block_indices] <= MAX_FACTORED_GROUP_SIZE
            radial = sp.csr_array((self._directions * is_small_group, (self._block_indices, np.arange(size))))
            radial.eliminate_zeros()
            blocks.append(
                sp.diags_array(np.sqrt(self._group_curvatures)) @ (sp.eye_array(size) - radial.T @ radial)
            )
        return sp.vstack(blocks)

    def _scatter_support(self, values: Array) -> Array:
        return scatter_values(values, self.support, len(self.subproblem.coef))

    def _compute_negative_gradient(self, penalty_weights: Array) -> Array:
        correlations = self.subproblem.compute_correlations(self.subproblem.state)
        return (correlations - self.subproblem.compute_subgradient(penalty_weights))[self.support]

    def compute_lam_change(self, constraints: Sequence[RadiusConstraint], penalty_weights: Array) -> float:
        """Return d[0] for S'H⁻¹S d = P - radius - S'H⁻¹ gradient, or NaN if that system is singular.

        S has one column for each of `constraints`: the gradient of its term P.
        """
        subproblem = self.subproblem
        negative_gradient = self._compute_negative_gradient(penalty_weights)
        term_gradients = np.array(
            [subproblem.compute_subgradient(subproblem.term_weights[k]) for k, _, _ in constraints]
        )
        excesses = [
            gradient @ subproblem.coef / constraint.degree - constraint.radius
            for gradient, constraint in zip(term_gradients, constraints)
        ]
        term_gradients = term_gradients[:, self.support]
        sensitivities = np.array([self.solve(gradient) for gradient in term_gradients])
        rhs = sensitivities @ negative_gradient + excesses
        *_, lam_changes, status = lapack.dgesv(term_gradients @ sensitivities.T, rhs)
        return np.nan if status else float(lam_changes[0])

    def _compute_step_limits(self, penalty_weights: Array) -> tuple[Array, Array]:
        """Return the minimum and maximum steps that keep each bound, and the sign of each L1 coefficient."""
        coef = self.subproblem.coef[self.support]
        lower, upper = self.subproblem.bounds[:, self.support]
        signs = np.sign(coef) * (penalty_weights[L1, self.support] > 0)
        lower = np.where(signs > 0, np.maximum(lower, 0.0), lower)
        upper = np.where(signs < 0, np.minimum(upper, 0.0), upper)
        return lower - coef, upper - coef

    def take_step(self, penalty_weights: Array) -> None:
        """Take a Newton step with backtracking. This overwrites the Cholesky factor."""
        negative_gradient = self._compute_negative_gradient(penalty_weights)
        if self._cholesky is None:
            direction = self.solve(negative_gradient)
        else:
            limits = self._compute_step_limits(penalty_weights)
            if not (self._ridge_curvatures.any() or self._group_curvatures.any()):
                size = len(self.support)
                min_deletion_count = max(size - self.subproblem.quadratic.design.n, 0)
                self.subproblem.budget.spend_work(WORK_PER_DELETION_ENTRY * min_deletion_count * size**2)
            direction = _compute_step_within_limits(self._cholesky, negative_gradient, *limits)
        direction = self._scatter_support(direction)
        for _ in range(MAX_BACKTRACKING_STEPS):
            if self.subproblem.try_step(penalty_weights, direction):
                return
            direction /= 3


def _compute_step_within_limits(
    cholesky: Cholesky, negative_gradient: Array, min_steps: Array, max_steps: Array
) -> Array:
    """Return the Newton step, in which each entry that would pass one of its limits is fixed there.

    That entry is removed from `cholesky`. After a step of length t, 1 - t times the gradient remains.
    """
    L = cholesky.factor
    total_step = np.zeros(len(negative_gradient))
    while True:
        step = cholesky.solve_vector(negative_gradient)
        distances = np.where(step < 0, min_steps, max_steps) - total_step
        crossing_indices = np.flatnonzero(np.abs(step) > np.abs(distances))
        if not len(crossing_indices):
            return total_step + step
        step_lengths = np.maximum(distances[crossing_indices] / step[crossing_indices], 0.0)
        j = crossing_indices[step_lengths.argmin()]
        step_length = step_lengths.min()
        total_step += step_length * step
        negative_gradient = (1 - step_length) * negative_gradient
        total_step[j] = min_steps[j] if step[j] < 0 else max_steps[j]
        negative_gradient[j] = 0.0
        delete_cholesky_column(L.T, j)
        L[j] = 0.0
        L[:, j] = 0.0
        L[j, j] = 1.0
