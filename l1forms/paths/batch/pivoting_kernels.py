"""The compiled loops of parametric principal pivoting. `pivoting` states the problem.

Each row has a value v and a dual u. An active row has sign 0, the input z = -v = 0 and the output x = u. An
inactive row has the sign of v, the input z = u at the bound on that side, and the output x = v. The symmetric
tableau T relates them by x = q - T z, and a pivot exchanges the input and the output of one row.

A pivot changes T by rank one. The changes are stored as T = `matrix` - V' diag(`scales`) V, for V =
`updates`, and are applied by matrix products when V is full. Only the upper block triangle of `matrix` is
kept up to date.
"""

from typing import NamedTuple

import numpy as np

from l1forms.utils.jit import jit_fastmath, jit_no_alloc
from l1forms.utils.typing import Array

MAX_UPDATES_PER_STEP = 3
STEPS_PER_REFINEMENT = 48
MAX_ERROR_GROWTH = 2000  # the sum of the gains over the steps and points since the last refinement
COLLINEARITY_TOLERANCE = 1e-14  # relative to each bound
BLOCK_SIZE = 128  # rows of `matrix` that one matrix product updates
LOWER, UPPER = 0, 1  # indices of the two bounds of a dual
END, RATE = 0, 1  # a quantity is END - r RATE, where r is the remaining fraction of the segment


class Tableau(NamedTuple):
    """The state of the method. Initially the first `coef_count` rows are active, and the others inactive."""

    initial_matrix: Array
    initial_constants: Array
    coef_count: int
    min_pivot: float  # a smaller entry of the tableau is treated as zero in the choice of a pivot
    tolerance: float  # for an infeasible output
    matrix: Array
    updates: Array
    scales: Array
    update_count: Array  # one integer
    gain: Array  # one number: the largest inverse pivot so far, which amplifies rounding errors
    signs: Array
    outputs: Array  # indexed by END or RATE, and row
    bounds: Array  # indexed by END or RATE, LOWER or UPPER, and row


@jit_fastmath
def solve_points(
    tableau: Tableau, bounds: Array, radius_weights: Array, knots: Array, outputs: Array, signs: Array
) -> int:
    """Move to each of `bounds` in turn, and write its `outputs` and `signs`. Return how many were reached.

    `knots` has a row for each step that a segment may take. Unless `radius_weights` is empty, that row
    receives the remaining fraction after the step, and the sum of `radius_weights` times |v| there.
    """
    row_count = len(tableau.signs)
    work = np.empty((2, row_count))
    error_growth = np.inf
    for point_index in range(len(bounds)):
        _start_segment(tableau, bounds[point_index], error_growth < np.inf, work)
        remaining = 1.0
        for step in range(len(knots)):
            row, remaining = _find_event(tableau, remaining)
            knots[step, 0] = remaining
            knots[step, 1] = _compute_radius(tableau, radius_weights, remaining)
            error_growth += tableau.gain[0]
            if row < 0:
                break
            if tableau.update_count[0] + MAX_UPDATES_PER_STEP > len(tableau.scales):
                _apply_updates(tableau)
            if step + 1 == len(knots) or not _process_event(tableau, row, remaining, work):
                return point_index
            if (step + 1) % STEPS_PER_REFINEMENT == 0:
                _refine_outputs(tableau, work)  # rounding errors in dependent rows can cause cycling
        if error_growth > MAX_ERROR_GROWTH:
            _refine_outputs(tableau, work)
            error_growth = 0.0 if point_index and tableau.gain[0] < MAX_ERROR_GROWTH else np.inf
        for i in range(row_count):
            outputs[point_index, i] = tableau.outputs[END, i]
            signs[point_index, i] = tableau.signs[i]
    return len(bounds)


@jit_no_alloc
def split_outputs(outputs: Array, signs: Array, bounds: Array, values: Array, duals: Array) -> None:
    """Set the `values` and the feasible `duals` at each point, from the results of `solve_points`."""
    for k in range(len(outputs)):
        for i in range(outputs.shape[1]):
            is_active = signs[k, i] == 0
            dual = outputs[k, i] if is_active else signs[k, i] * np.inf
            duals[k, i] = min(max(dual, bounds[k, LOWER, i]), bounds[k, UPPER, i])
            values[k, i] = 0.0 if is_active else outputs[k, i]


