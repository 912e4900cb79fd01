"""The compiled loops of the active-set method on the runs of a chain. `runs` states the method."""

from typing import NamedTuple

import numpy as np

from l1forms.paths.batch.pivoting_kernels import add_multiple, compute_dot
from l1forms.utils.jit import jit_fastmath, jit_no_alloc
from l1forms.utils.typing import Array

MIN_SQUARED_PIVOT = 1e-14  # relative; with it, the Newton step on a singular face follows a null vector
MIN_VIOLATION_FRACTION = 0.5  # of the largest violation, for the other intervals that one step releases
MAX_BLOCKED_STEP = 1 - 1e-16  # the float below 1
RUNNING, OPTIMAL, FAILED = 0, 1, 2
START, STOP = 0, 1
NEGATIVE, POSITIVE = 0, 1


class Weights(NamedTuple):
    """The slopes of the penalty at one point of the grid."""

    coefs: Array  # indexed by NEGATIVE or POSITIVE, and coefficient; inf for a sign that a bound excludes
    edges: Array


class RunState(NamedTuple):
    """A point on its face, and the Cholesky factor of the Gram matrix of the free runs.

    Edge j joins the coefficients j - 1 and j. An edge of weight 0, such as 0 or p, is never fused.
    """

    columns: Array  # X', whitened
    y: Array
    column_norms: Array  # positive even for a zero column, so that its ties are within the margin
    coef: Array
    signs: Array  # 0 where the coefficient is fixed at 0
    jump_signs: Array  # 0 on a fused edge
    correlations: Array  # X'r
    run_sums: Array  # row j is the sum of the columns of the free run that starts at j
    run_bounds: Array  # indexed by START or STOP, and column of the factor
    run_count: Array  # one integer
    factor: Array  # upper triangular


@jit_fastmath
def run_steps(state: RunState, weights: Weights, tolerance: float, y_norm: float, step_count: int) -> int:
    """Minimize on up to `step_count` faces, and return the status. `tolerance` is the certificate's."""
    p = len(state.coef)
    residuals = np.empty(len(state.y))
    direction = np.empty(p)
    work = np.empty(len(state.factor))
    is_listed = np.empty(p, np.bool_)
    descents = np.empty(p)
    has_zero_kink = weights.coefs.max() > 0
    was_optimal = False
    for _ in range(step_count):
        _compute_descents(state, weights, descents)
        step_length = 0.0
        while step_length < 1:  # each shortened step removes a free run
            if not _update_factor(state, is_listed, work):
                return FAILED
            _compute_newton_step(state, descents, work, direction)
            step_length = _take_step(state, weights.edges, direction, has_zero_kink)
            descents *= 1 - step_length  # exact for the sum over each free run
        _compute_residuals(state, residuals)
        np.dot(state.columns, residuals, state.correlations)
        margin = tolerance * (y_norm + compute_dot(state.column_norms, np.abs(state.coef)))
        if not np.isfinite(margin):
            return FAILED
        violations, intervals = find_violations(state, weights, margin, False)
        is_optimal = not violations.any()
        if is_optimal and was_optimal:  # the second step is an iterative refinement
            return OPTIMAL
        if not is_optimal:
            _release_intervals(state, violations, intervals)
        was_optimal = is_optimal
    return RUNNING


