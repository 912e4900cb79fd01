"""The numba loops of `dual_newton`, in its notation."""

import math
from typing import NamedTuple

import numpy as np

from l1forms.linalg.dense_kernels import compute_dot, factorize_in_place, solve_lower, solve_lower_transposed
from l1forms.solvers.working_set.kernels import (
    LOWER,
    UPPER,
    LossData,
    apply_block_steps,
    compute_block_correlations,
)
from l1forms.utils.jit import jit_no_alloc
from l1forms.utils.typing import Array

MAX_PIVOTING_ROUNDS = 15
MAX_CONTRACTION = 0.25  # of the error in one step; after a slower step the matrices are formed again
MIN_SQUARED_PIVOT = 1e-12  # relative to the diagonal


class BlockSet(NamedTuple):
    """The blocks of a working set. The vectors of length n have the extra entry of `loss`, which is 0."""

    loss: LossData
    starts: Array
    thresholds: Array  # the ends of each column's subdifferential at 0, without the group's norm
    group_weights: Array  # c
    ridge_curvatures: Array  # 2 q
    scales: Array  # the largest column norm of each block, which divides its column of V


class ReducedSystem(NamedTuple):
    """The Newton equations for a fixed K = L L' and V."""

    L: Array
    W: Array  # (L⁻¹V)'
    hessian: Array
    unit_steps: Array  # the change in t for a unit step along a column of V
    support_mask: Array
    factor: Array  # of the Hessian on the support


@jit_no_alloc
def apply_dual_map(blocks: BlockSet, r: Array, ratios: Array, columns: Array, out: Array) -> None:
    """Set the rows of `columns` to s and to b_g = `ratios[g]` s_g, and subtract X b from `out`.

    If `out` has one row, it receives all blocks. Otherwise row g receives block g. Both products with a block
    are formed while it is in the cache.
    """
    loss, starts, thresholds = blocks[:3]
    coef = columns[1]
    for g in range(len(ratios)):
        compute_block_correlations(loss, r, starts[g], starts[g + 1], coef)
        for j in range(starts[g], starts[g + 1]):
            columns[0, j] = coef[j] - min(max(coef[j], thresholds[LOWER, j]), thresholds[UPPER, j])
            coef[j] = ratios[g] * columns[0, j]
        apply_block_steps(loss, out[min(g, len(out) - 1)], starts[g], starts[g + 1], coef)


@jit_no_alloc
def apply_blocks(blocks: BlockSet, indices: Array, coef: Array, out: Array) -> None:
    """Subtract X_g b_g from row k of `out`, for g = `indices[k]`."""
    for k, g in enumerate(indices):
        apply_block_steps(blocks.loss, out[k], blocks.starts[g], blocks.starts[g + 1], coef)


@jit_no_alloc
def gather_scaled_rows(matrix: Array, indices: Array, scales: Array, out: Array) -> None:
    """Set row k of `out` to `scales[k]` times row `indices[k]` of `matrix`, in one pass."""
    for k in range(len(indices)):
        row = matrix[indices[k]]
        scale = scales[k]
        for i in range(len(row)):
            out[k, i] = scale * row[i]


@jit_no_alloc
def _solve_quadratic_program(system: ReducedSystem, t: Array, is_factorized: bool, scratch: Array) -> bool:
    """Set `scratch[1]` to the step for the right-hand side `scratch[0]`, by block principal pivoting."""
    _, _, hessian, unit_steps, mask, factor = system
    rhs = scratch[0]
    step = scratch[1]
    packed = scratch[2]
    count = len(t)
    for _ in range(MAX_PIVOTING_ROUNDS):
        has_leaving_blocks = False
        for g in range(count):
            step[g] = 0.0 if mask[g] else -t[g] / unit_steps[g]
            has_leaving_blocks |= step[g] != 0
        size = 0
        for g in range(count):
            if mask[g]:
                packed[size] = rhs[g] - compute_dot(hessian[g], step, count * has_leaving_blocks)
                position = 0
                for other in range(0 if is_factorized else g + 1):
                    factor[size, position] = hessian[g, other]
                    position += mask[other]
                size += 1
        if not is_factorized and not factorize_in_place(factor, size, MIN_SQUARED_PIVOT):
            return False
        solve_lower(factor, packed, size)
        solve_lower_transposed(factor, packed, size)
        size = 0
        for g in range(count):
            if mask[g]:
                step[g] = packed[size]
                size += 1
        is_factorized = True
        for g in range(count):
            if (
                t[g] + unit_steps[g] * step[g] if mask[g] else compute_dot(hessian[g], step, count) - rhs[g]
            ) < 0:
                mask[g] = not mask[g]
                is_factorized = False
        if is_factorized:
            return True
    return False


@jit_no_alloc
def run_steps(
    blocks: BlockSet,
    system: ReducedSystem,
    y: Array,
    r: Array,
    t: Array,
    tolerance: float,
    columns: Array,
    row_errors: Array,
    scratch: Array,
) -> float:
    """Update `r` and `t` while the error exceeds `tolerance` and contracts, and return it: inf on failure.

    `columns` receives s and b, and the only row of `row_errors` receives y - r - X b.
    """
    n = len(y)
    errors = row_errors[0]
    rhs = scratch[0]
    step = scratch[1]
    previous_error = np.inf
    while True:
        for g in range(len(t)):
            step[g] = t[g] / (blocks.group_weights[g] + blocks.ridge_curvatures[g] * t[g])
        for i in range(n):
            errors[i] = y[i] - r[i]
        apply_dual_map(blocks, r, step, columns, row_errors)
        error = math.sqrt(compute_dot(errors, errors, n))
        for g in range(len(t)):
            thresholded = columns[0][blocks.starts[g] : blocks.starts[g + 1]]
            limit = blocks.group_weights[g] + blocks.ridge_curvatures[g] * t[g]
            rhs[g] = (
                math.sqrt(compute_dot(thresholded, thresholded, len(thresholded))) - limit
            ) / blocks.scales[g]
            error = max(error, abs(rhs[g]) if t[g] > 0 else rhs[g])
        if not tolerance < error < MAX_CONTRACTION * previous_error:
            return error

        solve_lower(system.L, errors, n)
        for g in range(len(t)):
            rhs[g] += compute_dot(system.W[g], errors, n)
        if not _solve_quadratic_program(system, t, previous_error < np.inf, scratch):
            return np.inf
        for g in range(len(t)):
            length = step[g]
            t[g] = t[g] + system.unit_steps[g] * length if system.support_mask[g] else 0.0
            for i in range(n):
                errors[i] -= length * system.W[g, i]
        solve_lower_transposed(system.L, errors, n)
        for i in range(n):
            r[i] += errors[i]
        previous_error = error
