"""The compiled active-set method for trend filtering. `signal` states the problem.

On a set of knots with signs s, the minimizer is b = N z with N'W N z = N'W y - lam J's, where N has the
discrete B-splines and J z the jumps, as in `linalg.operators.difference`. Each round adds the peak of every
run of infeasible duals as a knot, and then removes knots until every jump has its sign. Distant knots hardly
interact, so the ratio test of Lawson and Hanson is applied to each neighborhood separately. After
`MAX_BLOCK_ROUNDS` it is applied to all knots together, which decreases the objective in every round.

Arrays with a leading level index describe the splines of each degree. Level d has q + 1 + d points.
"""

from typing import NamedTuple

import numpy as np

from l1forms.linalg.operators.difference import DifferenceOperator
from l1forms.linalg.operators.graph import ChainOperator
from l1forms.utils.jit import jit_no_alloc
from l1forms.utils.typing import Array

MAX_BLOCK_ROUNDS = 40
MAX_FACE_SOLVES = 1000
MIN_RELATIVE_PIVOT = 1e-11  # of the Gram matrix of the splines, relative to the largest weight


class Trend(NamedTuple):
    """The signal and D. The length of `spacings` is the order, which is thereby a compile-time constant."""

    y: Array
    weights: Array
    spacings: tuple[Array, ...]  # the last is empty, so that a chain has a tuple too
    row_weights: Array
    excluded_sign: float  # which a constraint excludes from D b, or 0


class SplineState(NamedTuple):
    """The iterate, and the work arrays of its face."""

    signs: Array  # for each row; 0 if it is not a knot
    jumps: Array  # for each row, times its sign, at the last point that had all its signs
    coef: Array
    duals: Array
    knots: Array
    runs: Array  # for each point, the index of the first spline that covers it
    values: Array  # by level, point and offset from that index
    inverse_integrals: Array  # by level and spline
    linear_terms: Array  # lam J's, by level and spline
    bands: Array  # of the Gram matrix, by spline and offset
    work: Array  # two rows


def build_trend(
    D: DifferenceOperator | ChainOperator, y: Array, weights: Array, excluded_sign: float = 0.0
) -> Trend:
    """Copy the arrays, so that the compiler sees one type whatever their flags and strides."""
    spacings = (
        [np.array(spacing, float) for spacing in D.spacings] if isinstance(D, DifferenceOperator) else []
    )
    row_weights = np.full(D.shape[0], D.weights, float)
    return Trend(
        np.array(y, float), np.array(weights, float), (*spacings, np.zeros(0)), row_weights, excluded_sign
    )


def allocate_state(point_count: int, degree: int) -> SplineState:
    """Return the state without knots."""
    row_count = point_count - degree - 1
    level_count = degree + 1
    return SplineState(
        signs=np.zeros(row_count),
        jumps=np.zeros(row_count),
        coef=np.empty(point_count),
        duals=np.empty(row_count),
        knots=np.empty(row_count, np.uint32),
        runs=np.zeros(point_count, np.uint32),
        values=np.ones((level_count, point_count, level_count)),
        inverse_integrals=np.empty((level_count, point_count)),
        linear_terms=np.empty((level_count, point_count)),
        bands=np.empty((point_count, level_count)),
        work=np.empty((2, point_count)),
    )


@jit_no_alloc
def solve_trend(trend: Trend, state: SplineState, lam: float, tolerances: Array) -> bool:
    """Iterate until no dual exceeds `lam` by more than its tolerance. Return whether that was reached."""
    order = len(trend.spacings)
    round_count = 0
    for _ in range(MAX_FACE_SOLVES):
        knot_count = _build_splines(trend, state, state.signs)
        _factorize_gram(trend, state, trend.weights, knot_count)
        _solve_face(trend, state, lam, knot_count)
        window = order if round_count < MAX_BLOCK_ROUNDS else knot_count
        if _remove_knots(trend, state, knot_count, window):
            continue
        _compute_duals(trend, state, lam, knot_count)
        if not _add_knots(state, lam, tolerances, trend.excluded_sign):
            return True
        round_count += 1
    return False


@jit_no_alloc
def solve_affine_face(
    trend: Trend, zero_trend: Trend, state: SplineState, coefs: Array, duals: Array, row_values: Array
) -> None:
    """Write b, u and D b on the knots of `state.signs`: row 0 at lam = 0, and row 1 their derivatives in lam.

    `zero_trend` is `trend` with y = 0. `row_values` must be 0. The duals of the knots are set to 0.
    """
    knot_count = _build_splines(trend, state, state.signs)
    _factorize_gram(trend, state, trend.weights, knot_count)
    for k in range(2):
        _solve_face(trend, state, float(k), knot_count)
        _compute_jumps(trend, state, knot_count)
        for j in range(knot_count):
            row_values[k, state.knots[j]] = state.work[1, j]
        _compute_duals(zero_trend if k else trend, state, float(k), knot_count)
        for i in range(len(state.coef)):
            coefs[k, i] = state.coef[i]
            state.work[0, i] = 0.0
        for row in range(len(state.signs)):
            duals[k, row] = 0.0 if state.signs[row] else state.duals[row]


