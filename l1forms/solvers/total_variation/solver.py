"""The direct solver for a signal on a chain or a graph, with at most one radius.

The penalized form is one evaluation of `prox`. On a face, a cluster C of equal coefficients has the value

    b_C = (sum_C w y - lam g_C) / sum_C w,

where g_C is the derivative of the norm P with respect to b_C. So P is piecewise linear in lam, with
dP/dlam = -sum over C of g_C² / sum_C w, and Newton's method finds the multiplier of a radius exactly.

References: see `chain` and `max_flow`, and Hoefling (2010), "A path algorithm for the fused lasso signal
approximator", Journal of Computational and Graphical Statistics 19(4).
"""

from functools import partial

import numpy as np

from l1forms.linalg.basis import ClusterBasis, RunBasis
from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.graph import ChainOperator, GraphOperator
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers.multiplier_search import NormEvaluation, find_multiplier, interpolate_false_position
from l1forms.solvers.total_variation.prox import ProxResult, TotalVariationProx
from l1forms.utils.typing import Array

MAX_NEWTON_STEPS = 100
MAX_CLUSTER_FRACTION = 0.25  # of the nodes; with more clusters, a contracted graph is no faster to solve
RADIUS_TOLERANCE = 1e-13  # relative to the value at lam = 0 of the face's linear function P(lam)
MIN_RELATIVE_LAM = 1e-12  # with missing observations, which lam = 0 would leave undetermined
BLOCK_LENGTH = 16
MIN_BLOCKED_LENGTH = 20_000  # of a chain whose search starts from the multiplier for its block means


def solve(
    problem: Problem, hyperparameters: Hyperparameters, warm_start: Candidate | None = None
) -> Candidate:
    y = problem.quadratic.y
    operators = [penalty.operator for penalty in problem.penalties]
    prox = TotalVariationProx(operators, problem.design.weights)
    lam = [value or 0.0 for value in hyperparameters.lam]
    if None in hyperparameters.lam:
        k = hyperparameters.lam.index(None)
        if warm_start is not None and warm_start.lam[k] < np.inf:
            lam[k] = warm_start.lam[k]
        lam[k], result = _solve_constrained(prox, y, lam, k, hyperparameters.radius[k] or 0.0)
    else:
        result = prox.denoise_signal(y, lam)
    return Candidate(result.coef, lam, None, prox.compute_duals(result), is_converged=True)


def _solve_constrained(
    prox: TotalVariationProx, y: Array, lam: list[float], term_index: int, radius: float
) -> tuple[float, ProxResult]:
    """Return the multiplier of `radius` and the solution, starting from `lam[term_index]` unless it is 0."""
    D = prox.operators[term_index]
    weights = prox.weights
    is_thresholded = prox.threshold_term_index is not None

    def evaluate_norm(term_lam: float) -> NormEvaluation[ProxResult]:
        result = prox.denoise_signal(y, [*lam[:term_index], term_lam, *lam[term_index + 1 :]])
        clusters = prox.find_clusters(result.coef)
        norm, decrease_rate = _linearize_norm(D, result.coef, clusters, weights, is_thresholded)
        excess = norm - radius
        is_final = abs(excess) <= RADIUS_TOLERANCE * (radius + term_lam * decrease_rate)
        if not decrease_rate:
            return NormEvaluation(result, excess, 2 * term_lam if excess > 0 else 0.0, is_final)
        newton_lam = term_lam + excess / decrease_rate
        improve_lam = None
        is_contractible = isinstance(D, ChainOperator) or clusters.shape[1] <= MAX_CLUSTER_FRACTION * len(y)
        if len(lam) == 1 and isinstance(D, GraphOperator) and excess > 0 and is_contractible:
            improve_lam = partial(_solve_contracted, D, y, weights, clusters, newton_lam, radius)
        return NormEvaluation(result, excess, newton_lam, is_final, improve_lam)

    initial_lam = lam[term_index]
    if not initial_lam and len(lam) == 1 and isinstance(D, ChainOperator) and len(y) >= MIN_BLOCKED_LENGTH:
        initial_lam = _estimate_chain_lam(D, y, weights, radius)
    row_sums = D.abs_matvec(np.broadcast_to(1.0, len(y)))
    mean_weight = 1.0 if weights is None else float(weights.mean())
    typical_lam = 4 * mean_weight * float(np.abs(D.matvec(y)).sum() / (np.square(row_sums).sum() or 1.0))
    min_lam = 0.0 if weights is None or weights.all() else MIN_RELATIVE_LAM * typical_lam
    multiplier, evaluation = find_multiplier(
        evaluate_norm,
        max(initial_lam or typical_lam, min_lam),
        safeguard=interpolate_false_position,
        max_steps=MAX_NEWTON_STEPS,
        min_lam=min_lam,
        negligible_lam=min_lam,
    )
    return multiplier, evaluation.result


