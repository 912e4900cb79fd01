"""The numba kernels of the working-set solver: block coordinate descent for

    minimize  RSS(b)/2 + sum_j a_j |b_j| + sum_j q_j b_j² + sum_g c_g ||b_g||
    subject to  lower <= b <= upper.

The bounds of a column in a group are 0 or infinite, so that the projection on them commutes with shrinkage.
`penalty_weights` has the rows a, q and c, with c_g repeated for each column of group g. The columns form
blocks, each a group or a single column. Block g has the columns `starts[g]` to `starts[g + 1]`.

Reference: Friedman, Hastie and Tibshirani (2010), "Regularization paths for generalized linear models via
coordinate descent", Journal of Statistical Software 33(1).
"""

import math
from typing import NamedTuple

import numpy as np

from l1forms.utils.arrays import EPS
from l1forms.utils.jit import jit_inline, jit_no_alloc
from l1forms.utils.typing import Array

GRAM, DENSE, SPARSE = range(3)  # the layouts of `LossData`
L1, SQUARED, GROUP = range(3)  # the rows of `penalty_weights`
LOWER, UPPER = range(2)  # the rows of `bounds`
INNER_STEPS = 4  # on a group with a cached Gram matrix, for each pass over its columns
GROUP_GAIN_FRACTION = 0.5  # within an epoch; with the full gain, the steps of the groups oscillate
ROW_SUM_FRACTION = 0.6  # of a bound on the largest eigenvalue; the steps converge for any above 0.5
MAX_CURVATURE_RATIO = 1.5  # of the observed curvature to the Lipschitz estimate, for a step to be accepted


class LossData(NamedTuple):
    """RSS/2 in one of three layouts. A vector `state` is updated with the coefficients, and determines X'r.

    GRAM: `matrix` is X'X, and the state is X'r.
    DENSE: X' consists of the rows `indices` of `matrix`.
    SPARSE: `indices`, `indptr` and `data` are X in CSC format.

    In the last two, X is not centered, so the Gram matrix is X'X - e e' with e = `means`. That is equivalent
    to one more row of X with a negative weight. The state is r, followed by the entry for that row.
    """

    layout: int
    matrix: Array = np.empty((0, 0))
    means: Array = np.empty(0)
    indices: Array = np.empty(0, np.uintp)
    indptr: Array = np.empty(0, np.uintp)
    data: Array = np.empty(0)


class MultiplierUpdate(NamedTuple):
    """A constraint P(b) <= `radius` whose multiplier is updated during the epochs."""

    term_weights: Array  # the penalty weights of P at lam = 1
    radius: float = 0.0  # 0 for no constraint
    shift: float = 0.0  # the multiplier minus the lam that is included in `penalty_weights`
    min_shift: float = 0.0


@jit_inline
def _compute_correlation(loss: LossData, state: Array, j: int | np.uintp) -> float:
    """Return x_j'r."""
    layout, matrix, means, indices, indptr, data = loss
    if layout == GRAM:
        return state[j]
    total = 0.0
    if layout == DENSE:
        row = indices[j]
        for i in range(matrix.shape[1]):
            total += matrix[row, i] * state[i]
    else:
        for k in range(indptr[j], indptr[j + np.uintp(1)]):
            total += data[k] * state[indices[k]]
    return total - means[j] * state[-1]


@jit_inline
def _get_row_index(loss: LossData, j: int | np.uintp) -> np.uintp:
    """Return the row of `matrix` for column j, in the layouts GRAM and DENSE."""
    return loss.indices[j] if loss.layout == DENSE else np.uintp(j)


@jit_inline
def _apply_step(loss: LossData, state: Array, j: int | np.uintp, step: float) -> None:
    """Update `state` for b_j += step."""
    layout, matrix, means, indices, indptr, data = loss
    if layout == SPARSE:
        for k in range(indptr[j], indptr[j + np.uintp(1)]):
            state[indices[k]] -= step * data[k]
    else:
        row = _get_row_index(loss, j)
        for i in range(matrix.shape[1]):
            state[i] -= step * matrix[row, i]
    if layout != GRAM:
        state[-1] -= step * means[j]


