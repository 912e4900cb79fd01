"""Total-variation denoising on any graph, by parametric maximum flow.

    minimize  (1/2) sum_i w_i (b_i - y_i)² + sum_e c_e |b[head_e] - b[tail_e]|

At the optimum, w_i (y_i - b_i) flows out of node i, along edges with the capacities c. Assign a connected
region its weighted mean, and route the resulting excesses by push-relabel. If all are routed, b is constant
on the region. Otherwise the minimum cut separates the nodes above the mean from those below: its edges stay
saturated, and each side becomes a region.

Approximate flows from `primal_dual` predict most cuts at once. A predicted cut is invalid if its
flow runs from a lower value to a higher one. Each round of removing those is a step of block descent on the
dual.

References: Hochbaum (2001), "An efficient algorithm for image segmentation, Markov random fields and related
problems", Journal of the ACM 48(4); Chambolle and Darbon (2009), "On total variation minimization and surface
evolution using parametric maximum flows", International Journal of Computer Vision 84(3).
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from l1forms.solvers.total_variation.primal_dual import PrimalDualDenoiser
from l1forms.utils.arrays import EPS
from l1forms.utils.jit import jit_exact, jit_exact_no_alloc
from l1forms.utils.typing import Array

MAX_REPAIR_ROUNDS = 40  # after which all predicted cuts are discarded
MERGING_ROUNDS = 5  # the first rounds, which also remove cuts between values that are equal up to rounding
MAX_PASSES = 3  # over a constant region, to distribute the rounding error that accumulates at one node
SINK_SIDE = MAX_PASSES + 1  # the pass count that marks a finished node below a minimum cut
MAX_NODE_VISITS = 2_000_000  # in one compiled call, during which SIGINT is not handled
MIN_CAPACITY_RATIO = 0.02  # between an edge's two residual capacities, below which it is nearly saturated
MAX_ROUNDING_EXCESS = 1e3  # of a region of weight 0, in excess tolerances
HUGE_VALUE = 1e300
UNSEEN, DEFERRED, VISITED = range(3)  # the states of a node in the search for a spanning tree


class Network(NamedTuple):
    """The residual graph. Each edge is two arcs, and node i has the arcs `indptr[i]` to `indptr[i + 1]`."""

    indptr: Array
    target: Array
    reverse: Array  # the index of the opposite arc
    residual_capacity: Array
    is_cut: Array  # whether the arc joins two regions
    excess: Array  # of each node; a negative excess is a deficit
    height: Array  # a lower bound on each node's distance to a deficit
    queue: Array


class _Regions(NamedTuple):
    network: Network
    values: Array  # of each node's region
    pass_counts: Array  # of each node's region; it is finished at MAX_PASSES
    excess_tolerance: float


class _Buffers(NamedTuple):
    region: Array  # its nodes, each after its parent in a spanning tree
    parent_arcs: Array  # from the parent of each entry of `region`
    pending: Array  # deferred arcs, or nodes with an excess
    states: Array  # of each node in a search; UNSEEN before and after


class MaxFlowDenoiser:
    """A graph with weighted nodes. Each solve is warm-started from the flows of the previous one."""

    def __init__(self, weights: Array, tails: Array, heads: Array) -> None:
        self._weights = weights
        self._tails = tails.astype(np.uint32)
        self._heads = heads.astype(np.uint32)
        arcs = _build_arcs(len(weights), self._tails, self._heads)
        self._indptr, self._target, self._reverse, self._forward_arcs = arcs
        self._flows = self._capacities = np.zeros(len(tails))  # of the previous solve

    @cached_property
    def _primal_dual(self) -> PrimalDualDenoiser:
        return PrimalDualDenoiser(self._weights, self._tails, self._heads, np.diff(self._indptr))

    def denoise_signal(self, y: Array, capacities: Array) -> tuple[Array, Array]:
        """Return the minimizer, and each edge's flow from head to tail."""
        flows = self._flows
        if self._capacities.any():
            flows = flows / np.where(self._capacities > 0, self._capacities, 1.0) * capacities
        flows, cut_mask, approximate_values = self._primal_dual.approximate_flows(y, capacities, flows)
        regions = self._load_regions(y, capacities, flows, cut_mask)
        network = regions.network
        np.copyto(regions.values, approximate_values, where=self._weights == 0)
        value_tolerance = 8 * EPS * np.abs(y[self._weights > 0]).max()
        for round_index in range(MAX_REPAIR_ROUNDS):
            self._solve_regions(regions, is_recursive=True)
            min_drop = value_tolerance if round_index < MERGING_ROUNDS else -value_tolerance
            if not _remove_invalid_cuts(network, regions.values, regions.pass_counts, min_drop):
                break
        else:  # without predicted cuts, every cut is a minimum cut and is valid
            network.is_cut[:] = False
            regions.pass_counts[:] = 0
            self._solve_regions(regions, is_recursive=True)
        self._flows = _extract_flows(network, self._forward_arcs)
        self._capacities = capacities
        return regions.values, self._flows

    def find_min_cut(self, y: Array, capacities: Array, flows: Array) -> tuple[Array, Array]:
        """Return the mask of the nodes below their component's mean, and a maximum flow, from `flows` on.

        The mask is all False if the minimizer is constant on each component.
        """
        flows = flows.clip(-capacities, capacities)
        regions = self._load_regions(y, capacities, flows, np.zeros(len(flows), bool))
        self._solve_regions(regions, is_recursive=False)
        sink_mask = regions.pass_counts == SINK_SIDE
        return sink_mask, _extract_flows(regions.network, self._forward_arcs)

    def _load_regions(self, y: Array, capacities: Array, flows: Array, cut_mask: Array) -> _Regions:
        n = len(y)
        network = Network(
            self._indptr,
            self._target,
            self._reverse,
            residual_capacity=np.empty(len(self._target)),
            is_cut=np.empty(len(self._target), bool),
            excess=self._weights * y,
            height=np.zeros(n, np.int32),
            queue=np.empty(n + 1, np.uint32),
        )
        excess_tolerance = 8 * EPS * np.abs(network.excess).mean()
        _load_flows(network, self._forward_arcs, capacities, flows, cut_mask)
        return _Regions(network, np.zeros(n), np.zeros(n, np.int8), excess_tolerance)

    def _solve_regions(self, regions: _Regions, *, is_recursive: bool) -> None:
        n = len(self._weights)
        region, parent_arcs, pending = np.empty((3, n + 1), np.uint32)
        buffers = _Buffers(region, parent_arcs, pending, np.zeros(n, np.uint8))
        node = 0
        is_resumed = False
        while regions.pass_counts.min() < MAX_PASSES:  # a merged region can unfinish nodes before `node`
            node, is_resumed = _split_regions(
                regions, self._weights, buffers, node % n, is_recursive, is_resumed
            )