@jit_no_alloc
def is_face_regular(trend: Trend, state: SplineState, signs: Array, weights: Array) -> bool:
    """Return whether the points of positive `weights` determine a spline with the knots of `signs`."""
    return _factorize_gram(trend, state, weights, _build_splines(trend, state, signs))


@jit_no_alloc
def _build_splines(trend: Trend, state: SplineState, signs: Array) -> int:
    """Fill `knots`, `runs`, `values` and `inverse_integrals`. Return the number of knots."""
    degree = len(trend.spacings) - 1
    row_count = len(signs)
    knot_count = 0
    for row in range(row_count):
        state.knots[knot_count] = row
        knot_count += signs[row] != 0
        state.runs[degree + row + 1] = knot_count
    sums = state.work[0]
    for level in range(1, degree + 1):
        spacing = trend.spacings[degree - level]
        runs = state.runs[degree - level + 1 :]
        lower_values = state.values[level - 1]
        values = state.values[level]
        inverse_integrals = state.inverse_integrals[level]
        for spline in range(knot_count + level):
            sums[spline] = 0.0
        for i in range(len(spacing)):
            for a in range(level):
                sums[runs[i] + a] += spacing[i] * lower_values[i, a]
                values[i + 1, a + 1] = sums[runs[i] + a]
        for spline in range(knot_count + level):
            inverse_integrals[spline] = 1 / sums[spline]
        for a in range(level):
            values[0, a + 1] = 0.0
        for i in range(len(spacing)):
            previous = 1.0
            for a in range(level):
                fraction = values[i + 1, a + 1] * inverse_integrals[runs[i] + a]
                values[i + 1, a] = previous - fraction
                previous = fraction
            values[i + 1, level] = previous
    return knot_count


@jit_no_alloc
def _factorize_gram(trend: Trend, state: SplineState, weights: Array, knot_count: int) -> bool:
    """Store L D L' = N'W N in `bands`, with 1 / D, and N'W y in `work[0]`. Return whether it is regular.

    A vanishing pivot is raised to a small value. The step along the null direction is then so long that it
    removes a knot.
    """
    order = len(trend.spacings)
    spline_count = knot_count + order
    bands = state.bands
    rhs = state.work[0]
    values = state.values[order - 1]
    for spline in range(spline_count):
        rhs[spline] = 0.0
        for offset in range(order):
            bands[spline, offset] = 0.0
    max_weight = 0.0
    for i in range(len(weights)):
        max_weight = max(max_weight, weights[i])
        for a in range(order):
            spline = state.runs[i] + a
            weighted = weights[i] * values[i, a]
            rhs[spline] += weighted * trend.y[i]
            for offset in range(order - a):
                bands[spline, offset] += weighted * values[i, a + offset]
    min_pivot = MIN_RELATIVE_PIVOT * max_weight
    is_regular = True
    for spline in range(spline_count):
        is_regular &= bands[spline, 0] > min_pivot
        inverse_pivot = 1 / max(bands[spline, 0], min_pivot)
        bands[spline, 0] = inverse_pivot
        for a in range(1, order):
            multiplier = bands[spline, a] * inverse_pivot
            if spline + a < spline_count:
                for offset in range(order - a):
                    bands[spline + a, offset] -= multiplier * bands[spline, a + offset]
            bands[spline, a] = multiplier
    return is_regular


@jit_no_alloc
def _solve_face(trend: Trend, state: SplineState, lam: float, knot_count: int) -> None:
    """Fill `linear_terms`, and replace the right-hand side in `work[0]` by z."""
    order = len(trend.spacings)
    terms = state.linear_terms
    for level in range(order):
        previous = 0.0
        for spline in range(knot_count + level):
            if level:
                current = terms[level - 1, spline] * state.inverse_integrals[level, spline]
            else:
                current = lam * state.signs[state.knots[spline]] * trend.row_weights[state.knots[spline]]
            terms[level, spline] = previous - current
            previous = current
        terms[level, knot_count + level] = previous
    spline_count = knot_count + order
    z = state.work[0]
    for spline in range(spline_count):
        total = z[spline] - terms[order - 1, spline]
        for a in range(1, order):
            if a <= spline:
                total -= state.bands[spline - a, a] * z[spline - a]
        z[spline] = total
    for spline in range(spline_count - 1, -1, -1):
        total = z[spline] * state.bands[spline, 0]
        for a in range(1, order):
            if spline + a < spline_count:
                total -= state.bands[spline, a] * z[spline + a]
        z[spline] = total