@jit_inline
def _multiply_four_rows(matrix: Array, rows: tuple[np.uintp, ...], vector: Array) -> tuple[float, ...]:
    """Return the product of each of four rows with the leading entries of `vector`, which is read once."""
    row0, row1, row2, row3 = rows
    sum0 = sum1 = sum2 = sum3 = 0.0
    for i in range(matrix.shape[1]):
        entry = vector[i]
        sum0 += matrix[row0, i] * entry
        sum1 += matrix[row1, i] * entry
        sum2 += matrix[row2, i] * entry
        sum3 += matrix[row3, i] * entry
    return sum0, sum1, sum2, sum3


@jit_inline
def _step_and_correlate(loss: LossData, state: Array, j: int | np.uintp, step: float, k: np.uintp) -> float:
    """Update `state` for b_j += step, and return x_k'r. For dense columns, one pass over r does both."""
    layout, matrix, means, rows = loss[:4]
    if step == 0 or layout != DENSE:
        if step != 0:
            _apply_step(loss, state, j, step)
        return _compute_correlation(loss, state, k)
    stepped_row = rows[j]
    row = rows[k]
    total = 0.0
    for i in range(matrix.shape[1]):
        residual = state[i] = state[i] - step * matrix[stepped_row, i]
        total += matrix[row, i] * residual
    state[-1] -= step * means[j]
    return total - means[k] * state[-1]


@jit_inline
def compute_block_correlations(loss: LossData, state: Array, start: int, stop: int, out: Array) -> None:
    """Set out[j] = x_j'r over a range. Dense columns are unrolled by four, to read r less often."""
    layout, matrix, means, indices = loss[:4]
    while layout == DENSE and start + 4 <= stop:
        rows = indices[start], indices[start + 1], indices[start + 2], indices[start + 3]
        for total in _multiply_four_rows(matrix, rows, state):
            out[start] = total - means[start] * state[-1]
            start += 1
    for j in range(start, stop):
        out[j] = _compute_correlation(loss, state, j)


@jit_inline
def apply_block_steps(loss: LossData, state: Array, start: int, stop: int, steps: Array) -> None:
    """Update `state` for b_j += steps[j] over a range. Dense rows of `matrix` are unrolled by four."""
    layout, matrix, means = loss[:3]
    while layout != SPARSE and start + 4 <= stop and steps[start] != 0:
        row0 = _get_row_index(loss, start)
        row1 = _get_row_index(loss, start + 1)
        row2 = _get_row_index(loss, start + 2)
        row3 = _get_row_index(loss, start + 3)
        step0 = steps[start]
        step1 = steps[start + 1]
        step2 = steps[start + 2]
        step3 = steps[start + 3]
        for i in range(matrix.shape[1]):
            state[i] -= (
                step0 * matrix[row0, i]
                + step1 * matrix[row1, i]
                + step2 * matrix[row2, i]
                + step3 * matrix[row3, i]
            )
        if layout == DENSE:
            state[-1] -= _compute_dot(steps, means, start, start + 4)
        start += 4
    for j in range(start, stop):
        if steps[j] != 0:
            _apply_step(loss, state, j, steps[j])


@jit_no_alloc
def update_state(loss: LossData, state: Array, steps: Array) -> None:
    """Update `state` for b += steps."""
    apply_block_steps(loss, state, 0, len(steps), steps)


@jit_no_alloc
def compute_correlations(loss: LossData, state: Array, out: Array) -> None:
    """Set `out` to X'r."""
    compute_block_correlations(loss, state, 0, len(out), out)