@jit_exact_no_alloc
def _load_flows(
    network: Network, forward_arcs: Array, capacities: Array, flows: Array, cut_mask: Array
) -> None:
    """Initialize the residual graph from `flows`, and cut the edges of `cut_mask`."""
    _, target, reverse, residual_capacity, is_cut, excess, _, _ = network
    for edge, arc in enumerate(forward_arcs):
        residual_capacity[arc] = capacities[edge] + flows[edge]
        residual_capacity[reverse[arc]] = capacities[edge] - flows[edge]
        is_cut[arc] = is_cut[reverse[arc]] = cut_mask[edge]
        excess[target[reverse[arc]]] += flows[edge]
        excess[target[arc]] -= flows[edge]


@jit_exact
def _extract_flows(network: Network, forward_arcs: Array) -> Array:
    flows = np.empty(len(forward_arcs))
    for edge, arc in enumerate(forward_arcs):
        flows[edge] = (network.residual_capacity[arc] - network.residual_capacity[network.reverse[arc]]) / 2
    return flows


@jit_exact_no_alloc
def _remove_invalid_cuts(network: Network, values: Array, pass_counts: Array, min_drop: float) -> bool:
    """Remove each cut along whose flow the value drops by <= `min_drop`. Return whether to solve again."""
    indptr, target, reverse, residual_capacity, is_cut, _, _, _ = network
    has_changed = False
    for i in range(len(values)):
        for arc in range(indptr[i], indptr[i + 1]):
            if is_cut[arc] and residual_capacity[arc] > 0 and values[target[arc]] - values[i] <= min_drop:
                is_cut[arc] = is_cut[reverse[arc]] = False
                if values[target[arc]] != values[i]:
                    pass_counts[i] = 0
                    has_changed = True
    return has_changed


