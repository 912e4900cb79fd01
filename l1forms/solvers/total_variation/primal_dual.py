"""Approximate total-variation denoising on a graph, as a warm start for the maximum flows.

For node weights w, edge capacities c and the incidence matrix D, iteration k is

    u <- clip(u + sigma_k D (b + theta db), -c, c),
    db = tau_k (w (y - b) - D'u) / max(degree, w),    b <- b + db,

with tau_k = a / (k + a), in units in which w / degree has the median 1. The Laplacian over the degrees has
eigenvalues of at most 2, so the linearized iteration is stable if tau + (1 + 2 theta) sigma tau < 2. A small
theta allows longer steps than the usual theta = 1.

The iterates have single precision. Edges that share the offset head - tail, as those of a grid do, are stored
as a diagonal of the adjacency matrix, and are updated by SIMD instructions.

Reference: Chambolle and Pock (2011), "A first-order primal-dual algorithm for convex problems with
applications to imaging", Journal of Mathematical Imaging and Vision 40(1).
"""

from typing import NamedTuple

import numpy as np

from l1forms.utils.jit import jit_exact, jit_exact_no_alloc, jit_no_alloc
from l1forms.utils.typing import Array

EXTRAPOLATION = 0.08  # theta
DAMPING = 3.0  # a
PRIMAL_ONLY_ITERATIONS = 2  # the first, which make b correspond to the initial flows
STEP_MARGIN = 0.98  # of sigma, as a fraction of its stability limit
SCALAR_EDGE_COST = 8  # of an edge outside the diagonals, in entries of a diagonal
BLOCK_SIZE = 1024  # nodes, whose entries stay in the cache between the dual and the primal step
MAX_MAGNITUDE = 1e12  # of a scaled weight or capacity, so that products fit in single precision
MAX_SLOT_UPDATES = 100_000_000  # in one compiled call, during which SIGINT is not handled
MEDIAN_SAMPLE_SIZE = 100
MIN_PREDICTED_JUMP = 20  # across a predicted cut, in root mean squares of the jumps across unsaturated edges
SINGLE_EPS = float(np.finfo(np.float32).eps)

# A change spreads by about one edge in an iteration, so the useful count grows with the constant regions.
# Their size is estimated by the mean length of the runs of consecutive unsaturated slots.
MIN_ITERATIONS = 34  # and the count for a run length of 1
RUN_LENGTH_EXPONENT = 0.7
MIN_ITERATION_GROWTH = 1.1  # of the count, between two measurements of the progress
MAX_ITERATIONS_PER_SIDE = 2  # per square root of the node count


class _Layout(NamedTuple):
    """The entry of each edge in a flow vector: first the diagonals, each after its padding, then the rest."""

    offsets: Array  # of the diagonals
    padding: int  # the largest offset
    slots: Array  # of each edge
    low_nodes: Array  # the lower node index of each edge outside the diagonals
    high_nodes: Array


class _Iterate(NamedTuple):
    values: Array  # b
    extrapolated_values: Array  # followed by the padding
    supplies: Array  # w y, plus the inflow along the edges outside the diagonals
    flows: Array  # by slot, from the higher node index to the lower
    capacities: Array  # by slot