@jit_no_alloc
def run_unpenalized_epoch(loss: LossData, state: Array, coef: Array, step_sizes: Array) -> None:
    """Set b_j += `step_sizes[j]` x_j'r for each column in turn."""
    for j in range(np.uintp(len(coef))):
        if step_sizes[j] != 0:
            step = step_sizes[j] * _compute_correlation(loss, state, j)
            coef[j] += step
            _apply_step(loss, state, j, step)


@jit_no_alloc
def compute_group_grams(
    loss: LossData, state: Array, starts: Array, column_norms: Array, grams: Array, lipschitz_constants: Array
) -> None:
    """Set row j of `grams` to x_j'X_g, for each group that fits in a row and whose first entry there is 0.

    Each L_g is set above half of its group's absolute row sums. `state` is 0 before and after.
    """
    for g in range(len(starts) - 1):
        start = starts[g]
        stop = starts[g + 1]
        has_gram = 1 < stop - start <= grams.shape[1]
        if has_gram and grams[start, 0] == 0:
            _compute_group_gram(loss, state, start, stop, grams)
        lipschitz_constants[g] = 0.0
        for j in range(start, stop):
            row_sum = 0.0
            for i in range(stop - start if has_gram else 0):
                row_sum += abs(grams[j, i])
            estimate = max(column_norms[j] * column_norms[j], ROW_SUM_FRACTION * row_sum)
            lipschitz_constants[g] = max(lipschitz_constants[g], estimate)


@jit_inline
def _compute_group_gram(loss: LossData, state: Array, start: int, stop: int, grams: Array) -> None:
    layout, matrix, means, indices = loss[:4]
    if layout == DENSE:
        for first in range(start, stop, 4):
            last = min(first + 3, stop - 1)
            rows = indices[first], indices[min(first + 1, last)], indices[min(first + 2, last)], indices[last]
            for j in range(first, stop):
                products = _multiply_four_rows(matrix, rows, matrix[indices[j]])
                for i in range(first, last + 1):
                    grams[i, j - start] = grams[j, i - start] = products[i - first] - means[i] * means[j]
        return
    for j in range(start, stop):
        if layout == SPARSE:
            _apply_step(loss, state, j, -1.0)
        for i in range(j, stop):
            product = matrix[j, i] if layout == GRAM else _compute_correlation(loss, state, i)
            grams[i, j - start] = grams[j, i - start] = product
        if layout == SPARSE:
            _apply_step(loss, state, j, 1.0)


@jit_inline
def _compute_dot(left: Array, right: Array, start: int, stop: int) -> float:
    """Return the inner product over a range. Unsigned indices need no wraparound, so the loop vectorizes."""
    total = 0.0
    for j in range(np.uintp(start), np.uintp(stop)):
        total += left[j] * right[j]
    return total