@jit_no_alloc
def _compute_jumps(trend: Trend, state: SplineState, knot_count: int) -> None:
    """Fill `work[1]` with the rows of D b at the knots."""
    degree = len(trend.spacings) - 1
    jumps = state.work[1]
    for spline in range(knot_count + degree + 1):
        jumps[spline] = state.work[0, spline]
    for level in range(degree, 0, -1):
        for spline in range(knot_count + level):
            jumps[spline] = (jumps[spline + 1] - jumps[spline]) * state.inverse_integrals[level, spline]
    for j in range(knot_count):
        jumps[j] = (jumps[j + 1] - jumps[j]) * trend.row_weights[state.knots[j]]


@jit_no_alloc
def _remove_knots(trend: Trend, state: SplineState, knot_count: int, window: int) -> bool:
    """Step toward z. Remove each knot whose jump is the first within `window` knots to reach zero."""
    _compute_jumps(trend, state, knot_count)
    jumps = state.work[1]
    steps = state.duals  # which are out of date
    min_step = 1.0
    for j in range(knot_count):
        row = state.knots[j]
        jumps[j] *= state.signs[row]
        steps[j] = state.jumps[row] / (state.jumps[row] - jumps[j]) if jumps[j] < 0 else np.inf
        min_step = min(min_step, steps[j])
    has_removed = False
    for j in range(knot_count):
        row = state.knots[j]
        state.jumps[row] = max(state.jumps[row] + min_step * (jumps[j] - state.jumps[row]), 0.0)
        if jumps[j] < 0:
            is_first = True
            for other in range(max(j - window, 0), min(j + window + 1, knot_count)):
                is_first &= steps[j] < steps[other] or (steps[j] == steps[other] and j <= other)
            if is_first:
                state.signs[row] = 0.0
                state.jumps[row] = 0.0
                has_removed = True
    return has_removed


@jit_no_alloc
def _compute_duals(trend: Trend, state: SplineState, lam: float, knot_count: int) -> None:
    """Fill `coef`, and solve D'u = W (y - b) by the cumulative sums of `SplineBasis.solve_duals`."""
    degree = len(trend.spacings) - 1
    errors = state.work[0]
    g = state.work[1]
    for i in range(len(g)):
        value = 0.0
        for a in range(degree + 1):
            value += state.values[degree, i, a] * state.work[0, state.runs[i] + a]
        state.coef[i] = value
        g[i] = trend.weights[i] * (trend.y[i] - value)
    for level in range(degree, 0, -1):
        spacing = trend.spacings[degree - level]
        runs = state.runs[degree - level + 1 :]
        values = state.values[level - 1]
        for spline in range(knot_count + level):
            errors[spline] = -state.linear_terms[level - 1, spline]
        total = 0.0
        for i in range(len(spacing)):
            total -= g[i]
            g[i] = total * spacing[i]
            for a in range(level):
                errors[runs[i] + a] += values[i, a] * g[i]
        for spline in range(knot_count + level):
            errors[spline] *= state.inverse_integrals[level, spline]
        for i in range(len(spacing)):
            for a in range(level):
                g[i] -= spacing[i] * values[i, a] * errors[runs[i] + a]
    row_count = len(state.signs)
    start = np.int64(0)
    total = 0.0
    for j in range(knot_count + 1):
        end = np.int64(state.knots[j]) if j < knot_count else np.int64(row_count)
        knot_sum = lam * state.signs[end] * trend.row_weights[end] if j < knot_count else 0.0
        partial_sum = 0.0
        for i in range(start, end + 1):
            partial_sum += g[i]
            g[i] = partial_sum
        drift = (total - partial_sum - knot_sum) / (end + 1 - start)
        for i in range(start, end):
            state.duals[i] = (total - (g[i] + drift * (i + 1 - start))) / trend.row_weights[i]
        if j < knot_count:
            state.duals[end] = lam * state.signs[end]
        total = knot_sum
        start = end + 1


@jit_no_alloc
def _add_knots(state: SplineState, lam: float, tolerances: Array, excluded_sign: float) -> bool:
    """Make a knot of the peak of each run of duals beyond the same bound. Return whether there is one."""
    duals = state.duals
    peak = -1
    has_added = False
    for row in range(len(duals) + 1):
        is_violated = row < len(duals) and abs(duals[row]) > lam + tolerances[row]
        is_violated = is_violated and duals[row] * excluded_sign <= 0
        if peak >= 0 and not (is_violated and duals[row] * duals[peak] > 0):
            state.signs[peak] = 1.0 if duals[peak] > 0 else -1.0
            has_added = True
            peak = -1
        if is_violated and (peak < 0 or abs(duals[row]) > abs(duals[peak])):
            peak = row
    return has_added