@jit_no_alloc
def check_rows(
    values: Array,
    duals: Array,
    signs: Array,
    bounds: Array,
    zero_tolerances: Array,
    min_slacks: Array,
    is_optimal: Array,
    is_unique: Array,
) -> None:
    """Zero the negligible `values`, and clear `is_optimal` unless the others have their duals at a bound.

    `is_unique` receives whether the dual of each active row is at least `min_slacks` inside its bounds.
    """
    for k in range(len(values)):
        is_complementary = is_interior = True
        for i in range(values.shape[1]):
            value = 0.0 if abs(values[k, i]) <= zero_tolerances[k] else values[k, i]
            upper_slack = bounds[k, UPPER, i] - duals[k, i]
            lower_slack = duals[k, i] - bounds[k, LOWER, i]
            is_complementary &= (
                (value == 0) | ((value > 0) & (upper_slack == 0)) | ((value < 0) & (lower_slack == 0))
            )
            is_interior &= (signs[k, i] != 0) | (min(upper_slack, lower_slack) > min_slacks[k])
            values[k, i] = value
        is_optimal[k] &= is_complementary
        is_unique[k] = is_interior


@jit_no_alloc
def _start_segment(tableau: Tableau, new_bounds: Array, can_reuse_rates: bool, work: Array) -> None:
    """Make `new_bounds` the end of the segment, and the current solution its start.

    A segment that continues the previous one, and is no longer, has a multiple of its rates.
    """
    outputs = tableau.outputs
    bounds = tableau.bounds
    ratio = np.nan
    for i in range(len(tableau.signs)):
        if tableau.signs[i] != 0 and bounds[END, LOWER, i] == bounds[END, UPPER, i]:
            tableau.signs[i] = -1 if outputs[END, i] < 0 else 1
        for side in range(2):
            bound = new_bounds[side, i]
            rate = 0.0 if bound == bounds[END, side, i] else bound - bounds[END, side, i]  # 0 if infinite
            previous_rate = bounds[RATE, side, i]
            if rate != 0 or previous_rate != 0:
                ratio = rate / previous_rate if np.isnan(ratio) else ratio
                can_reuse_rates &= abs(rate - ratio * previous_rate) <= COLLINEARITY_TOLERANCE * abs(bound)
            bounds[RATE, side, i] = rate
            bounds[END, side, i] = bound
    if can_reuse_rates and 0 < ratio <= 1:
        for i in range(len(tableau.signs)):
            outputs[RATE, i] *= ratio
            outputs[END, i] += outputs[RATE, i]
        return
    for i in range(len(tableau.signs)):
        outputs[RATE, i] = -outputs[END, i]
    _refine_outputs(tableau, work)
    add_multiple(outputs[RATE], 1.0, outputs[END])


@jit_no_alloc
def _refine_outputs(tableau: Tableau, work: Array) -> None:
    """Correct the outputs at the end of the segment by the residual of the initial equations."""
    x = tableau.outputs[END]
    residuals = work[0]
    row_count = len(x)
    for i in range(row_count):
        residuals[i] = tableau.initial_constants[i]
    for i in range(row_count):
        sign = tableau.signs[i]
        dual = x[i] if sign == 0 else _get_bound(tableau, END, sign, i)
        value = 0.0 if sign == 0 else x[i]
        residuals[i] -= dual if i < tableau.coef_count else value
        add_multiple(residuals, value if i < tableau.coef_count else -dual, tableau.initial_matrix[i])
    for i in range(row_count):  # keep the change of input that cancels the residual of each exchanged row
        is_active = tableau.signs[i] == 0
        if is_active == (i < tableau.coef_count):
            x[i] += residuals[i]
            residuals[i] = 0.0
        elif not is_active:
            residuals[i] = -residuals[i]
    for i in range(row_count):
        start = i - i % BLOCK_SIZE
        stop = min(start + BLOCK_SIZE, row_count)
        add_multiple(x[start:], -residuals[i], tableau.matrix[i, start:])
        x[i] -= compute_dot(tableau.matrix[i, stop:], residuals[stop:])
    for k in range(tableau.update_count[0]):
        add_multiple(x, tableau.scales[k] * compute_dot(tableau.updates[k], residuals), tableau.updates[k])