@jit_no_alloc
def run_epochs(
    loss: LossData,
    state: Array,
    coef: Array,
    penalty_weights: Array,
    bounds: Array,
    starts: Array,
    column_norms: Array,
    lipschitz_constants: Array,
    group_grams: Array,
    tolerance: float,
    max_epochs: int,
    update: MultiplierUpdate,
    iterate_history: Array,
    scratch: Array,
) -> tuple[float, float]:
    """Repeat b_g <- prox(b_g + X_g'r / L_g) over all blocks, until no scaled step exceeds `tolerance`.

    `lipschitz_constants` is the loss's contribution to L_g. A group with rows in `group_grams` takes
    INNER_STEPS steps on that matrix. For any other group, a step that is longer than the previous one and has
    a curvature far above L_g is reverted, and L_g is increased.

    If `update.radius` > 0, the method of multipliers runs concurrently: lam is increased by
    shift + gain (P - radius), and after each epoch that sum is the new shift. The rows of `iterate_history`
    receive the coefficients and the shift of the last epochs.

    Return the largest scaled step of the last epoch, and the shift.
    """
    term_weights, radius, shift, min_shift = update
    correlations = scratch[0]
    steps = scratch[1]
    block_penalties = scratch[2]
    previous_squared_steps = scratch[3]
    new_coef = scratch[4]
    max_step = np.inf
    gain = 0.0
    excess = 0.0
    group_count = _count_leading_groups(starts, penalty_weights, term_weights)
    max_scaled_weight = 0.0
    for j in range(len(coef) if radius > 0 else 0):
        if column_norms[j] > 0:
            weight = term_weights[L1, j] + term_weights[GROUP, j]
            max_scaled_weight = max(max_scaled_weight, weight / column_norms[j])
    for epoch in range(max_epochs):
        if radius > 0:
            gain = _compute_gain(coef, term_weights, starts, lipschitz_constants, block_penalties)
            excess = -radius
            for g in range(len(lipschitz_constants)):
                excess += block_penalties[g]
        max_step = 0.0
        for g in range(group_count):
            start = starts[g]
            stop = starts[g + 1]
            first = np.uintp(start)  # an unsigned index needs no wraparound
            lam_shift = max(shift + GROUP_GAIN_FRACTION * gain * excess, min_shift)
            curvature = lipschitz_constants[g]
            group_weight = penalty_weights[GROUP, first] + lam_shift * term_weights[GROUP, first]
            has_gram = 1 < stop - start <= group_grams.shape[1]
            last = np.uintp(stop)
            for j in range(first, last):
                curvature = max(curvature, lipschitz_constants[g] + 2 * penalty_weights[SQUARED, j])
                new_coef[j] = coef[j]
            compute_block_correlations(loss, state, start, stop, correlations)

            # Proximal gradient steps: soft thresholding, sign constraints, group shrinkage, then bounds.
            for remaining in range(INNER_STEPS - 1 if has_gram else 0, -1, -1):
                sum_squares = 0.0
                for j in range(first, last):
                    threshold = penalty_weights[L1, j] + lam_shift * term_weights[L1, j]
                    target = correlations[j] + (curvature - 2 * penalty_weights[SQUARED, j]) * new_coef[j]
                    steps[j] = target - min(max(target, -threshold), threshold)
                    if (bounds[LOWER, j] >= 0 and target < 0) or (bounds[UPPER, j] <= 0 and target > 0):
                        steps[j] = 0.0
                    sum_squares += steps[j] * steps[j]
                shrinkage = 1 / curvature if curvature > 0 else 0.0
                if group_weight != 0:
                    shrinkage *= 1 - group_weight / max(math.sqrt(sum_squares), group_weight)
                has_moved = False
                for j in range(first, last):
                    value = min(max(shrinkage * steps[j], bounds[LOWER, j]), bounds[UPPER, j])
                    steps[j] = value - new_coef[j]
                    new_coef[j] = value
                    has_moved |= steps[j] != 0
                if not (remaining and has_moved):
                    break
                for j in range(first, last):
                    change = 0.0
                    for i in range(last - first):
                        change += group_grams[j, i] * steps[first + i]
                    correlations[j] -= change

            squared_step = 0.0
            for j in range(first, last):
                steps[j] = new_coef[j] - coef[j]
                coef[j] = new_coef[j]
                squared_step += steps[j] * steps[j]
                scaled_step = (abs(steps[j]) - 2 * EPS * abs(coef[j])) * curvature
                if scaled_step > max_step * column_norms[j] and column_norms[j] > 0:
                    max_step = scaled_step / column_norms[j]
            apply_block_steps(loss, state, start, stop, steps)

            # Backtracking on L_g.
            is_growing = squared_step > previous_squared_steps[g]
            previous_squared_steps[g] = squared_step
            if stop - start > 1 and is_growing and not has_gram:
                observed_curvature = 0.0
                for j in range(start, stop):
                    correlation_change = correlations[j] - _compute_correlation(loss, state, j)
                    observed_curvature += steps[j] * correlation_change / squared_step
                if observed_curvature > MAX_CURVATURE_RATIO * curvature:
                    trace = _compute_dot(column_norms, column_norms, start, stop)
                    lipschitz_constants[g] = min(observed_curvature, trace)
                    previous_squared_steps[g] = 0.0
                    max_step = max(max_step, 2 * tolerance)  # the block has not converged
                    for j in range(start, stop):
                        coef[j] -= steps[j]
                        _apply_step(loss, state, j, -steps[j])
            if radius > 0 and squared_step > 0:
                excess += _compute_block_penalty(coef, term_weights, start, stop) - block_penalties[g]

        column_step, excess = _sweep_single_columns(
            loss,
            state,
            coef,
            penalty_weights,
            bounds,
            column_norms,
            lipschitz_constants[group_count:],
            MultiplierUpdate(term_weights, radius, shift, min_shift),
            gain,
            excess,
        )
        max_step = max(max_step, column_step)

        shift_change = max(shift + gain * excess, min_shift) - shift
        shift += shift_change
        row = max(epoch + len(iterate_history) - max_epochs, 0)
        iterate_history[row, len(coef)] = shift
        for j in range(len(coef)):
            iterate_history[row, j] = coef[j]
        max_step = max(max_step, abs(shift_change) * max_scaled_weight)
        if max_step <= tolerance:
            break
    return max_step, shift


