"""The exact proximal operator of L1 terms whose rows each compare two coefficients or select one.

    prox(y) = argmin (1/2) sum_i w_i (b_i - y_i)² + sum_k lam_k ||D_k b||_1

The rows of all terms are the edges of one graph, in which a selected coefficient is joined to a ground node
with the value 0. A term c sum_i w_i |b_i| is left out of the graph, and is applied afterwards by soft
thresholding.

Reference: Friedman, Hastie, Höfling and Tibshirani (2007), "Pathwise coordinate optimization", Annals of
Applied Statistics 1(2), for the soft thresholding.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np

from l1forms.linalg.basis import ClusterBasis
from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.graph import ChainOperator, GraphOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.solvers.total_variation import chain
from l1forms.solvers.total_variation.max_flow import MaxFlowDenoiser
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array


class ProxResult(NamedTuple):
    coef: Array
    unthresholded_coef: Array
    compute_flows: Callable[[], Array]  # on the edges


class TotalVariationProx:
    """The proximal operator for fixed `operators` and node `weights`."""

    def __init__(self, operators: Sequence[Operator], weights: Array | None = None) -> None:
        self.operators = operators
        self.weights = weights
        self.threshold_term_index: int | None = None
        self._threshold_per_lam = 0.0
        if len(operators) > 1:
            for k, D in enumerate(operators):
                if scale := _compute_threshold_scale(D, weights):
                    self.threshold_term_index = k
                    self._threshold_per_lam = scale
                    break
        self._graphs = {k: _to_graph(D) for k, D in enumerate(operators) if k != self.threshold_term_index}
        graphs = list(self._graphs.values())
        self.graph = graphs[0]
        if len(graphs) > 1:
            tails = np.concatenate([D.tails for D in graphs])
            heads = np.concatenate([D.heads for D in graphs])
            self.graph = GraphOperator(self.graph.shape[1], tails, heads, 1.0)
        self._is_chain = isinstance(self.graph, ChainOperator)

    def denoise_signal(self, y: Array, lam: Sequence[float] | Array) -> ProxResult:
        """Return prox(y), for one `lam` per term."""
        capacities = [lam[k] * np.abs(D.weights) for k, D in self._graphs.items()]
        if self._is_chain:
            chain_capacities = np.atleast_1d(capacities[0])
            coef = chain.denoise_signal(y, self.weights, chain_capacities)
            compute_flows = partial(chain.compute_flows, y, self.weights, chain_capacities, coef)
            result = ProxResult(coef, coef, compute_flows)
        else:
            capacities = [np.broadcast_to(c, D.shape[0]) for c, D in zip(capacities, self._graphs.values())]
            result = self._denoise_on_graph(y, np.concatenate(capacities))
        if self.threshold_term_index is None:
            return result
        threshold = self._threshold_per_lam * lam[self.threshold_term_index]
        return result._replace(coef=result.coef - result.coef.clip(-threshold, threshold))

    @cached_property
    def _max_flow(self) -> MaxFlowDenoiser:
        """The ground is the last node, with a weight so large that its value stays 0."""
        weights = np.ones(self.graph.shape[1]) if self.weights is None else self.weights
        return MaxFlowDenoiser(np.append(weights, weights.sum() / EPS**2), self.graph.tails, self.graph.heads)

    def _cap_capacities(self, y: Array, capacities: Array) -> Array:
        """Lower the capacities that no flow can reach. They would absorb the digits of the flows."""
        return np.minimum(capacities, 4 * np.abs(y if self.weights is None else self.weights * y).sum())

    def find_min_cut(self, y: Array, capacities: Array, flows: Array) -> tuple[Array, Array]:
        """Run `MaxFlowDenoiser.find_min_cut` on `graph`. The mask's last entry is that of the ground."""
        return self._max_flow.find_min_cut(np.append(y, 0.0), self._cap_capacities(y, capacities), flows)

    def _denoise_on_graph(self, y: Array, capacities: Array) -> ProxResult:
        values, flows = self._max_flow.denoise_signal(np.append(y, 0.0), self._cap_capacities(y, capacities))
        coef = np.where(values == values[-1], 0.0, values)[:-1]
        return ProxResult(coef, coef, lambda: flows)

    def compute_duals(self, result: ProxResult) -> list[Array]:
        """Return u for each term, with w (b - y) + sum D'u = 0."""
        graphs = self._graphs.values()
        term_flows = np.split(result.compute_flows(), np.cumsum([D.shape[0] for D in graphs])[:-1])
        duals = [
            flows if np.all(D.weights == 1) else flows / D.weights for flows, D in zip(term_flows, graphs)
        ]
        if self.threshold_term_index is not None:
            D = cast(SelectionOperator, self.operators[self.threshold_term_index])
            shrinkage = (result.unthresholded_coef - result.coef)[D.columns]
            duals.insert(self.threshold_term_index, shrinkage * np.sign(D.weights) / self._threshold_per_lam)
        return duals

    def find_clusters(self, coef: Array) -> ClusterBasis:
        """Return the connected sets of equal coefficients, except those that contain the ground."""
        if self._is_chain:
            fused_mask = coef[1:] == coef[:-1]
        else:
            values = np.append(coef, 0.0)
            fused_mask = values[self.graph.tails] == values[self.graph.heads]
        return cast(ClusterBasis, self.graph.compute_null_space(fused_mask).basis)


def _compute_threshold_scale(D: Operator, weights: Array | None) -> float:
    """Return the c with ||D b||_1 = c sum w |b|, or 0 if there is none."""
    if not isinstance(D, SelectionOperator):
        return 0.0
    column_sums = D.abs_rmatvec(np.ones(D.shape[0]))
    if weights is None:
        weights = np.ones(len(column_sums))
    scale = float(column_sums.max() / weights.max())
    is_proportional = weights.all() and np.allclose(column_sums, scale * weights, rtol=4 * EPS, atol=0)
    return scale if is_proportional else 0.0


def _to_graph(D: Operator) -> GraphOperator:
    if isinstance(D, SelectionOperator):
        return GraphOperator(D.shape[1], np.full(D.shape[0], D.shape[1]), D.columns, D.weights)
    assert isinstance(D, GraphOperator)
    return D