@jit_no_alloc
def _compute_radius(tableau: Tableau, weights: Array, remaining: float) -> float:
    radius = 0.0
    for i in range(len(weights)):
        value = tableau.outputs[END, i] - remaining * tableau.outputs[RATE, i]
        radius += weights[i] * tableau.signs[i] * value
    return radius


@jit_no_alloc
def _find_event(tableau: Tableau, remaining: float) -> tuple[int, float]:
    """Return the first row whose output becomes infeasible, or -1, and the remaining fraction there."""
    outputs = tableau.outputs
    bounds = tableau.bounds
    signs = tableau.signs
    event_row = -1
    event_remaining = 0.0
    for i in range(len(signs)):
        x = outputs[END, i]
        lower = bounds[END, LOWER, i]
        upper = bounds[END, UPPER, i]
        violation = max(x - upper, lower - x) if signs[i] == 0 else -signs[i] * x
        if violation <= tableau.tolerance:
            continue
        if signs[i] == 0:
            rate = outputs[RATE, i] - bounds[RATE, UPPER if x > upper else LOWER, i]
            rate = rate if x > upper else -rate
        elif lower == upper and bounds[RATE, LOWER, i] == bounds[RATE, UPPER, i]:
            continue  # the row has no kink
        else:
            rate = -signs[i] * outputs[RATE, i]
        crossing = violation / rate if violation < rate * remaining else remaining
        if crossing > event_remaining:
            event_row = i
            event_remaining = crossing
    return event_row, event_remaining


@jit_no_alloc
def _process_event(tableau: Tableau, i: int, remaining: float, work: Array) -> bool:
    """Change the state of row `i`, and of the row that blocks it if its pivot is zero. Return success."""
    column = work[0]
    _compute_column(tableau, i, column)
    is_active = tableau.signs[i] == 0
    side = tableau.signs[i]
    if is_active:
        side = 1 if tableau.outputs[END, i] > tableau.bounds[END, UPPER, i] else -1
    pivot_sign = -1.0 if is_active else 1.0
    if pivot_sign * column[i] > tableau.min_pivot:
        for order in range(2):
            change = _compute_excess(tableau, order, i, side) / column[i]
            add_multiple(tableau.outputs[order], -change, column)
            _set_exchanged_output(tableau, order, i, change)
        _pivot_row(tableau, i, side, column)
        return True

    j = _find_blocking_row(tableau, i, side, column, remaining)
    if j < 0:
        return False
    if j == i:  # the dual moves to its other bound
        for order in range(2):
            change = _get_bound(tableau, order, -side, i) - _get_bound(tableau, order, side, i)
            add_multiple(tableau.outputs[order], -change, column)
        tableau.signs[i] = -side
        return True

    other_column = work[1]
    _compute_column(tableau, j, other_column)
    other_side = side if column[j] > 0 else -side
    coupling = column[j]
    determinant = column[i] * other_column[j] - coupling**2
    for order in range(2):
        excess = _compute_excess(tableau, order, i, side)
        other_excess = _compute_excess(tableau, order, j, other_side)
        change = (other_column[j] * excess - coupling * other_excess) / determinant
        other_change = (column[i] * other_excess - coupling * excess) / determinant
        add_multiple(tableau.outputs[order], -change, column)
        add_multiple(tableau.outputs[order], -other_change, other_column)
        _set_exchanged_output(tableau, order, i, change)
        _set_exchanged_output(tableau, order, j, other_change)
    # The 2 x 2 pivot is two pivots with a shifted T_ii, and a Sherman-Morrison update that removes the shift.
    shift = pivot_sign * coupling**2 / max(abs(other_column[j]), abs(coupling))
    column[i] += shift
    _pivot_row(tableau, i, side, column)
    _compute_column(tableau, j, other_column)
    _pivot_row(tableau, j, other_side, other_column)
    _compute_column(tableau, i, column)
    _append_update(tableau, column, shift / (1 + shift * column[i]))
    return True