@jit_exact
def _build_arcs(n: int, tails: Array, heads: Array) -> tuple[Array, Array, Array, Array]:
    """Return `indptr`, `target` and `reverse` of the network, and each edge's arc from tail to head."""
    indptr = np.zeros(n + 1, np.uint32)
    for edge in range(len(tails)):
        indptr[tails[edge] + 1] += 1
        indptr[heads[edge] + 1] += 1
    for i in range(n):
        indptr[i + 1] += indptr[i]
    next_arc = indptr.copy()
    target = np.empty(indptr[n], np.uint32)
    reverse = np.empty(indptr[n], np.uint32)
    forward_arcs = np.empty(len(tails), np.uint32)
    for edge in range(len(tails)):
        i = tails[edge]
        j = heads[edge]
        forward = next_arc[i]
        backward = next_arc[j]
        next_arc[i] += 1
        next_arc[j] += 1
        target[forward] = j
        target[backward] = i
        reverse[forward] = backward
        reverse[backward] = forward
        forward_arcs[edge] = forward
    return indptr, target, reverse, forward_arcs


@jit_exact_no_alloc
def _split_regions(
    regions: _Regions, weights: Array, buffers: _Buffers, node: int, is_recursive: bool, is_resumed: bool
) -> tuple[int, bool]:
    """Split or finish the region of each unfinished node from `node` on.

    Return the node to continue at, and whether its region was interrupted. Pass that as `is_resumed`, because
    restarting a region would undo part of its progress.
    Unless `is_recursive`, a split finishes both sides, and marks one of them with SINK_SIDE.
    """
    network, values, pass_counts, tolerance = regions
    indptr, target, reverse, _, is_cut, excess, height, queue = network
    visit_count = 0
    while node < len(values) and visit_count < MAX_NODE_VISITS:
        if pass_counts[node] >= MAX_PASSES:
            node += 1
            continue
        region = buffers.region[: _build_spanning_tree(network, node, buffers)]
        if not is_resumed:
            _assign_mean_value(region, weights, values, excess, tolerance)
            _route_along_tree(network, region, buffers.parent_arcs)
        is_resumed = False
        visit_count += len(region)
        sink_side_count = 0
        max_excess, max_deficit = _compute_max_imbalances(excess, region)
        while min(max_excess, max_deficit) > tolerance:
            sink_side_count = _relabel_globally(network, region)
            if not _push_excesses(network, len(region), sink_side_count, buffers.pending):
                break
            sink_side_count = 0
            visit_count += len(region)
            if visit_count > 16 * len(region) + MAX_NODE_VISITS:
                return node, True
            max_excess, max_deficit = _compute_max_imbalances(excess, region)
        if not sink_side_count:
            is_balanced = max(max_excess, max_deficit) <= tolerance
            for i in region:
                pass_counts[i] = MAX_PASSES if is_balanced else pass_counts[i] + 1
            continue
        for i in region:
            pass_counts[i] = 0 if is_recursive else MAX_PASSES
        for i in queue[:sink_side_count]:
            pass_counts[i] = 0 if is_recursive else SINK_SIDE
            for arc in range(indptr[i], indptr[i + 1]):
                if not is_cut[arc] and height[target[arc]] == len(region):
                    is_cut[arc] = is_cut[reverse[arc]] = True
    return node, False


@jit_exact_no_alloc
def _build_spanning_tree(network: Network, root: int, buffers: _Buffers) -> int:
    """Fill `buffers.region` with the nodes connected to `root` by uncut arcs, and return their count.

    The search is breadth-first, and defers the edges that are nearly saturated until no other remains.
    """
    indptr, target, reverse, residual_capacity, is_cut, _, _, _ = network
    region, parent_arcs, deferred_arcs, states = buffers
    region[0] = root
    states[root] = VISITED
    front = deferred_front = deferred_count = 0
    size = 1
    while front < size or deferred_front < deferred_count:
        if front == size:
            arc = deferred_arcs[deferred_front]
            deferred_front += 1
            if states[target[arc]] != VISITED:
                states[target[arc]] = VISITED
                region[size] = target[arc]
                parent_arcs[size] = arc
                size += 1
            continue
        i = region[front]
        front += 1
        for arc in range(indptr[i], indptr[i + 1]):
            j = target[arc]
            if states[j] == VISITED or is_cut[arc]:
                continue
            forward = residual_capacity[arc]
            backward = residual_capacity[reverse[arc]]
            if min(forward, backward) > MIN_CAPACITY_RATIO * max(forward, backward):
                states[j] = VISITED
                region[size] = j
                parent_arcs[size] = arc
                size += 1
            elif states[j] == UNSEEN:
                states[j] = DEFERRED
                deferred_arcs[deferred_count] = arc
                deferred_count += 1
    for i in region[:size]:
        states[i] = UNSEEN
    return size


