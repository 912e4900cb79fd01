"""The flow of minimum congestion on a two-dimensional grid, by shortest paths in the planar dual.

    minimize  lam  subject to  div f = g,  |f_e| <= lam w_e

Given one flow f0 with that divergence, every other is f_e = f0_e + psi[right of e] - psi[left of e], for
potentials psi at the corners of the cells. The capacities are then difference constraints on psi, which are
feasible if and only if no cycle of corners has a negative sum of lam w - f0. A cycle is a cut of the grid,
and its sum of f0 is the supply that it encloses. The corners on the border are joined with w = f0 = 0.

The Bellman-Ford method lowers psi in alternating sweeps over the rows. Whenever its predecessors form a
cycle, lam rises to that cycle's ratio sum f0 / sum w. It ends with a feasible flow that saturates a cut.

Reference: Miller and Naor (1995), "Flow in planar graphs with multiple sources and sinks", SIAM Journal on
Computing 24(5).
"""

from typing import NamedTuple

import numpy as np

from l1forms.linalg.operator import scatter_values
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.linalg.operators.grid import GridOperator
from l1forms.utils.jit import jit_exact_no_alloc
from l1forms.utils.typing import Array

MIN_RELATIVE_SLACK = 4e-15  # of lam above the best ratio; it doubles when rounding errors form a cycle
MAX_RELATIVE_SLACK = 1e-11
MAX_RELATIVE_GAP = 1e-13  # between max |f| / w and the best ratio, in an accepted result
MAX_PASSES = 3  # each starts from the previous flows, so its potentials have smaller rounding errors
MAX_SCANS_PER_CORNER = 300
MAX_SWEEPS = 5000
NO_PREDECESSOR = -1


class _DualGraph(NamedTuple):
    """The corners in row-major order. Edge 2 k joins corner k to the next row, and 2 k + 1 to k + 1."""

    row_length: int
    flows: Array  # f0 across each edge, for its direction of increasing index
    weights: Array


class _Labels(NamedTuple):
    potentials: Array  # psi
    predecessors: Array
    is_pending: Array  # whether a corner's edges must be scanned
    is_row_pending: Array
    walk_ids: Array  # of the last walk along the predecessors that visited each corner


def minimize_congestion(D: GraphOperator, g: Array) -> Array | None:
    """Return the u with D'u = `g` and minimal max |u|, if D is the graph of a row-major 2-D grid.

    Return None for any other graph, beyond the work budget, or if rounding errors exceed MAX_RELATIVE_GAP.
    """
    if isinstance(D, GridOperator):
        return _solve_grid(D, g) if len(D.grid_shape) == 2 else None
    edge_count, node_count = D.shape
    steps = np.subtract(D.heads, D.tails, dtype=np.intp)
    offsets = np.abs(steps)
    column_count = int(offsets.max(initial=1))
    row_count, remainder = divmod(node_count, column_count)
    is_rectangle = min(row_count, column_count) > 1 and not remainder
    if not is_rectangle or edge_count != 2 * node_count - row_count - column_count:
        return None
    grid = GridOperator((row_count, column_count))
    low_nodes = np.minimum(D.tails, D.heads)
    order = np.argsort(low_nodes + node_count * (offsets == 1), kind="stable")
    is_grid = np.array_equal(low_nodes[order], grid.tails)
    if not (is_grid and np.array_equal(offsets[order], grid.heads - grid.tails)):
        return None
    signed_weights = D.weights * np.sign(steps)
    duals = _solve_grid(GridOperator(grid.grid_shape, np.abs(signed_weights[order])), g)
    return None if duals is None else scatter_values(duals, order, edge_count) * np.sign(signed_weights)


def _solve_grid(D: GridOperator, g: Array) -> Array | None:
    row_count, column_count = D.grid_shape
    corner_shape = (row_count + 1, column_count + 1)
    flows = np.empty(D.shape[0])
    vertical_flows, horizontal_flows = D.split_by_axis(flows)
    supplies = g.reshape(D.grid_shape)
    if column_count <= row_count:
        _route_supplies(supplies, vertical_flows, horizontal_flows)
    else:
        _route_supplies(supplies.T, horizontal_flows.T, vertical_flows.T)
    dual_flows, dual_weights = np.zeros((2, *corner_shape, 2))
    vertical_weights, horizontal_weights = D.split_by_axis(np.broadcast_to(D.weights, D.shape[0]))
    dual_weights[:-1, 1:-1, 0] = horizontal_weights
    dual_weights[1:-1, :-1, 1] = vertical_weights
    graph = _DualGraph(corner_shape[1], dual_flows.ravel(), dual_weights.ravel())
    ratio = max(  # of the straight cuts
        np.abs(vertical_flows.sum(axis=1) / vertical_weights.sum(axis=1)).max(),
        np.abs(horizontal_flows.sum(axis=0) / horizontal_weights.sum(axis=0)).max(),
    )
    for _ in range(MAX_PASSES):
        dual_flows[:-1, 1:-1, 0] = -horizontal_flows
        dual_flows[1:-1, :-1, 1] = vertical_flows
        result = _find_potentials(graph, float(ratio))
        if result is None:
            break
        potentials, ratio = result
        potentials = potentials.reshape(corner_shape)
        vertical_flows += np.diff(potentials[1:-1], axis=1)
        horizontal_flows -= np.diff(potentials[:, 1:-1], axis=0)
        duals = flows / D.weights
        if max(duals.max(), -duals.min()) <= ratio * (1 + MAX_RELATIVE_GAP):
            return duals
    return None


