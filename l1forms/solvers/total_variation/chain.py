"""Total-variation denoising on a chain, in linear time.

    minimize  (1/2) sum_i w_i (b_i - y_i)² + sum_i c_i |b_{i+1} - b_i|

for weights w and edge capacities c. The flows u_i = sum_{j <= i} w_j (b_j - y_j) satisfy |u_i| <= c_i, with
equality at a jump. A forward scan extends each constant segment while some value satisfies these bounds. It
reads the nodes beyond a segment's end again, which can take quadratic time on a smooth signal.

Dynamic programming then replaces it. Let f_i(b) be the minimum cost of the first i nodes given b_i = b. Then

    f'_{i+1}(b) = clip(f'_i(b), -c_i, c_i) + w_{i+1} (b - y_{i+1})

is increasing and piecewise linear. The backward pass sets b_i to b_{i+1}, clipped to where |f'_i| <= c_i.

References: Condat (2013), "A direct algorithm for 1-D total variation denoising", IEEE Signal Processing
Letters 20(11); Johnson (2013), "A dynamic programming algorithm for the fused lasso and L0-segmentation",
Journal of Computational and Graphical Statistics 22(2).
"""

from typing import Any

import numpy as np

from l1forms.utils.jit import jit_exact, jit_exact_no_alloc
from l1forms.utils.typing import Array

MAX_READS_PER_NODE = 8  # in the scan, on average; dynamic programming costs about as much


def denoise_signal(y: Array, weights: Array | None, capacities: Array) -> Array:
    """Return the minimizer. `capacities` has one entry for each edge, or a single entry for all.

    A run of zero weights acts as one edge with the run's minimum capacity. Its jump is divided equally among
    the edges that attain that minimum.
    """
    if weights is None or weights.all():
        return _denoise_observed(y, np.ones(1) if weights is None else weights, capacities)
    observed_indices = np.flatnonzero(weights)
    first = observed_indices[0]
    last = observed_indices[-1]
    capacities = np.broadcast_to(capacities, len(y) - 1)[first:last]
    min_capacities = np.minimum.reduceat(capacities, observed_indices[:-1] - first)
    observed_coef = _denoise_observed(y[observed_indices], weights[observed_indices], min_capacities)
    is_minimal = capacities == np.repeat(min_capacities, np.diff(observed_indices))
    positions = np.append(0, np.cumsum(is_minimal))
    coef = np.interp(positions, positions[observed_indices - first], observed_coef)
    return np.pad(coef, (first, len(y) - 1 - last), "edge")


def compute_flows(y: Array, weights: Array | None, capacities: Array, coef: Array) -> Array:
    """Return the cumulative sums of w (b - y) at the minimizer b. At a jump they equal c times its sign."""
    sums = np.empty(len(y))  # NumPy requests huge pages for a long array, and numba does not
    _accumulate_residuals(y, np.ones(1) if weights is None else weights, capacities, coef, sums)
    return sums[:-1]


def _denoise_observed(y: Array, weights: Array, capacities: Array) -> Array:
    coef = np.empty(len(y))
    if not _scan_segments(y, weights, capacities, coef, MAX_READS_PER_NODE):
        _run_dynamic_program(y, weights, capacities, coef)
    return coef