@jit_fastmath
def find_violations(
    state: RunState, weights: Weights, margin: float, skips_free_runs: bool
) -> tuple[Array, Array]:
    """Return, for each run, the steepest descent along an interval in it, and that (start, stop, sign).

    The derivative is increased by `margin` times each column's norm. A run without a descent has 0.
    """
    p = len(state.coef)
    edge_weights = weights.edges
    violations = np.zeros(p)
    intervals = np.zeros((p, 3), np.int64)
    count = start = 0
    while start < p:
        stop = _find_run_stop(state, start)
        run_sign = state.signs[start]
        for sign in (-1, 1):
            slope = sign * run_sign if run_sign else 1
            side = POSITIVE if (run_sign or sign) > 0 else NEGATIVE
            from_start = sign * state.jump_signs[start] * edge_weights[start]
            from_inside = np.inf  # the least derivative of the intervals that start after `start`
            inside_start = start
            for j in range(start, stop):
                if j > start and edge_weights[j] < from_inside:
                    from_inside = edge_weights[j]
                    inside_start = j
                change = slope * weights.coefs[side, j] - sign * state.correlations[j]
                change += margin * state.column_norms[j]
                from_start += change
                from_inside += change
                is_last = j + 1 == stop
                is_inside = from_inside < from_start or (is_last and skips_free_runs and run_sign != 0)
                derivative = from_inside if is_inside else from_start
                derivative += edge_weights[j + 1] * (-sign * state.jump_signs[stop] if is_last else 1)
                if -derivative > violations[count]:
                    violations[count] = -derivative
                    intervals[count, 0] = inside_start if is_inside else start
                    intervals[count, 1] = j + 1
                    intervals[count, 2] = sign
        if violations[count] > 0:
            norms = state.column_norms[intervals[count, 0] : intervals[count, 1]]
            violations[count] /= np.sqrt(compute_dot(norms, norms))
        count += 1
        start = stop
    return violations[:count], intervals[:count]


