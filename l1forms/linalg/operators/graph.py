"""Operators whose rows are weighted differences of two coefficients: the edges of a graph."""

from functools import cache, cached_property

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from l1forms.linalg.basis import ClusterBasis, RunBasis
from l1forms.linalg.operator import NullSpace, Operator, build_csr, combine_adjacent, scatter_values
from l1forms.utils.typing import Array, Matrix


class GraphOperator(Operator):
    """(D b)_i = weights_i (b[heads_i] - b[tails_i]). Node p is the ground node, whose value is 0."""

    precedence = 1

    def __init__(self, p: int, tails: Array, heads: Array, weights: Array | float) -> None:
        self.shape = (len(tails), p)
        self.tails = tails
        self.heads = heads
        self.weights = weights

    def _build_matrix(self) -> Matrix:
        q, p = self.shape
        weights = np.broadcast_to(self.weights, q)
        values = np.column_stack([-weights, weights]).ravel()
        nodes = np.column_stack([self.tails, self.heads]).ravel()
        indptr = np.arange(0, 2 * q + 1, 2)
        if nodes.max(initial=0) < p:
            return sp.csr_array((values, nodes, indptr), shape=(q, p))
        return sp.csr_array((values, nodes, indptr), shape=(q, p + 1))[:, :p]

    def scale_rows(self, weights: Array) -> Operator:
        return GraphOperator(self.shape[1], self.tails, self.heads, self.weights * weights)

    def _apply_weights(self, v: Array) -> Array:
        return v if np.ndim(self.weights) == 0 and self.weights == 1 else v * self.weights

    def abs_matvec(self, b: Array) -> Array:
        if b.strides != (0,):
            return super().abs_matvec(b)
        # One broadcast value needs no matrix.
        return np.broadcast_to(b[0] * self._row_sums, self.shape[0])

    @cached_property
    def _row_sums(self) -> Array | float:
        has_ground = (self.tails == self.shape[1]) | (self.heads == self.shape[1])
        return np.abs(self.weights) * (2.0 - has_ground if has_ground.any() else 2.0)

    def compute_null_space(self, active_mask: Array) -> NullSpace:
        """Each connected component of the active edges has one value. The duals lie on a spanning forest."""
        p = self.shape[1]
        edges = np.flatnonzero(active_mask)
        tails = self.tails[edges]
        heads = self.heads[edges]
        adjacency = build_csr(np.ones(len(edges)), tails, heads, (p + 1, p + 1))
        component_count, labels = csgraph.connected_components(adjacency, directed=False)
        # The ground node's component is fixed at zero, so it takes the last label, which means no cluster.
        ground_label = labels[p]
        labels = np.where(labels == ground_label, component_count - 1, labels - (labels > ground_label))[:p]
        clusters = ClusterBasis(labels, component_count - 1)
        get_forest = cache(lambda: _SpanningForest(self, edges, adjacency, clusters))
        return NullSpace(
            clusters,
            has_independent_rows=len(edges) + component_count == p + 1,
            solve_duals=lambda g: get_forest().solve_duals(g),
            solve_particular=lambda v: get_forest().solve_particular(v),
        )


class _SpanningForest:
    """Breadth-first spanning trees of the clusters. A virtual edge joins each root to the ground node.

    Sums over ancestors and descendants use pointer jumping, so a tree of depth d takes log d steps.
    """

    def __init__(self, D: GraphOperator, edges: Array, adjacency: Matrix, clusters: ClusterBasis) -> None:
        self._shape = D.shape
        p = D.shape[1]
        tails = D.tails[edges]
        heads = D.heads[edges]
        roots = np.full(clusters.shape[1] + 1, p)
        np.minimum.at(roots, clusters.labels, np.arange(p))
        indices = np.append(adjacency.indices, roots[:-1].astype(adjacency.indices.dtype))
        indptr = adjacency.indptr.copy()
        indptr[-1] = len(indices)
        rooted_graph = sp.csr_array((np.ones(len(indices)), indices, indptr), shape=adjacency.shape)
        parents = csgraph.breadth_first_order(rooted_graph, p, directed=False)[1]
        parent_edges = np.full(p + 1, -1)
        for children, neighbors in (tails, heads), (heads, tails):
            is_tree_edge = parents[children] == neighbors
            parent_edges[children[is_tree_edge]] = edges[is_tree_edge]
        parents[p] = p
        self._nodes = np.flatnonzero(parent_edges >= 0)
        self._rows = parent_edges[self._nodes]
        weights = D.weights if np.ndim(D.weights) == 0 else np.asarray(D.weights)[self._rows]
        self._signed_weights = np.where(D.heads[self._rows] == self._nodes, weights, -weights)
        self._ancestors = []  # entry k maps each node to its ancestor at distance 2^k
        while parents.min() < p:
            self._ancestors.append(parents)
            parents = parents.take(parents)

    def solve_duals(self, g: Array) -> Array:
        """The weighted dual of a tree edge is the sum of `g` over its subtree."""
        subtree_sums = np.append(g, 0.0)
        for ancestors in self._ancestors:
            subtree_sums += np.bincount(ancestors, subtree_sums)
        return scatter_values(subtree_sums[self._nodes] / self._signed_weights, self._rows, self._shape[0])

    def solve_particular(self, v: Array) -> Array:
        """The value of a node is the sum of the differences on its path from the root."""
        b = scatter_values(v[self._rows] / self._signed_weights, self._nodes, self._shape[1] + 1)
        for ancestors in self._ancestors:
            b += b[ancestors]
        return b[:-1]


class ChainOperator(GraphOperator):
    """(D b)_i = weights_i (b[i + 1] - b[i]), with positive weights."""

    order = 1

    def __init__(self, p: int, weights: Array | float = 1.0) -> None:
        self.shape = (p - 1, p)
        self.weights = weights

    @cached_property
    def tails(self) -> Array:  # type: ignore[override]
        return np.arange(self.shape[0])

    @cached_property
    def heads(self) -> Array:  # type: ignore[override]
        return self.tails + 1

    def scale_rows(self, weights: Array) -> Operator:
        return ChainOperator(self.shape[1], self.weights * weights)

    def matvec(self, b: Array) -> Array:
        return self._apply_weights(b[1:] - b[:-1])

    def abs_matvec(self, b: Array) -> Array:
        if b.strides == (0,):  # a broadcast scalar
            return np.broadcast_to(2 * b[0] * self.weights, self.shape[0])
        return self._apply_weights(b[1:] + b[:-1])

    def rmatvec(self, u: Array) -> Array:
        return combine_adjacent(self._apply_weights(u), np.subtract)

    def abs_rmatvec(self, u: Array) -> Array:
        return combine_adjacent(self._apply_weights(u), np.add)

    def compute_null_space(self, active_mask: Array) -> NullSpace:
        runs = RunBasis(np.concatenate([[0], np.flatnonzero(~active_mask) + 1]), self.shape[1])

        def solve_duals(g: Array) -> Array:
            sums = np.cumsum(g)
            run_offsets = np.concatenate([[0.0], sums[runs.starts[1:] - 1]])
            return (runs.matvec(run_offsets) - sums)[:-1] * active_mask / self.weights

        def solve_particular(v: Array) -> Array:
            return np.append(0.0, np.cumsum(v * active_mask / self.weights))

        return NullSpace(runs, True, solve_duals, solve_particular)
