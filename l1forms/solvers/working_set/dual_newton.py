"""Newton's method on the dual of a group lasso, for a support with more columns than X has rows.

In the notation of `kernels`, let s_g = soft_threshold(X_g'r, a_g), t_g = ||b_g|| and p_g = c_g + 2 q_g t_g.
The KKT conditions have one unknown for each row and one for each block:

    b_g = t_g s_g / p_g,    r + V t = y,    t_g >= 0,    ||s_g|| <= p_g with equality if t_g > 0,

where column g of V is X_g s_g / p_g. A Newton step eliminates r with K = I + sum_g (t_g / p_g) X_g X_g', over
the columns with s != 0. That leaves a non-negative quadratic program in t with the Hessian V'K⁻¹V. A block
that enters the support changes K continuously, so K and V can be kept for several steps.

The convergence is local: the start must be close, as on a path.

Reference: Bach (2008), "Consistency of the group lasso and multiple kernel learning", JMLR 9, for the dual.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.operator import scatter_values
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE
from l1forms.solvers.working_set.dual_kernels import (
    BlockSet,
    ReducedSystem,
    apply_blocks,
    apply_dual_map,
    gather_scaled_rows,
    run_steps,
)
from l1forms.solvers.working_set.kernels import DENSE, GROUP, L1, SQUARED, LossData
from l1forms.utils.arrays import to_dense
from l1forms.utils.typing import Array

TOLERANCE = CERTIFIED_TOLERANCE.data / 2
MAX_RELATIVE_ERROR = 100  # in units of the norm of y; beyond it the steps have diverged
MAX_FACTORIZATIONS = 20  # in one solve
MAX_SINGLE_PRECISION_FACTORIZATIONS = 8
MAX_WEIGHT_CHANGE = 0.03  # of a column's weight in K, relative to the mean; a smaller change is not applied
MAX_UPDATED_FRACTION = 0.8  # of the support; for more changed columns, K is formed from the start


class DualSolution(NamedTuple):
    """b in block order, and the whitened y - X b. `block_fits` has a row X_g b_g for each nonzero block.

    Each row is divided by ||b_g|| and by the block's largest column norm.
    """

    coef: Array
    residuals: Array
    block_fits: Array


class DualNewtonSolver:
    """A whitened copy of X with its columns in block order, and the last K, which the next solve updates.

    K only determines the rate of convergence, so it has single precision until that proves too inexact.
    """

    def __init__(self, quadratic: QuadraticModel, order: Array, starts: Array, bounds: Array) -> None:
        design = quadratic.design
        self.columns = np.ascontiguousarray(to_dense(design.matrix[:, order]).T)
        self.columns -= design.column_means[order, None]
        if design.weights is not None:
            self.columns *= design.sqrt_weights
        self._y = design.sqrt_weights * quadratic.y
        self._y_norm = quadratic.y_norm
        self._column_norms = design.column_norms[order]
        self._block_scales = replace_zeros(np.maximum.reduceat(self._column_norms, starts[:-1]))
        self._starts = starts
        self._block_sizes = np.diff(starts)
        self._bounds = bounds
        self._kernel_weights = np.zeros(len(order))
        self._kernel: Array = np.zeros((design.n, design.n), np.float32, "F")  # the upper triangle of K - I

    def can_solve(self, penalty_weights: Array) -> bool:
        """Return whether each block has a norm, one ridge weight, and no bounds other than signs."""
        first_columns = self._starts[:-1]
        ridge_weights = penalty_weights[SQUARED]
        norm_weights = penalty_weights[GROUP, first_columns] + np.where(
            self._block_sizes == 1, penalty_weights[L1, first_columns], 0.0
        )
        return bool(
            norm_weights.all()
            and (ridge_weights == ridge_weights[first_columns].repeat(self._block_sizes)).all()
        )

    def solve_blocks(
        self, penalty_weights: Array, block_mask: Array, residuals: Array, norms: Array
    ) -> DualSolution | None:
        """Return the minimizer on the blocks `block_mask`, or None if the steps diverge.

        `residuals` (whitened) and `norms` are the start for r and t. `norms` is updated in place.
        """
        positions = block_mask.repeat(self._block_sizes).nonzero()[0]
        blocks = self._select_blocks(penalty_weights, block_mask, positions)
        r = np.append(residuals, 0.0)
        t = norms[block_mask]
        tolerance = TOLERANCE * (self._y_norm + blocks.scales @ t)
        columns = np.empty((2, len(positions)))
        row_errors = np.zeros((1, len(r)))
        for count in range(MAX_FACTORIZATIONS):
            if count == MAX_SINGLE_PRECISION_FACTORIZATIONS:
                self._use_double_precision()
            system = self._build_system(blocks, positions, r, t)
            if system is None:
                break
            error = run_steps(
                blocks, system, self._y, r, t, tolerance, columns, row_errors, np.empty((3, len(t)))
            )
            if error <= tolerance:
                norms[block_mask] = t
                coef = scatter_values(columns[1], positions, len(self.columns))
                return DualSolution(coef, (r + row_errors[0])[:-1], _sum_block_fits(blocks, columns[1], t))
            if not error < MAX_RELATIVE_ERROR * self._y_norm:
                break
        return None

    def _build_system(self, blocks: BlockSet, positions: Array, r: Array, t: Array) -> ReducedSystem | None:
        V_transposed, thresholded = _compute_fits(blocks, r, t)
        limits = blocks.group_weights + blocks.ridge_curvatures * t
        weights = (t / limits).repeat(np.diff(blocks.starts)) * (thresholded != 0)
        R = self._factorize_kernel(scatter_values(weights, positions, len(self.columns)))
        if R is None:
            return None
        W = get_blas_funcs("trsm", [R])(1.0, R, V_transposed.T, trans_a=True).T
        hessian = (W @ W.T).astype(float, copy=False)
        unit_steps = limits / (blocks.group_weights * blocks.scales)
        hessian.flat[:: len(t) + 1] += blocks.ridge_curvatures * unit_steps / blocks.scales
        return ReducedSystem(R.T, W, hessian, unit_steps, t > 0, np.empty(hessian.shape))

    def _select_blocks(self, penalty_weights: Array, block_mask: Array, positions: Array) -> BlockSet:
        """Return the blocks of `block_mask`. The L1 weight of a single column counts as its group weight."""
        sizes = self._block_sizes[block_mask]
        starts = np.append(0, sizes.cumsum())
        weights = penalty_weights.take(positions, axis=1)
        single_columns = starts[:-1][sizes == 1]
        weights[GROUP, single_columns] += weights[L1, single_columns]
        weights[L1, single_columns] = 0.0
        return BlockSet(
            LossData(DENSE, self.columns, np.zeros(len(positions)), positions.astype(np.uintp)),
            starts,
            np.where(self._bounds.take(positions, axis=1) == 0, np.inf, weights[L1]) * [[-1.0], [1.0]],
            weights[GROUP, starts[:-1]],
            2 * weights[SQUARED, starts[:-1]],
            self._block_scales[block_mask],
        )

    def _use_double_precision(self) -> None:
        if self._kernel.dtype != float:
            self._kernel = np.zeros(self._kernel.shape, order="F")
            self._kernel_weights = np.zeros(len(self.columns))

    def _factorize_kernel(self, weights: Array) -> Array | None:
        """Return R with R'R near I + X diag(`weights`) X'. Rescale the last K, and update some columns."""
        squared_norms = self._column_norms**2
        trace = weights @ squared_norms
        previous_trace = self._kernel_weights @ (squared_norms * (weights > 0))
        scale = trace / previous_trace if previous_trace else 0.0
        support_size = np.count_nonzero(weights > 0)
        changes = weights - scale * self._kernel_weights
        changes *= np.abs(changes) * squared_norms * support_size > MAX_WEIGHT_CHANGE * trace
        if np.count_nonzero(changes != 0) > MAX_UPDATED_FRACTION * support_size:
            scale = 0.0
            changes = weights
        self._kernel_weights = scale * self._kernel_weights + changes
        syrk = get_blas_funcs("syrk", [self._kernel])
        indices = (changes != 0).nonzero()[0]
        indices = indices[np.argsort(changes[indices] < 0, kind="stable")]
        scaled = np.empty((len(indices), len(self._kernel)), self._kernel.dtype)
        gather_scaled_rows(self.columns, indices, np.sqrt(np.abs(changes[indices])), scaled)
        added_count = np.count_nonzero(changes[indices] > 0)
        syrk(1.0, scaled[:added_count].T, scale, self._kernel, overwrite_c=True)
        syrk(-1.0, scaled[added_count:].T, 1.0, self._kernel, overwrite_c=True)
        K = self._kernel.copy(order="F")
        K.T.flat[:: len(K) + 1] += 1.0
        R, status = get_lapack_funcs("potrf", [K])(K, clean=False, overwrite_a=True)
        if status and K.dtype != float:
            self._use_double_precision()
            return self._factorize_kernel(weights)
        return None if status else R


def _compute_fits(blocks: BlockSet, r: Array, t: Array) -> tuple[Array, Array]:
    """Return V' with its rows divided by `blocks.scales`, and s."""
    fits = np.zeros((len(t), len(r)))
    columns = np.empty((2, blocks.starts[-1]))
    limits = blocks.group_weights + blocks.ridge_curvatures * t
    apply_dual_map(blocks, r, -1 / (limits * blocks.scales), columns, fits)
    return fits[:, :-1], columns[0]


def _sum_block_fits(blocks: BlockSet, coef: Array, t: Array) -> Array:
    """Return `DualSolution.block_fits` for the coefficients `coef` of `blocks`, whose norms are `t`."""
    fits = np.zeros((np.count_nonzero(t), blocks.loss.matrix.shape[1] + 1))
    directions = -coef / replace_zeros(t * blocks.scales).repeat(np.diff(blocks.starts))
    apply_blocks(blocks, t.nonzero()[0], directions, fits)
    return fits[:, :-1]