@jit_exact_no_alloc
def _assign_mean_value(region: Array, weights: Array, values: Array, excess: Array, tolerance: float) -> None:
    """Assign the region the value at which its excesses sum to zero.

    The second pass over the region removes the rounding error of the first one's sum. A region of weight 0
    keeps its value, unless its cuts leave it an excess: then it gets a value that makes some of them invalid.
    """
    weight_sum = max_weight = total = 0.0
    reference_value = values[region[0]]
    for i in region:
        weight_sum += weights[i]
        if weights[i] > max_weight:
            max_weight = weights[i]
            reference_value = values[i]
    for i in region:
        excess[i] += weights[i] * (values[i] - reference_value)
        total += excess[i]
    if not weight_sum and abs(total) > MAX_ROUNDING_EXCESS * tolerance:
        reference_value = np.copysign(HUGE_VALUE, total)
    for _ in range(2):
        shift = total / weight_sum if weight_sum > 0 else 0.0
        reference_value += shift
        total = 0.0
        for i in region:
            values[i] = reference_value
            excess[i] -= shift * weights[i]
            total += excess[i]


@jit_exact_no_alloc
def _compute_max_imbalances(excess: Array, region: Array) -> tuple[float, float]:
    """Return the largest excess and the largest deficit, both non-negative."""
    maximum = minimum = 0.0
    for i in region:
        maximum = max(maximum, excess[i])
        minimum = min(minimum, excess[i])
    return maximum, -minimum


@jit_exact_no_alloc
def _route_along_tree(network: Network, region: Array, parent_arcs: Array) -> None:
    """Move excesses and deficits towards the root. Most cancel, and the remainder is left at few nodes."""
    _, target, reverse, residual_capacity, _, excess, _, _ = network
    for position in range(len(region) - 1, 0, -1):
        i = region[position]
        arc = parent_arcs[position]
        upward_arc = reverse[arc]
        amount = min(max(excess[i], -residual_capacity[arc]), residual_capacity[upward_arc])
        residual_capacity[upward_arc] -= amount
        residual_capacity[arc] += amount
        excess[i] -= amount
        excess[target[upward_arc]] += amount


@jit_exact_no_alloc
def _relabel_globally(network: Network, region: Array) -> int:
    """Set exact heights. Queue the nodes with a path to a deficit, nearest first, and return their count."""
    indptr, target, reverse, residual_capacity, is_cut, excess, height, queue = network
    max_height = len(region)
    front = size = 0
    for i in region:
        height[i] = max_height
        if excess[i] < 0:
            queue[size] = i
            height[i] = 0
            size += 1
    while front < size:
        i = queue[front]
        front += 1
        for arc in range(indptr[i], indptr[i + 1]):
            j = target[arc]
            if height[j] == max_height and not is_cut[arc] and residual_capacity[reverse[arc]] > 0:
                queue[size] = j
                height[j] = height[i] + 1
                size += 1
    return size


@jit_exact_no_alloc
def _push_excesses(network: Network, max_height: int, queued_count: int, ring_buffer: Array) -> bool:
    """Run at most `max_height` FIFO push-relabel steps. Return whether any node had an excess to push.

    A first pass visits the queued nodes by decreasing height, so that the excesses on a long path combine.
    """
    indptr, target, reverse, residual_capacity, is_cut, excess, height, queue = network
    front = back = step_count = 0
    has_excess = False
    while queued_count or (front != back and step_count < max_height):
        is_first_pass = queued_count > 0
        if is_first_pass:
            queued_count -= 1
            i = queue[queued_count]
        else:
            i = ring_buffer[front]
            front = front + 1 if front < max_height else 0
        while excess[i] > 0 and height[i] < max_height:
            has_excess = True
            new_height = max_height
            if not is_first_pass:
                step_count += 1
            for arc in range(indptr[i], indptr[i + 1]):
                j = target[arc]
                if is_cut[arc] or residual_capacity[arc] <= 0:
                    continue
                if height[j] >= height[i]:
                    new_height = min(new_height, height[j] + 1)
                    continue
                amount = min(excess[i], residual_capacity[arc])
                if not is_first_pass and excess[j] <= 0 < excess[j] + amount:
                    ring_buffer[back] = j
                    back = back + 1 if back < max_height else 0
                residual_capacity[arc] -= amount
                residual_capacity[reverse[arc]] += amount
                excess[i] -= amount
                excess[j] += amount
                if excess[i] == 0:
                    break
            else:
                if is_first_pass:
                    ring_buffer[back] = i
                    back += 1
                    break
                height[i] = new_height
    return has_excess