@jit_inline
def _count_leading_groups(starts: Array, penalty_weights: Array, term_weights: Array) -> int:
    """Return the number of blocks after which each is a single column with no group weight."""
    for g in range(len(starts) - 1, 0, -1):
        start = starts[g - 1]
        if starts[g] - start > 1 or penalty_weights[GROUP, start] != 0 or term_weights[GROUP, start] != 0:
            return g
    return 0


@jit_inline
def _sweep_single_columns(
    loss: LossData,
    state: Array,
    coef: Array,
    penalty_weights: Array,
    bounds: Array,
    column_norms: Array,
    curvatures: Array,
    update: MultiplierUpdate,
    gain: float,
    excess: float,
) -> tuple[float, float]:
    """Step in each of the last len(`curvatures`) columns. Return the largest scaled step, and P - radius."""
    term_weights, radius, shift, min_shift = update
    first = np.uintp(len(coef) - len(curvatures))
    last = np.uintp(len(coef) - 1)
    max_step = 0.0
    correlation = _compute_correlation(loss, state, first) if len(curvatures) else 0.0
    for j in range(first, np.uintp(len(coef))):
        previous = coef[j]
        curvature = curvatures[j - first]
        threshold = penalty_weights[L1, j]
        if radius > 0:
            threshold += max(shift + gain * excess, min_shift) * term_weights[L1, j]
        total_curvature = curvature + 2 * penalty_weights[SQUARED, j]
        step_size = 1 / total_curvature if total_curvature > 0 else 0.0
        target = correlation + curvature * previous
        value = (target - min(max(target, -threshold), threshold)) * step_size
        value = min(max(value, bounds[LOWER, j]), bounds[UPPER, j])
        step = value - previous
        correlation = _step_and_correlate(loss, state, j, step, min(j + np.uintp(1), last))
        if step != 0:
            coef[j] = value
            scaled_step = (abs(step) - 2 * EPS * abs(value)) * total_curvature
            if scaled_step > max_step * column_norms[j] and column_norms[j] > 0:
                max_step = scaled_step / column_norms[j]
            if radius > 0:
                excess += term_weights[L1, j] * (abs(value) - abs(previous))
    return max_step, excess


@jit_inline
def _compute_block_penalty(coef: Array, term_weights: Array, start: int, stop: int) -> float:
    """Return one block's contribution to P."""
    total = 0.0
    if term_weights[GROUP, start]:
        total = term_weights[GROUP, start] * math.sqrt(_compute_dot(coef, coef, start, stop))
    for j in range(start, stop):
        total += term_weights[L1, j] * abs(coef[j])
    return total


