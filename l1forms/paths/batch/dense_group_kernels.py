"""The numba loops of `dense_groups`. `optimality.method_of_multipliers` gives their equations."""

import math
from typing import NamedTuple

from l1forms.linalg.dense_kernels import compute_dot, factorize_in_place, solve_lower, solve_lower_transposed
from l1forms.utils.jit import jit_no_alloc
from l1forms.utils.typing import Array

MAX_LINE_SEARCH_STEPS = 60
MAX_UNDERSHOOT = 0.1  # of the directional derivative after a shortened step, relative to that before it
MAX_SIGMA = 1e9
MIN_DIAGONAL_DOMINANCE = 100  # of a row of the Newton matrix, for it to be left out of the factorization
GRADIENT_TOLERANCE = 2e-14  # relative to the norm of y plus that of b
ROW_TOLERANCE = 1e-14  # the same, for each row of D b
MIN_SQUARED_PIVOT = 1e-14  # relative; it gives a null direction a long, finite step


class Schedule(NamedTuple):
    """The parameters of one attempt. A slower growth of sigma needs a less accurate start."""

    initial_sigma: float
    sigma_growth: float
    subproblem_tolerance: float  # for the gradient, relative to the change of the duals
    overshoot: float  # of the directional derivative after a step, relative to that before it
    max_steps: int  # Newton steps and updates of the center


class GroupRows(NamedTuple):
    """D in CSR format. Group g has the rows `starts[g]` to `starts[g + 1]`."""

    indptr: Array
    indices: Array
    data: Array
    starts: Array
    scales: Array  # the absolute sum of each row
    unit_sigmas: Array  # for each group, the sigma at which its smallest row has the curvature of the loss
    lower: Array  # the bounds of a constraint's row, and 0 for the other rows; `solve_problem` shifts them
    upper: Array


@jit_no_alloc
def _multiply_rows(D: GroupRows, vector: Array, out: Array) -> None:
    for i in range(len(out)):
        total = 0.0
        for k in range(D.indptr[i], D.indptr[i + 1]):
            total += D.data[k] * vector[D.indices[k]]
        out[i] = total


@jit_no_alloc
def add_group_curvature(D: GroupRows, g: int, weight: float, left: Array, right: Array, out: Array) -> None:
    """Add `weight` D_g'(I - (left right' + right left') / 2) D_g to `out`."""
    for i in range(D.starts[g], D.starts[g + 1]):
        for other in range(D.starts[g], D.starts[g + 1]):
            entry = weight * ((i == other) - (left[i] * right[other] + right[i] * left[other]) / 2)
            if entry != 0:
                for k in range(D.indptr[i], D.indptr[i + 1]):
                    for m in range(D.indptr[other], D.indptr[other + 1]):
                        out[D.indices[k], D.indices[m]] += entry * D.data[k] * D.data[m]


@jit_no_alloc
def _compute_newton_step(matrix: Array, gradient: Array, step: Array, factor: Array, scratch: Array) -> None:
    """Set `step` near -`matrix`⁻¹ `gradient`, by one symmetric block Gauss-Seidel iteration.

    A coefficient that a zero group selects has a dominant diagonal entry, and is a block of its own. Only the
    other coefficients are factorized.
    """
    p = len(step)
    is_coupled = scratch[0]
    packed = scratch[1]
    for j in range(p):
        row_sum = 0.0
        for k in range(p):
            row_sum += abs(matrix[j, k])
        is_coupled[j] = matrix[j, j] <= MIN_DIAGONAL_DOMINANCE * (row_sum - matrix[j, j])
        step[j] = 0.0 if is_coupled[j] else -gradient[j] / matrix[j, j]
    size = 0
    for j in range(p):
        if is_coupled[j]:
            packed[size] = -gradient[j] - compute_dot(matrix[j], step, p)
            position = 0
            for k in range(j + 1):
                factor[size, position] = matrix[j, k]
                position += is_coupled[k] > 0
            size += 1
    factorize_in_place(factor, size, MIN_SQUARED_PIVOT)
    solve_lower(factor, packed, size)
    solve_lower_transposed(factor, packed, size)
    size = 0
    for j in range(p):
        if is_coupled[j]:
            step[j] = packed[size]
            size += 1
    for j in range(p):
        if not is_coupled[j]:
            step[j] -= (gradient[j] + compute_dot(matrix[j], step, p)) / matrix[j, j]


@jit_no_alloc
def _project_duals(
    D: GroupRows, g: int, limit: float, center: Array, sigma: float, v: Array, out: Array
) -> float:
    """Set group g of `out` to the projection of w = `center` + `sigma` v, and return its ratio to w.

    For a constraint it is w - `sigma` clip(w / `sigma`), and the result is its derivative in w.
    """
    if limit == math.inf and sigma > 0:
        i = D.starts[g]
        shifted = center[i] + sigma * v[i]
        out[i] = shifted - min(max(shifted, sigma * D.lower[i]), sigma * D.upper[i])
        return 0.0 if sigma * D.lower[i] < shifted < sigma * D.upper[i] else 1.0
    sum_squares = 0.0
    for i in range(D.starts[g], D.starts[g + 1]):
        out[i] = center[i] + sigma * v[i]
        sum_squares += out[i] * out[i]
    if sum_squares < limit * limit:
        return 1.0
    ratio = limit / math.sqrt(sum_squares) if limit > 0 else 0.0
    for i in range(D.starts[g], D.starts[g + 1]):
        out[i] *= ratio
    return ratio