class PrimalDualDenoiser:
    """The iteration on a graph with weighted nodes."""

    def __init__(self, weights: Array, tails: Array, heads: Array, degrees: Array) -> None:
        self._tails = tails.astype(np.uint32, copy=False)
        self._heads = heads.astype(np.uint32, copy=False)
        self._layout = _build_layout(len(weights), self._tails, self._heads)
        degrees = np.maximum(degrees, 1)
        observed_nodes = np.flatnonzero(weights)
        self._sample = observed_nodes[:: len(observed_nodes) // MEDIAN_SAMPLE_SIZE + 1].copy()
        self._weight_unit = _compute_low_median(weights[self._sample] / degrees[self._sample])
        self._weights = np.minimum(weights / self._weight_unit, MAX_MAGNITUDE).astype(np.float32)
        self._step_sizes = 1 / np.maximum(degrees.astype(np.float32), self._weights)
        scalar_count = len(self._layout.low_nodes)
        self._slot_count = len(self._layout.offsets) * (len(weights) + self._layout.padding) + scalar_count
        self._cost_per_edge = 1 + (SCALAR_EDGE_COST - 1) * scalar_count / max(len(tails), 1)

    def approximate_flows(
        self, y: Array, capacities: Array, flows: Array, iteration_count: int | None = None
    ) -> tuple[Array, Array, Array]:
        """Return improved `flows`, which run from head to tail, the mask of the predicted cuts, and b.

        A predicted cut is a saturated edge whose jump exceeds the error of the values. The test is strict,
        because one invalid cut can merge two large regions, which then have to be split again.
        """
        n = len(y)
        median = _compute_low_median(y[self._sample])
        y = np.where(self._weights > 0, y - median, 0.0)
        value_unit = max(y.max(), -y.min()) or 1.0
        flow_unit = value_unit * self._weight_unit
        iterate = _Iterate(
            np.zeros(n, np.float32),
            np.zeros(n + self._layout.padding, np.float32),
            (y / value_unit).astype(np.float32) * self._weights,
            *np.zeros((2, self._slot_count), np.float32),
        )
        _load_edges(self._layout, iterate, self._tails, self._heads, capacities, flows, flow_unit)
        buffer = np.empty(BLOCK_SIZE, np.float32)
        batch_size = MAX_SLOT_UPDATES // (self._slot_count + n) + 1
        count = 0
        next_count = iteration_count or MIN_ITERATIONS
        while next_count > MIN_ITERATION_GROWTH * count:
            for first in range(count, next_count, batch_size):
                last = min(first + batch_size, next_count)
                _run_iterations(self._layout, iterate, self._weights, self._step_sizes, first, last, buffer)
            count = next_count
            if not iteration_count:
                next_count = min(self._estimate_useful_iterations(iterate, count), 2 * count)
        edges = _extract_edges(self._layout, iterate, self._tails, self._heads, capacities, flow_unit)
        return *edges, median + np.float64(value_unit) * iterate.values

    def _estimate_useful_iterations(self, iterate: _Iterate, count: int) -> int:
        """Return the total count beyond which an iteration costs more than it saves in the maximum flows."""
        max_count = MAX_ITERATIONS_PER_SIDE * len(iterate.values) ** 0.5
        if count >= max_count:
            return count
        run_length, max_saturation, relative_change = _measure_progress(iterate)
        if relative_change < SINGLE_EPS / 2 or max_saturation * max_count < count:
            return count  # converged, or no edge would saturate even if the flows grew linearly
        return int(
            min(MIN_ITERATIONS * run_length**RUN_LENGTH_EXPONENT, max_count) / self._cost_per_edge**0.5
        )


def _compute_low_median(values: Array) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def _build_layout(n: int, tails: Array, heads: Array) -> _Layout:
    low_nodes = np.minimum(tails, heads)
    high_nodes = np.maximum(tails, heads)
    edge_offsets = high_nodes - low_nodes
    edge_counts = np.bincount(edge_offsets, minlength=1)
    offsets = np.flatnonzero(SCALAR_EDGE_COST * edge_counts[1:] >= n) + 1
    padding = int(offsets.max(initial=0))
    first_slots = np.zeros(len(edge_counts), np.uint32)
    first_slots[offsets] = np.arange(len(offsets)) * (n + padding) + padding
    is_occupied = np.zeros(len(offsets) * (n + padding), bool)
    slots = _assign_slots(low_nodes, edge_offsets, first_slots, is_occupied)
    is_scalar = slots >= len(is_occupied)
    return _Layout(offsets, padding, slots, low_nodes[is_scalar], high_nodes[is_scalar])


@jit_exact
def _assign_slots(low_nodes: Array, edge_offsets: Array, first_slots: Array, is_occupied: Array) -> Array:
    """`first_slots` is 0 for an offset without a diagonal. Of parallel edges, a diagonal holds only one."""
    slots = np.empty(len(low_nodes), np.uint32)
    next_scalar_slot = len(is_occupied)
    for edge, node in enumerate(low_nodes):
        first_slot = first_slots[edge_offsets[edge]]
        if first_slot and not is_occupied[first_slot + node]:
            is_occupied[first_slot + node] = True
            slots[edge] = first_slot + node
        else:
            slots[edge] = next_scalar_slot
            next_scalar_slot += 1
    return slots


@jit_no_alloc
def _load_edges(
    layout: _Layout,
    iterate: _Iterate,
    tails: Array,
    heads: Array,
    capacities: Array,
    flows: Array,
    unit: float,
) -> None:
    first_scalar_slot = len(iterate.flows) - len(layout.low_nodes)
    for edge, slot in enumerate(layout.slots):
        flow = min(max(flows[edge] / unit, -MAX_MAGNITUDE), MAX_MAGNITUDE)
        iterate.flows[slot] = flow if tails[edge] < heads[edge] else -flow
        iterate.capacities[slot] = min(capacities[edge] / unit, MAX_MAGNITUDE)
        if slot >= first_scalar_slot:
            iterate.supplies[tails[edge]] += flow
            iterate.supplies[heads[edge]] -= flow


@jit_exact
def _extract_edges(
    layout: _Layout, iterate: _Iterate, tails: Array, heads: Array, capacities: Array, unit: float
) -> tuple[Array, Array]:
    """Return the flows, which equal `capacities` exactly where saturated, and the predicted cuts."""
    flows = np.empty(len(capacities))
    drops = np.empty(len(capacities), np.float32)  # of the value along the flow, on the saturated edges
    squared_error = 0.0
    unsaturated_count = 1
    for edge, slot in enumerate(layout.slots):
        flow = iterate.flows[slot] if tails[edge] < heads[edge] else -iterate.flows[slot]
        jump = iterate.values[heads[edge]] - iterate.values[tails[edge]]
        is_saturated = flow != 0 and abs(flow) >= iterate.capacities[slot]
        size = capacities[edge] if is_saturated else min(abs(flow) * unit, capacities[edge])
        flows[edge] = np.copysign(size, flow)
        drops[edge] = jump * np.sign(flow) * is_saturated
        is_unsaturated = abs(flow) < iterate.capacities[slot]
        squared_error += jump * jump * is_unsaturated
        unsaturated_count += is_unsaturated
    min_drop = MIN_PREDICTED_JUMP * np.sqrt(squared_error / unsaturated_count) + SINGLE_EPS
    cut_mask = np.empty(len(flows), np.bool_)
    for edge, drop in enumerate(drops):
        cut_mask[edge] = drop > min_drop
    return flows, cut_mask


@jit_no_alloc
def _measure_progress(iterate: _Iterate) -> tuple[float, float, float]:
    """Return the mean run length before a slot, the largest |u| / c, and the relative size of theta db."""
    values, extrapolated, _, flows, capacities = iterate
    run_length = run_length_sum = 0
    max_saturation = 0.0
    for slot in range(len(flows)):
        run_length = (run_length + 1) * (abs(flows[slot]) < capacities[slot])
        run_length_sum += run_length
        if abs(flows[slot]) > max_saturation * capacities[slot]:
            max_saturation = abs(flows[slot]) / capacities[slot]
    change_sum = value_sum = 0.0
    for i in range(len(values)):
        change_sum += abs(extrapolated[i] - values[i])
        value_sum += abs(values[i])
    return run_length_sum / max(len(flows), 1), max_saturation, change_sum / value_sum if value_sum else 0.0


@jit_exact_no_alloc
def _run_iterations(
    layout: _Layout,
    iterate: _Iterate,
    weights: Array,
    step_sizes: Array,
    first: int,
    last: int,
    buffer: Array,
) -> None:
    """Run the iterations `first` to `last` - 1. Unsigned indices let the loops vectorize."""
    offsets, _, _, tails, heads = layout
    values, extrapolated, supplies, flows, capacities = iterate
    n = np.uint64(len(values))
    padding = np.uint64(layout.padding)
    first_scalar_slot = np.uint64(len(flows) - len(tails))
    for iteration in range(first, last):
        tau = np.float32(DAMPING / (iteration + DAMPING))
        previous_tau = DAMPING / (iteration + DAMPING - 1)  # which produced db
        sigma = np.float32(STEP_MARGIN * (2 - previous_tau) / ((1 + 2 * EXTRAPOLATION) * previous_tau))
        if iteration < PRIMAL_ONLY_ITERATIONS:
            sigma = np.float32(0.0)
        for edge in range(np.uint64(len(tails))):
            slot = first_scalar_slot + edge
            flow = flows[slot] + sigma * (extrapolated[heads[edge]] - extrapolated[tails[edge]])
            flow = min(max(flow, -capacities[slot]), capacities[slot])
            change = flow - flows[slot]
            flows[slot] = flow
            supplies[tails[edge]] += change
            supplies[heads[edge]] -= change
        for start in range(np.uint64(0), n, np.uint64(BLOCK_SIZE)):
            size = min(np.uint64(BLOCK_SIZE), n - start)
            if not len(offsets):
                for k in range(size):
                    buffer[k] = supplies[start + k]
            for diagonal in range(np.uint64(len(offsets))):
                offset = np.uint64(offsets[diagonal])
                first_slot = diagonal * (n + padding) + padding + start
                for k in range(size):
                    slot = first_slot + k
                    flow = flows[slot] + sigma * (extrapolated[start + offset + k] - extrapolated[start + k])
                    flows[slot] = min(max(flow, -capacities[slot]), capacities[slot])
                if diagonal:
                    for k in range(size):
                        buffer[k] += flows[first_slot + k] - flows[first_slot - offset + k]
                else:
                    for k in range(size):
                        buffer[k] = (
                            supplies[start + k] + flows[first_slot + k] - flows[first_slot - offset + k]
                        )
            for k in range(size):
                i = start + k
                change = tau * step_sizes[i] * (buffer[k] - weights[i] * values[i])
                value = values[i] + change
                values[i] = value
                extrapolated[i] = value + np.float32(EXTRAPOLATION) * change