@jit_exact_no_alloc
def _scan_segments(y: Array, weights: Array, capacities: Array, coef: Array, max_reads_per_node: int) -> bool:
    """Fill `coef` and return True, or return False once the reads exceed their budget."""
    last = np.uint64(len(y) - 1)
    last_weight: Any = np.uint64(len(weights) - 1)
    last_capacity = np.uint64(len(capacities) - 1)
    one = np.uint64(1)
    start = np.uint64(0)
    remaining_reads = np.int64(len(y))
    start_flow = direction = 0.0  # of the jump before `start`
    while start <= last:
        # The values that satisfy the bounds so far are [lower, upper], set at the nodes `*_end`.
        lower = -np.inf
        upper = np.inf
        lower_end = upper_end = i = start
        total = weight_sum = 0.0
        while True:
            weight = weights[min(i, last_weight)]
            capacity = capacities[min(i, last_capacity)] if i < last else 0.0
            total += weight * y[i]
            weight_sum += weight
            inverse_weight = 1 / weight_sum
            node_lower = (total - (capacity + start_flow)) * inverse_weight
            node_upper = (total + (capacity - start_flow)) * inverse_weight
            if node_upper < lower or node_lower > upper or i == last:
                break
            lower_end = i if node_lower >= lower else lower_end
            upper_end = i if node_upper <= upper else upper_end
            lower = max(lower, node_lower)
            upper = min(upper, node_upper)
            i += one
        end, value, next_direction = last, node_lower, 0.0
        if node_upper < lower:
            end, value, next_direction = lower_end, lower, -1.0
        elif node_lower > upper:
            end, value, next_direction = upper_end, upper, 1.0
        end_flow = next_direction * capacities[min(end, last_capacity)] if end < last else 0.0
        residual = end_flow - start_flow  # the rounding error of `value`, times the segment's weight
        weight_sum = 0.0
        for j in range(start, end + one):
            residual += weights[min(j, last_weight)] * (y[j] - value)
            weight_sum += weights[min(j, last_weight)]
        value += residual / weight_sum
        if direction and direction * (value - coef[start - one]) < 0:
            value = coef[start - one]
        for j in range(start, end + one):
            coef[j] = value
        remaining_reads += max_reads_per_node * np.int64(end + one - start) - np.int64(i + one - start)
        if remaining_reads < 0:
            return False
        start = end + one
        start_flow = end_flow
        direction = next_direction
    return True


@jit_exact_no_alloc
def _accumulate_residuals(y: Array, weights: Array, capacities: Array, coef: Array, sums: Array) -> None:
    """The sum at the end of a segment is known, so its rounding error is distributed over the segment."""
    last = np.uint64(len(y) - 1)
    last_weight: Any = np.uint64(len(weights) - 1)
    last_capacity: Any = np.uint64(len(capacities) - 1)
    one = np.uint64(1)
    segment_start = np.uint64(0)
    segment_weight = 0.0
    total = 0.0
    for i in range(last + one):
        weight = weights[min(i, last_weight)]
        total += weight * (coef[i] - y[i])
        segment_weight += weight
        sums[i] = total
        if i == last or coef[i + one] != coef[i]:
            capacity = capacities[min(i, last_capacity)] if i < last else 0.0
            exact_total = np.copysign(capacity, coef[i + one] - coef[i]) if i < last else 0.0
            error_per_weight = (exact_total - total) / segment_weight if segment_weight else 0.0
            cumulative_weight = 0.0
            for j in range(segment_start, i):
                cumulative_weight += weights[min(j, last_weight)]
                sums[j] += error_per_weight * cumulative_weight
            sums[i] = total = exact_total
            segment_start = i + one
            segment_weight = 0.0


@jit_exact
def _run_dynamic_program(y: Array, weights: Array, capacities: Array, coef: Array) -> None:
    """The breakpoints of f', and its change of slope at each, form a deque with the indices [first, last)."""
    n = len(y)
    one = np.uint64(1)
    breakpoints = np.empty(2 * n)
    slope_changes = np.empty(2 * n)
    lower = coef  # where f'_i = -c_i, until the backward pass overwrites it
    upper = np.empty(n)  # where f'_i = c_i
    first = last = np.uint64(n)
    previous_capacity = 0.0
    for i in range(n):
        weight = weights[min(i, len(weights) - 1)]
        capacity = capacities[min(i, len(capacities) - 1)] if i < n - 1 else 0.0
        # From each end, pop breakpoints until the root of slope * b = offset precedes the next one.
        left_slope = weight
        left_offset = weight * y[i] + (previous_capacity - capacity)
        while first < last and left_slope * breakpoints[first] < left_offset:
            left_slope += slope_changes[first]
            left_offset += slope_changes[first] * breakpoints[first]
            first += one
        right_slope = weight
        right_offset = weight * y[i] - (previous_capacity - capacity)
        while first < last and right_slope * breakpoints[last - one] > right_offset:
            last -= one
            right_slope -= slope_changes[last]
            right_offset -= slope_changes[last] * breakpoints[last]
        left_slope = max(left_slope, weight)
        right_slope = max(right_slope, weight)
        first -= one
        lower[i] = breakpoints[first] = left_offset / left_slope
        upper[i] = breakpoints[last] = right_offset / right_slope
        slope_changes[first] = left_slope
        slope_changes[last] = -right_slope
        last += one
        previous_capacity = capacity
    for i in range(n - 2, -1, -1):
        coef[i] = min(max(coef[i + 1], coef[i]), upper[i])