@jit_no_alloc
def _shift_to_nearest_bound(D: GroupRows, i: int, v: Array) -> None:
    """Measure row i from its nearest bound, because sigma would amplify the rounding error of a large v."""
    bound = D.upper[i] if D.upper[i] - v[i] < v[i] - D.lower[i] else D.lower[i]
    if abs(bound) < math.inf:
        v[i] -= bound
        D.lower[i] -= bound
        D.upper[i] -= bound


@jit_no_alloc
def solve_problem(
    hessian: Array,
    correlations: Array,
    y_norm: float,
    D: GroupRows,
    limits: Array,
    schedule: Schedule,
    coef: Array,
    duals: Array,
    matrix_scratch: Array,
    column_scratch: Array,
    row_scratch: Array,
) -> bool:
    """Update `coef` and `duals` to the optimum for the dual `limits`, and return whether that converged."""
    p = len(coef)
    matrix = matrix_scratch[0]
    gradient = column_scratch[0]
    step = column_scratch[1]
    dual_change = column_scratch[2]
    center = row_scratch[0]
    v = row_scratch[1]
    estimates = row_scratch[2]
    directions = row_scratch[3]
    row_step = row_scratch[4]
    trial = row_scratch[5]
    _multiply_rows(D, coef, v)
    for i in range(len(duals)):
        center[i] = estimates[i] = duals[i]
    sigma = schedule.initial_sigma
    for _ in range(schedule.max_steps):
        scale = y_norm
        for j in range(p):
            scale += abs(coef[j])
            gradient[j] = compute_dot(hessian[j], coef, p) - correlations[j]
            dual_change[j] = 0.0
        row_error = 0.0
        for g in range(len(limits)):
            if limits[g] == math.inf:
                _shift_to_nearest_bound(D, D.starts[g], v)
            _project_duals(D, g, limits[g], center, sigma * D.unit_sigmas[g], v, duals)
            for i in range(D.starts[g], D.starts[g + 1]):
                change = abs(duals[i] - center[i])
                row_error = max(row_error, change / (sigma * D.unit_sigmas[g] * D.scales[i]))
                for k in range(D.indptr[i], D.indptr[i + 1]):
                    gradient[D.indices[k]] += D.data[k] * duals[i]
                    dual_change[D.indices[k]] += abs(D.data[k]) * change
        error = math.sqrt(compute_dot(gradient, gradient, p) / p)
        is_stationary = error <= GRADIENT_TOLERANCE * scale
        if row_error <= ROW_TOLERANCE * scale:
            if is_stationary:
                return True
        elif is_stationary or error <= schedule.subproblem_tolerance * math.sqrt(
            compute_dot(dual_change, dual_change, p) / p
        ):
            for i in range(len(duals)):
                center[i] = estimates[i] = duals[i]
            sigma = min(schedule.sigma_growth * sigma, MAX_SIGMA)
            continue

        # The Newton step.
        for j in range(p):
            for k in range(p):
                matrix[j, k] = hessian[j, k]
        for g in range(len(limits)):
            ratio = _project_duals(D, g, limits[g], center, sigma * D.unit_sigmas[g], v, directions)
            _project_duals(D, g, limits[g], estimates, 0.0, v, estimates)
            for i in range(D.starts[g], D.starts[g + 1]):
                directions[i] = directions[i] / limits[g] if 0 < ratio < 1 else 0.0
                estimates[i] = estimates[i] / limits[g] if 0 < ratio < 1 else 0.0
            add_group_curvature(D, g, ratio * sigma * D.unit_sigmas[g], estimates, directions, matrix)
        _compute_newton_step(matrix, gradient, step, matrix_scratch[1], column_scratch[3:])
        _multiply_rows(D, step, row_step)
        for g in range(len(limits)):
            weight = sigma * D.unit_sigmas[g]
            weight *= _project_duals(D, g, limits[g], center, weight, v, trial)
            direction_part = estimate_part = 0.0
            for i in range(D.starts[g], D.starts[g + 1]):
                direction_part += directions[i] * row_step[i] / 2
                estimate_part += estimates[i] * row_step[i] / 2
            for i in range(D.starts[g], D.starts[g + 1]):
                tangent = row_step[i] - estimates[i] * direction_part - directions[i] * estimate_part
                estimates[i] = duals[i] + weight * tangent

        # The line search, by bisection on the derivative.
        derivative = compute_dot(gradient, step, p)
        curvature = 0.0
        for j in range(p):
            curvature += step[j] * compute_dot(hessian[j], step, p)
        length = upper_length = 1.0
        lower_length = 0.0
        for _ in range(MAX_LINE_SEARCH_STEPS):
            for i in range(len(v)):
                directions[i] = v[i] + length * row_step[i]
            for g in range(len(limits)):
                _project_duals(D, g, limits[g], center, sigma * D.unit_sigmas[g], directions, trial)
            trial_derivative = derivative + length * curvature
            for i in range(len(v)):
                trial_derivative += row_step[i] * (trial[i] - duals[i])
            if not trial_derivative <= schedule.overshoot * abs(derivative):
                upper_length = length
            elif length < 1 and trial_derivative < -MAX_UNDERSHOOT * abs(derivative):
                lower_length = length  # the step must pass the kink that shortens it
            else:
                break
            length = (lower_length + upper_length) / 2
        for j in range(p):
            coef[j] += length * step[j]
        for i in range(len(v)):
            v[i] += length * row_step[i]
    return False
