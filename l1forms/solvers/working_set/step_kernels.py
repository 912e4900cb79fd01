"""The numba loops for steps other than epochs, in the notation of `kernels`."""

import math

import numpy as np

from l1forms.linalg.dense_kernels import compute_dot, factorize_in_place, solve_lower, solve_lower_transposed
from l1forms.solvers.working_set.kernels import GRAM, GROUP, L1, LOWER, SQUARED, UPPER, LossData, update_state
from l1forms.utils.jit import jit_no_alloc
from l1forms.utils.typing import Array

ANDERSON_REGULARIZATION = 1e-10


@jit_no_alloc
def compute_anderson_step(iterate_history: Array, column_norms: Array, gram: Array, out: Array) -> bool:
    """Set `out` to the extrapolation minus the last row of `iterate_history`. Return False if there is none.

    `gram` is scratch space with as many rows and columns as `iterate_history` has rows.
    """
    count = len(iterate_history) - 1
    weights = gram[count]
    for i in range(count):
        weights[i] = 1.0
        for j in range(len(column_norms)):
            out[j] = (iterate_history[i + 1, j] - iterate_history[i, j]) * column_norms[j] * column_norms[j]
        for k in range(i + 1):
            total = 0.0
            for j in range(len(column_norms)):
                total += out[j] * (iterate_history[k + 1, j] - iterate_history[k, j])
            gram[i, k] = total
        gram[i, i] *= 1 + ANDERSON_REGULARIZATION
    if count < 2 or not gram[0, 0] > 0 or not factorize_in_place(gram, count, ANDERSON_REGULARIZATION / 2):
        return False
    solve_lower(gram, weights, count)
    weight_sum = compute_dot(weights, weights, count)
    solve_lower_transposed(gram, weights, count)
    for j in range(len(out)):
        out[j] = 0.0
    for i in range(count - 1):
        weight = weights[i] / weight_sum
        for j in range(len(out)):
            out[j] += weight * (iterate_history[i + 1, j] - iterate_history[count, j])
    return True


@jit_no_alloc
def try_step(
    loss: LossData,
    state: Array,
    coef: Array,
    penalty_weights: Array,
    bounds: Array,
    starts: Array,
    error_bounds: Array,
    unit_weights: Array,
    step: Array,
    new_coef: Array,
    state_change: Array,
) -> bool:
    """Take `step` unless the objective increases by more than `error_bounds` @ |step|, and return whether so.

    Blocks that cross 0 become 0. Each change of the objective is computed as a multiple of the step, which
    avoids cancellation. `unit_weights` is sqrt(w / sum w). `state_change` must be 0, and the last three
    arguments are overwritten.
    """
    increase = 0.0
    for g in range(len(starts) - 1):
        start = np.uintp(starts[g])
        stop = np.uintp(starts[g + 1])
        product = 0.0
        for j in range(start, stop):
            new_coef[j] = coef[j] + step[j]
            if penalty_weights[L1, j] > 0 and new_coef[j] * np.sign(coef[j]) < 0:
                new_coef[j] = 0.0
            product += coef[j] * new_coef[j]
        group_weight = penalty_weights[GROUP, start]
        old_squares = new_squares = square_changes = 0.0
        for j in range(start, stop):
            value = 0.0 if group_weight > 0 and product < 0 else new_coef[j]
            new_coef[j] = value = min(max(value, bounds[LOWER, j]), bounds[UPPER, j])
            step[j] = value - coef[j]
            square_change = step[j] * (value + coef[j])
            increase += penalty_weights[L1, j] * (abs(value) - abs(coef[j]))
            increase += penalty_weights[SQUARED, j] * square_change - error_bounds[j] * abs(step[j])
            old_squares += coef[j] * coef[j]
            new_squares += value * value
            square_changes += square_change
        if group_weight != 0 and square_changes != 0:
            increase += group_weight * square_changes / (math.sqrt(old_squares) + math.sqrt(new_squares))
    update_state(loss, state_change, step)
    if loss.layout == GRAM:
        increase -= compute_dot(step, state, len(step)) + compute_dot(step, state_change, len(step)) / 2
    else:
        for i in range(len(unit_weights)):
            state_change[i] -= state_change[-1] * unit_weights[i]
            increase += state_change[i] * (state[i] + state_change[i] / 2)
        state_change[-1] = 0.0
    if not increase <= 0:
        return False
    for j in range(len(coef)):
        coef[j] = new_coef[j]
    for i in range(len(state)):
        state[i] += state_change[i]
    return True


@jit_no_alloc
def add_outer_products(indptr: Array, indices: Array, data: Array, out: Array) -> None:
    """Add B B' to `out`, for the CSC matrix B with unsigned indices."""
    for column in range(len(indptr) - 1):
        for position in range(indptr[column], indptr[column + 1]):
            row = out[indices[position]]
            for other in range(indptr[column], indptr[column + 1]):
                row[indices[other]] += data[position] * data[other]