def _route_supplies(supplies: Array, vertical_flows: Array, horizontal_flows: Array) -> None:
    """Fill in flows that average the supplies within each row, and carry the means along the columns."""
    row_means = supplies.mean(axis=1)
    horizontal_flows[:] = _route_along_rows(row_means[:, None] - supplies)
    vertical_flows[:] = _route_along_rows(-row_means[None]).T


def _route_along_rows(values: Array) -> Array:
    """Return the cumulative sums of rows whose totals are 0, with each total's rounding error distributed."""
    sums = values.cumsum(axis=1)
    return sums[:, :-1] - sums[:, -1:] * (np.arange(1, sums.shape[1]) / sums.shape[1])


def _find_potentials(graph: _DualGraph, ratio: float) -> tuple[Array, float] | None:
    """Return feasible potentials and the largest ratio of a cycle, given a lower bound `ratio`."""
    corner_count = len(graph.flows) // 2
    labels = _Labels(
        np.zeros(corner_count),
        np.full(corner_count, NO_PREDECESSOR, np.int32),
        np.ones(corner_count, bool),
        np.ones(corner_count // graph.row_length, bool),
        np.full(corner_count, -1),
    )
    slack = MIN_RELATIVE_SLACK
    scan_count = 0
    for sweep in range(MAX_SWEEPS):
        scan_count += _sweep_rows(graph, labels, ratio * (1 + slack), sweep % 2 == 1)
        if not labels.is_row_pending.any():
            return labels.potentials, ratio
        if (cycle_ratio := _find_best_cycle(graph, labels, sweep * corner_count)) > -np.inf:
            if cycle_ratio <= ratio * (1 + slack):
                slack *= 2
            ratio = max(ratio, cycle_ratio)
            labels.predecessors[:] = NO_PREDECESSOR
        if scan_count > MAX_SCANS_PER_CORNER * corner_count or slack > MAX_RELATIVE_SLACK:
            break
    return None


@jit_exact_no_alloc
def _sweep_rows(graph: _DualGraph, labels: _Labels, lam: float, is_upward: bool) -> int:
    """Scan the pending corners of each row, from the left and then from the right. Return their count."""
    row_length, flows, weights = graph
    potentials, predecessors, is_pending, is_row_pending, _ = labels
    row_count = len(is_row_pending)

    def relax_edge(corner: int, neighbor: int, neighbor_row: int, edge: int, sign: float) -> None:
        cost = lam * weights[np.uint64(edge)] - sign * flows[np.uint64(edge)]
        potential = potentials[np.uint64(corner)] + cost
        if potential < potentials[np.uint64(neighbor)]:
            potentials[np.uint64(neighbor)] = potential
            predecessors[np.uint64(neighbor)] = corner
            is_pending[np.uint64(neighbor)] = True
            is_row_pending[np.uint64(neighbor_row)] = True

    scan_count = 0
    for row in range(row_count - 1, -1, -1) if is_upward else range(0, row_count, 1):
        for columns in range(0, row_length, 1), range(row_length - 1, -1, -1):
            if not is_row_pending[row]:
                break
            is_row_pending[row] = False
            for column in columns:
                corner = row * row_length + column
                if not is_pending[np.uint64(corner)]:
                    continue
                is_pending[np.uint64(corner)] = False
                scan_count += 1
                if column + 1 < row_length:
                    relax_edge(corner, corner + 1, row, 2 * corner + 1, 1.0)
                if column:
                    relax_edge(corner, corner - 1, row, 2 * corner - 1, -1.0)
                if row + 1 < row_count:
                    relax_edge(corner, corner + row_length, row + 1, 2 * corner, 1.0)
                if row:
                    relax_edge(corner, corner - row_length, row - 1, 2 * (corner - row_length), -1.0)
    return scan_count


@jit_exact_no_alloc
def _find_best_cycle(graph: _DualGraph, labels: _Labels, first_walk_id: int) -> float:
    """Return the largest ratio of the cycles of predecessors that lead to a pending corner, or -inf."""
    _, predecessors, is_pending, _, walk_ids = labels
    best_ratio = -np.inf
    for start in range(len(is_pending)):
        if not is_pending[start]:
            continue
        corner = start
        while corner != NO_PREDECESSOR and walk_ids[corner] < first_walk_id:
            walk_ids[corner] = first_walk_id + start
            corner = predecessors[corner]
        if corner != NO_PREDECESSOR and walk_ids[corner] == first_walk_id + start:
            best_ratio = max(best_ratio, _compute_cycle_ratio(graph, predecessors, corner))
    return best_ratio


@jit_exact_no_alloc
def _compute_cycle_ratio(graph: _DualGraph, predecessors: Array, start: int) -> float:
    flow_sum = weight_sum = 0.0
    corner = start
    while True:
        predecessor = predecessors[corner]
        edge = 2 * min(corner, predecessor) + (abs(corner - predecessor) == 1)
        flow_sum += graph.flows[edge] if predecessor < corner else -graph.flows[edge]
        weight_sum += graph.weights[edge]
        corner = predecessor
        if corner == start:
            return flow_sum / weight_sum