@jit_inline
def _compute_gain(
    coef: Array, term_weights: Array, starts: Array, lipschitz_constants: Array, block_penalties: Array
) -> float:
    """Fill `block_penalties`, and return a gain slightly below 1 / |dP/dlam| for one epoch."""
    support_sensitivity = 0.0
    max_sensitivity = 0.0
    is_separable = len(lipschitz_constants) == len(coef)
    for g in range(np.uintp(len(lipschitz_constants))):
        if is_separable:  # the other branch, in a form that vectorizes
            block_penalties[g] = (term_weights[L1, g] + term_weights[GROUP, g]) * abs(coef[g])
            squared_weight = term_weights[L1, g] ** 2 + term_weights[GROUP, g] ** 2
        else:
            block_penalties[g] = _compute_block_penalty(coef, term_weights, starts[g], starts[g + 1])
            squared_weight = term_weights[GROUP, starts[g]] * term_weights[GROUP, starts[g]]
            for j in range(starts[g], starts[g + 1]):
                squared_weight += term_weights[L1, j] * term_weights[L1, j]
        if lipschitz_constants[g] > 0:
            support_sensitivity += (block_penalties[g] > 0) * squared_weight / lipschitz_constants[g]
            max_sensitivity = max(max_sensitivity, squared_weight / lipschitz_constants[g])
    return 1 / (support_sensitivity + max_sensitivity) if max_sensitivity > 0 else 0.0


@jit_no_alloc
def delete_cholesky_column(R: Array, j: int) -> None:
    """Remove column j from R'R, by Givens rotations of row j of R into the rows below it."""
    for i in range(j + 1, len(R)):
        hypotenuse = math.sqrt(R[i, i] * R[i, i] + R[j, i] * R[j, i])
        cosine = R[i, i] / hypotenuse
        sine = R[j, i] / hypotenuse
        for k in range(np.uintp(i), np.uintp(len(R))):
            kept = R[i, k]
            removed = R[j, k]
            R[i, k] = cosine * kept + sine * removed
            R[j, k] = cosine * removed - sine * kept


@jit_no_alloc
def check_optimality(
    coef: Array,
    correlations: Array,
    penalty_weights: Array,
    bounds: Array,
    starts: Array,
    allowances: Array,
    min_slack: float,
    violating_mask: Array,
    free_mask: Array,
) -> bool:
    """Set `violating_mask` to the blocks that miss the KKT conditions by more than `allowances`.

    `free_mask` receives the columns that are neither at a kink nor at a bound. Return whether every
    inequality, except inside a nonzero group, has a slack of `min_slack` allowances.
    """
    is_strict = True
    for g in range(len(starts) - 1):
        norm = math.sqrt(_compute_dot(coef, coef, starts[g], starts[g + 1]))
        group_weight = penalty_weights[GROUP, starts[g]]
        curvature = group_weight / norm if norm > 0 else 0.0
        limit = group_weight if norm == 0 else 0.0
        min_squares = max_squares = 0.0
        for j in range(starts[g], starts[g + 1]):
            correlation = correlations[j] - (curvature + 2 * penalty_weights[SQUARED, j]) * coef[j]
            weight = penalty_weights[L1, j]
            lower = -np.inf if coef[j] <= bounds[LOWER, j] else (weight if coef[j] > 0 else -weight)
            upper = np.inf if coef[j] >= bounds[UPPER, j] else (-weight if coef[j] < 0 else weight)
            excess = max(correlation - upper, lower - correlation)
            free_mask[j] = lower == upper and limit == 0
            min_squares += 0.0 if excess <= allowances[j] else (excess - allowances[j]) ** 2
            max_squares += max(excess + min_slack * allowances[j], 0.0) ** 2
            is_strict &= group_weight > 0 or lower == upper or excess + min_slack * allowances[j] < 0
        violating_mask[g] = not min_squares <= limit * limit
        is_strict &= limit == 0 or max_squares < limit * limit
    return is_strict
