"""lam_max of an L1 term with dependent rows: minimize max |u| subject to D'u = g.

On a graph, max-flow min-cut duality gives

    lam_max = max over node sets S of |sum_{i in S} g_i| / cut(S).

Dinkelbach's method solves this fractional program. At the capacities of a lam < lam_max, g cannot be routed,
and each part of the minimum cut has a larger ratio. The flows are scaled with lam, so that cut stays
saturated and the remaining excesses move against the flow, where the residual capacities are large.

The first lam and flows come from a hierarchy of contracted graphs. Each level starts from the flows of the
coarser one, denoises g approximately at a lam just below the best ratio, and tries the level sets as S.

A two-dimensional grid is first given to `planar_flow`, which needs no maximum flow.

Reference: Dinkelbach (1967), "On nonlinear fractional programming", Management Science 13(7).
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.cyclic import CyclicOperator
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.solvers.total_variation.planar_flow import minimize_congestion
from l1forms.solvers.total_variation.primal_dual import PrimalDualDenoiser
from l1forms.solvers.total_variation.prox import TotalVariationProx
from l1forms.utils.jit import jit_exact
from l1forms.utils.typing import Array, Matrix

MAX_ITERATIONS = 100
# Of each lam above a cut's ratio, for the flows' rounding errors. It doubles when only those cause a cut.
MIN_RELATIVE_SLACK = 1e-14
MAX_RELATIVE_SLACK = 1e-11
SUPPLY_TOLERANCE = 1e-11  # of a sum of g, relative to the sum of |g|
MIN_NODE_CAPACITY = 1e-300  # avoids a division by zero at an isolated node
MIN_CONTRACTED_NODE_COUNT = 100
MAX_CONTRACTED_EDGE_FRACTION = 0.6  # a contraction that keeps more of the edges is not used
LAM_FRACTION = 0.99  # of the best ratio, in denoising
ITERATIONS_PER_LEVEL = 200  # of the primal-dual method
LEVEL_SET_COUNT = 1024


class _Graph(NamedTuple):
    """A graph in which the ground is an ordinary node."""

    tails: Array
    heads: Array
    weights: Array  # of the edges
    supplies: Array  # g; they sum to zero

    def compute_ratio(self, node_mask: Array) -> float:
        """Return the ratio of a set, summing g on the side without the last node. An empty cut gives 0."""
        cut = self.weights[node_mask[self.tails] != node_mask[self.heads]].sum()
        return float(abs(self.supplies[node_mask != node_mask[-1]].sum()) / cut) if cut else 0.0

    def compute_best_component_ratio(self, node_mask: Array) -> float:
        """Return the largest ratio of a connected part of either side of a cut, other than the last node's.

        Of two complementary parts, the one whose sum of g has the smaller rounding error is preferred.
        """
        node_count = len(node_mask)
        is_cut = node_mask[self.tails] != node_mask[self.heads]
        entries = np.ones(np.count_nonzero(~is_cut)), (self.tails[~is_cut], self.heads[~is_cut])
        count, labels = connected_components(sp.coo_array(entries, (node_count, node_count)), directed=False)
        cuts = np.bincount(labels[self.tails[is_cut]], self.weights[is_cut], count)
        cuts = cuts + np.bincount(labels[self.heads[is_cut]], self.weights[is_cut], count)
        error_bounds = SUPPLY_TOLERANCE * np.bincount(labels, np.abs(self.supplies))
        ratios = (np.abs(np.bincount(labels, self.supplies)) - error_bounds) / np.where(cuts, cuts, np.inf)
        ratios[labels[-1]] = 0.0
        return self.compute_ratio(labels == ratios.argmax())


def minimize_max_dual(D: Operator, u: Array, g: Array) -> Array | None:
    """Return duals with D'u = `g` and minimal max |u|, or None if there is no direct method for D.

    `u` is any solution. It can be so large that D'u has fewer correct digits than `g`.
    """
    if isinstance(D, CyclicOperator):
        return D.minimize_duals(u)
    if isinstance(D, GraphOperator) and (duals := minimize_congestion(D, g)) is not None:
        return duals
    if isinstance(D, GraphOperator | SelectionOperator):
        return _run_dinkelbach(D, g)
    return None


def _run_dinkelbach(D: Operator, g: Array) -> Array:
    prox = TotalVariationProx([D])
    edge_weights = np.broadcast_to(np.abs(prox.graph.weights), D.shape[0])
    node_capacities = D.abs_rmatvec(np.ones(D.shape[0]))
    g = g * (node_capacities > 0)
    graph = _Graph(prox.graph.tails, prox.graph.heads, edge_weights, np.append(g, -g.sum()))
    node_mask, flows_per_lam = _estimate_solution(graph)
    lam = float((np.abs(g) / np.maximum(node_capacities, MIN_NODE_CAPACITY)).max())
    slack = MIN_RELATIVE_SLACK
    lam = max(lam, graph.compute_best_component_ratio(node_mask))
    for _ in range(MAX_ITERATIONS):
        lam *= 1 + slack
        node_mask, flows = prox.find_min_cut(g, lam * edge_weights, lam * flows_per_lam)
        if not node_mask.any():
            break
        flows_per_lam = flows / lam
        ratio = graph.compute_best_component_ratio(node_mask)
        if ratio <= lam:
            slack = min(2 * slack, MAX_RELATIVE_SLACK)
        lam = max(lam, ratio)
    return flows / prox.graph.weights


def _estimate_solution(graph: _Graph) -> tuple[Array, Array]:
    """Return the mask of a set with a large ratio, and approximate flows at that ratio, divided by it."""
    tails, heads, weights, supplies = graph
    node_count = len(supplies)
    node_mask = supplies > 0
    flows_per_lam = np.zeros(len(tails))
    if node_count > MIN_CONTRACTED_NODE_COUNT:
        labels, middle_graph = _contract_pairs(graph)
        middle_labels, coarse_graph = _contract_pairs(middle_graph)
        if 0 < len(coarse_graph.tails) <= MAX_CONTRACTED_EDGE_FRACTION * len(tails):
            node_mask, flows_per_lam = _estimate_solution(coarse_graph)
            lam = coarse_graph.compute_ratio(node_mask) or np.inf
            flows_per_lam = _expand_flows(middle_graph, middle_labels, coarse_graph, flows_per_lam, lam)
            flows_per_lam = _expand_flows(graph, labels, middle_graph, flows_per_lam, lam)
            node_mask = node_mask[middle_labels][labels]
    ratio = graph.compute_ratio(node_mask)
    if not ratio:
        return node_mask, flows_per_lam
    lam = LAM_FRACTION * ratio
    degrees = np.bincount(tails, minlength=node_count) + np.bincount(heads, minlength=node_count)
    denoiser = PrimalDualDenoiser(np.ones(node_count), tails, heads, degrees)
    flows, _, values = denoiser.approximate_flows(
        supplies, lam * weights, lam * flows_per_lam, ITERATIONS_PER_LEVEL
    )
    level_set = _find_best_level_set(graph, values)
    return level_set if graph.compute_ratio(level_set) > ratio else node_mask, flows / lam


def _expand_flows(
    graph: _Graph, labels: Array, contracted: _Graph, flows_per_lam: Array, lam: float
) -> Array:
    """Divide each flow of `contracted` among its edges in `graph`, and balance each contracted pair."""
    tails, heads, weights, supplies = graph
    shape = (len(contracted.supplies), len(contracted.supplies))
    saturations = sp.csr_array(
        (flows_per_lam / contracted.weights, (contracted.tails, contracted.heads)), shape
    )
    tail_labels = labels[tails]
    head_labels = labels[heads]
    flows_per_lam = weights * (saturations - saturations.T)[tail_labels, head_labels]
    excess = supplies / lam + np.bincount(tails, flows_per_lam, len(supplies))
    excess -= np.bincount(heads, flows_per_lam, len(supplies))
    inner = np.flatnonzero(tail_labels == head_labels)
    shares = weights[inner] / np.bincount(tail_labels[inner], weights[inner])[tail_labels[inner]]
    flows_per_lam[inner] = shares * (excess[heads[inner]] - excess[tails[inner]]) / 2
    return flows_per_lam.clip(-weights, weights)


def _find_best_level_set(graph: _Graph, values: Array) -> Array:
    """Return the mask of the set with the largest ratio, of those below evenly spaced thresholds."""
    levels = ((values - values.min()) / (np.ptp(values) or 1.0) * LEVEL_SET_COUNT).astype(np.uint16)
    tail_levels = levels[graph.tails]
    head_levels = levels[graph.heads]
    cut_starts = np.bincount(np.minimum(tail_levels, head_levels), graph.weights, LEVEL_SET_COUNT + 1)
    cut_stops = np.bincount(np.maximum(tail_levels, head_levels), graph.weights, LEVEL_SET_COUNT + 1)
    cuts = (cut_starts - cut_stops)[:-1].cumsum()
    supplies = np.bincount(levels, graph.supplies, LEVEL_SET_COUNT + 1)[:-1].cumsum()
    return levels <= np.argmax(np.abs(supplies) / np.where(cuts > 0, cuts, np.inf))


def _contract_pairs(graph: _Graph) -> tuple[Array, _Graph]:
    """Return each node's label in the graph with a matching contracted, and that graph."""
    adjacency = _merge_parallel_edges(graph.tails, graph.heads, graph.weights, len(graph.supplies))
    labels = _match_nodes(adjacency.indptr, adjacency.indices, adjacency.data)
    supplies = np.bincount(labels, graph.supplies)
    edges = _merge_parallel_edges(labels[graph.tails], labels[graph.heads], graph.weights, len(supplies))
    edges = edges.tocoo()
    return labels, _Graph(edges.row, edges.col, edges.data, supplies)


def _merge_parallel_edges(tails: Array, heads: Array, weights: Array, node_count: int) -> Matrix:
    """Return the strict upper triangle of the weighted adjacency matrix."""
    is_loop = tails == heads
    entries = np.minimum(tails, heads).astype(np.int32), np.maximum(tails, heads).astype(np.int32)
    adjacency = sp.csr_array((weights * ~is_loop, entries), (node_count, node_count))
    adjacency.eliminate_zeros()
    return adjacency


@jit_exact
def _match_nodes(indptr: Array, neighbors: Array, weights: Array) -> Array:
    """Pair each node, in order, with the unpaired later neighbor of largest weight. A grid stays a grid."""
    labels = np.full(len(indptr) - 1, -1, np.int32)
    label_count = 0
    for i in range(len(labels)):
        if labels[i] >= 0:
            continue
        partner = i
        max_weight = 0.0
        for entry in range(indptr[i], indptr[i + 1]):
            if labels[neighbors[entry]] < 0 and weights[entry] > max_weight:
                partner = neighbors[entry]
                max_weight = weights[entry]
        labels[i] = labels[partner] = label_count
        label_count += 1
    return labels