def _linearize_norm(
    D: Operator, coef: Array, clusters: ClusterBasis, weights: Array | None, is_thresholded: bool = False
) -> tuple[float, float]:
    """Return P = ||D b||_1 and -dP/dlam. If `is_thresholded`, zero coefficients stay zero."""
    rows = D.matvec(coef)
    signs = np.sign(rows)
    subgradient = D.rmatvec(signs)
    if is_thresholded:
        subgradient = subgradient * (coef != 0)
    cluster_gradient = clusters.rmatvec(subgradient)
    cluster_weights = _sum_cluster_weights(clusters, weights)
    sensitivity = cluster_gradient / np.where(cluster_weights > 0, cluster_weights, np.inf)
    return float(rows @ signs), float(cluster_gradient @ sensitivity)


def _solve_contracted(
    D: GraphOperator,
    y: Array,
    weights: Array | None,
    clusters: ClusterBasis,
    lam: float,
    radius: float,
) -> float:
    """Continue Newton's method from `lam`, contracting each cluster to one node after every step.

    This assumes that no cluster splits as lam grows. On a chain with equal weights the result is exact.
    """
    for _ in range(MAX_NEWTON_STEPS):
        D, y, weights = _contract_clusters(D, y, weights, clusters)
        prox = TotalVariationProx([D], weights)
        coef = prox.denoise_signal(y, [lam]).coef
        clusters = prox.find_clusters(coef)
        norm, decrease_rate = _linearize_norm(D, coef, clusters, weights)
        if not decrease_rate or norm - radius <= RADIUS_TOLERANCE * (radius + lam * decrease_rate):
            break
        lam += (norm - radius) / decrease_rate
    return lam


def _contract_clusters(
    D: GraphOperator, y: Array, weights: Array | None, clusters: ClusterBasis
) -> tuple[GraphOperator, Array, Array]:
    """Return D, y and the weights of the graph with one node for each cluster."""
    cluster_count = clusters.shape[1]
    if isinstance(clusters, RunBasis):
        edges = clusters.starts[1:] - 1
    else:
        labels = np.append(clusters.labels, np.intp(cluster_count))
        edges = np.flatnonzero(labels[D.tails] != labels[D.heads])
    edge_weights = D.weights if np.ndim(D.weights) == 0 else np.asarray(D.weights)[edges]
    if isinstance(clusters, RunBasis):
        D = ChainOperator(cluster_count, edge_weights)
    else:
        D = GraphOperator(cluster_count, labels[D.tails[edges]], labels[D.heads[edges]], edge_weights)
    weighted_sums = clusters.rmatvec(y if weights is None else weights * y)
    weights = _sum_cluster_weights(clusters, weights)
    return D, weighted_sums / np.where(weights > 0, weights, 1.0), weights


def _estimate_chain_lam(D: ChainOperator, y: Array, weights: Array | None, radius: float) -> float:
    """Return the multiplier for the means of short blocks. It is typically a little below that for `y`."""
    blocks = RunBasis(np.arange(0, len(y), BLOCK_LENGTH), len(y))
    block_operator, means, block_weights = _contract_clusters(D, y, weights, blocks)
    if np.abs(block_operator.matvec(means)).sum() <= radius:
        return 0.0
    return _solve_constrained(TotalVariationProx([block_operator], block_weights), means, [0.0], 0, radius)[0]


def _sum_cluster_weights(clusters: ClusterBasis, weights: Array | None) -> Array:
    return clusters.counts if weights is None else clusters.rmatvec(weights)