@jit_fastmath
def _release_intervals(state: RunState, violations: Array, intervals: Array) -> None:
    """Make runs of the most violating intervals: at least one, and more while the face can be nonsingular."""
    max_count = max((len(state.y) - state.run_count[0]) // 2, 1)
    min_violation = MIN_VIOLATION_FRACTION * violations.max()
    for _ in range(max_count):
        index = violations.argmax()
        if violations[index] < min_violation:
            break
        violations[index] = 0.0
        start, stop, sign = intervals[index]
        state.jump_signs[start] = state.jump_signs[start] or sign
        state.jump_signs[stop] = state.jump_signs[stop] or -sign
        state.signs[start:stop] = state.signs[start] or sign


@jit_no_alloc
def _find_run_stop(state: RunState, start: int) -> int:
    stop = start + 1
    while state.jump_signs[stop] == 0:
        stop += 1
    return stop


@jit_no_alloc
def _compute_residuals(state: RunState, residuals: Array) -> None:
    for i in range(len(residuals)):
        residuals[i] = state.y[i]
    for k in range(state.run_count[0]):
        start = state.run_bounds[START, k]
        add_multiple(residuals, -state.coef[start], state.run_sums[start])


@jit_no_alloc
def _compute_descents(state: RunState, weights: Weights, descents: Array) -> None:
    """Set `descents` to minus the gradient of the objective on the face."""
    for j in range(len(descents)):
        sign = state.signs[j]
        descents[j] = state.jump_signs[j + 1] * weights.edges[j + 1] - state.jump_signs[j] * weights.edges[j]
        if sign:
            descents[j] += state.correlations[j] - sign * weights.coefs[POSITIVE if sign > 0 else NEGATIVE, j]


@jit_no_alloc
def _compute_newton_step(state: RunState, descents: Array, step: Array, direction: Array) -> None:
    """Set `step` for the free runs, and `direction` for all coefficients."""
    count = state.run_count[0]
    for k in range(count):
        step[k] = 0.0
        for j in range(state.run_bounds[START, k], state.run_bounds[STOP, k]):
            step[k] += descents[j]
    _solve_transposed(state.factor, step[:count])
    direction[:] = 0.0
    for k in range(count - 1, -1, -1):
        row = state.factor[k]
        step[k] = (step[k] - compute_dot(row[k + 1 : count], step[k + 1 : count])) / row[k]
        direction[state.run_bounds[START, k] : state.run_bounds[STOP, k]] = step[k]


@jit_no_alloc
def _take_step(state: RunState, edge_weights: Array, direction: Array, has_zero_kink: bool) -> float:
    """Move along `direction` until two runs meet or one reaches 0, and return the step length, up to 1."""
    coef = state.coef
    signs = state.signs
    jump_signs = state.jump_signs
    step_length = 1.0
    blocking_index = -1
    is_zeroed = False
    for j in range(len(coef)):
        if jump_signs[j] == 0:
            continue
        rate = -signs[j] * direction[j]
        if has_zero_kink and rate > 0 and signs[j] * coef[j] < step_length * rate:
            step_length = max(signs[j] * coef[j] / rate, 0.0)
            blocking_index = j
            is_zeroed = True
        rate = jump_signs[j] * (direction[j - 1] - direction[j]) if edge_weights[j] else 0.0
        gap = jump_signs[j] * (coef[j] - coef[j - 1])
        if rate > 0 and gap < step_length * rate:
            step_length = max(gap / rate, 0.0)
            blocking_index = j
            is_zeroed = signs[j] != signs[j - 1]
            if is_zeroed and signs[j] == 0:
                blocking_index = j - 1
    add_multiple(coef, step_length, direction)
    if blocking_index < 0:
        return 1.0
    start = blocking_index
    if not is_zeroed:
        jump_signs[start] = 0
    while jump_signs[start] == 0:
        start -= 1
    stop = _find_run_stop(state, start)
    coef[start:stop] = 0.0 if is_zeroed else coef[start]
    if is_zeroed:
        signs[start:stop] = 0
        for edge in start, stop:
            if edge_weights[edge] and signs[edge - 1] == signs[edge]:
                jump_signs[edge] = 0
    return min(step_length, MAX_BLOCKED_STEP)


@jit_no_alloc
def _update_factor(state: RunState, is_listed: Array, column: Array) -> bool:
    """Make the factor's columns the free runs of the face. Return False if they exceed its capacity."""
    is_listed[:] = False
    for k in range(state.run_count[0] - 1, -1, -1):
        start = state.run_bounds[START, k]
        is_free_start = state.signs[start] != 0 and state.jump_signs[start] != 0
        if is_free_start and _find_run_stop(state, start) == state.run_bounds[STOP, k]:
            is_listed[start] = True
        else:
            _remove_run(state, k)
    for start in range(len(is_listed)):
        if state.jump_signs[start] != 0 and state.signs[start] != 0 and not is_listed[start]:
            if state.run_count[0] == len(state.factor):
                return False
            _append_run(state, start, _find_run_stop(state, start), column)
    return True


@jit_no_alloc
def _remove_run(state: RunState, index: int) -> None:
    """Delete column `index` of the factor, and restore the triangle by Givens rotations."""
    R = state.factor
    count = state.run_count[0] - 1
    for k in range(count + 1):
        row = R[k, max(index, k - 1) : count + 1]
        for j in range(len(row) - 1):
            row[j] = row[j + 1]
    for k in range(index, count):
        upper = R[k, k:count]
        lower = R[k + 1, k:count]
        norm = np.sqrt(upper[0] ** 2 + lower[0] ** 2)
        cosine = upper[0] / norm
        sine = lower[0] / norm
        for j in range(len(upper)):
            upper[j], lower[j] = cosine * upper[j] + sine * lower[j], cosine * lower[j] - sine * upper[j]
        for side in START, STOP:
            state.run_bounds[side, k] = state.run_bounds[side, k + 1]
    state.run_count[0] = count


@jit_no_alloc
def _append_run(state: RunState, start: int, stop: int, column: Array) -> None:
    count = state.run_count[0]
    total = state.run_sums[start]
    total[:] = 0.0
    for j in range(start, stop):
        add_multiple(total, 1.0, state.columns[j])
    column = column[:count]
    for k in range(count):
        column[k] = compute_dot(state.run_sums[state.run_bounds[START, k]], total)
    _solve_transposed(state.factor, column)
    for k in range(count):
        state.factor[k, count] = column[k]
    norms = state.column_norms[start:stop]
    min_square = MIN_SQUARED_PIVOT * compute_dot(norms, norms)
    square = compute_dot(total, total) - compute_dot(column, column)
    state.factor[count, count] = np.sqrt(max(square, min_square))
    state.run_bounds[START, count] = start
    state.run_bounds[STOP, count] = stop
    state.run_count[0] = count + 1


@jit_no_alloc
def _solve_transposed(R: Array, values: Array) -> None:
    """Overwrite `values` with the solution of R'x = `values`, for the leading block of R."""
    for k in range(len(values)):
        values[k] /= R[k, k]
        add_multiple(values[k + 1 :], -values[k], R[k, k + 1 : len(values)])