@jit_no_alloc
def _find_blocking_row(tableau: Tableau, i: int, side: int, column: Array, remaining: float) -> int:
    """Return the first row to become infeasible as the input of row `i` moves at constant lam, or -1."""
    outputs = tableau.outputs
    bounds = tableau.bounds
    is_active = tableau.signs[i] == 0
    tolerance = tableau.tolerance
    blocking_row = -1
    min_step = np.inf
    for j in range(len(column)):
        sign = tableau.signs[j]
        rate = side * column[j]
        if j != i and ((sign == 0) == is_active or abs(rate) <= tableau.min_pivot):
            continue
        x = outputs[END, j] - remaining * outputs[RATE, j]
        lower = bounds[END, LOWER, j] - remaining * bounds[RATE, LOWER, j]
        upper = bounds[END, UPPER, j] - remaining * bounds[RATE, UPPER, j]
        if j == i:
            step = np.inf if is_active else upper - lower
        elif sign == 0:
            step = (max(upper - x if rate > 0 else x - lower, 0.0) + tolerance) / abs(rate)
        elif sign * rate < 0 and lower < upper:
            step = (max(sign * x, 0.0) + tolerance) / abs(rate)  # of tied rows, the largest pivot is first
        else:
            continue
        if step < min_step:
            min_step = step
            blocking_row = j
    return blocking_row


@jit_no_alloc
def _get_bound(tableau: Tableau, order: int, side: int, i: int) -> float:
    return tableau.bounds[order, UPPER if side > 0 else LOWER, i]


@jit_no_alloc
def _compute_excess(tableau: Tableau, order: int, i: int, side: int) -> float:
    """Return the output of row `i` minus the value that it must have as an input."""
    target = _get_bound(tableau, order, side, i) if tableau.signs[i] == 0 else 0.0
    return tableau.outputs[order, i] - target


@jit_no_alloc
def _set_exchanged_output(tableau: Tableau, order: int, i: int, input_change: float) -> None:
    sign = tableau.signs[i]
    output = -input_change if sign == 0 else _get_bound(tableau, order, sign, i) + input_change
    tableau.outputs[order, i] = output


@jit_no_alloc
def _compute_column(tableau: Tableau, i: int, column: Array) -> None:
    start = i - i % BLOCK_SIZE
    for j in range(start):
        column[j] = tableau.matrix[j, i]
    row = tableau.matrix[i, start:]
    for j in range(len(row)):
        column[np.uintp(start + j)] = row[j]
    for k in range(tableau.update_count[0]):
        add_multiple(column, -tableau.scales[k] * tableau.updates[k, i], tableau.updates[k])


@jit_no_alloc
def _pivot_row(tableau: Tableau, i: int, side: int, column: Array) -> None:
    """Exchange row `i`. Its entries of T are cleared first, so that the update defines them exactly."""
    for j in range(len(column)):
        tableau.matrix[i, j] = 0.0
    for j in range(min(i - i % BLOCK_SIZE + BLOCK_SIZE, len(column))):
        tableau.matrix[j, i] = 0.0
    for k in range(tableau.update_count[0]):
        tableau.updates[k, i] = 0.0
    pivot = column[i]
    is_active = tableau.signs[i] == 0
    column[i] = 1.0 if is_active else -1.0
    _append_update(tableau, column, 1 / pivot)
    tableau.signs[i] = side if is_active else 0


@jit_no_alloc
def _append_update(tableau: Tableau, column: Array, scale: float) -> None:
    k = tableau.update_count[0]
    for j in range(len(column)):
        tableau.updates[k, j] = column[j]
    tableau.scales[k] = scale
    tableau.update_count[0] = k + 1
    tableau.gain[0] = max(tableau.gain[0], abs(scale))


@jit_fastmath
def _apply_updates(tableau: Tableau) -> None:
    update_count = tableau.update_count[0]
    row_count = len(tableau.signs)
    transposed = np.empty((row_count, update_count))
    for i in range(row_count):
        for k in range(update_count):
            transposed[i, k] = tableau.updates[k, i]
    for start in range(0, row_count, BLOCK_SIZE):
        factors = np.empty((min(BLOCK_SIZE, row_count - start), update_count))
        for i in range(len(factors)):
            for k in range(update_count):
                factors[i, k] = tableau.scales[k] * transposed[start + i, k]
        products = np.dot(factors, transposed[start:].T)
        for i in range(len(factors)):
            add_multiple(tableau.matrix[start + i, start:], -1.0, products[i])
    tableau.update_count[0] = 0


@jit_no_alloc
def add_multiple(total: Array, factor: float, vector: Array) -> None:
    if factor != 0:
        for j in range(len(total)):
            total[j] += factor * vector[j]


@jit_no_alloc
def compute_dot(left: Array, right: Array) -> float:
    total = 0.0
    for j in range(len(left)):
        total += left[j] * right[j]
    return total
