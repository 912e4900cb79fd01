"""The primal-dual warm start and the maximum flows, judged by the optimality conditions on each graph."""

import numpy as np
import pytest

from l1forms.linalg.operators.graph import GraphOperator
from l1forms.solvers.total_variation import lam_max
from l1forms.solvers.total_variation.max_flow import MaxFlowDenoiser
from l1forms.solvers.total_variation.primal_dual import PrimalDualDenoiser

SHAPES = {"image": (37, 41), "volume": (11, 12, 13), "strip": (700, 2)}
GRAPH_NAMES = [*SHAPES, "shuffled image", "image with extra edges"]


def build_graph(name, rng):
    shape = SHAPES.get(name, SHAPES["image"])
    node_count = int(np.prod(shape))
    nodes = (rng.permutation if name == "shuffled image" else np.arange)(node_count).reshape(shape)
    tails = np.concatenate([np.delete(nodes, -1, axis).ravel() for axis in range(len(shape))])
    heads = np.concatenate([np.delete(nodes, 0, axis).ravel() for axis in range(len(shape))])
    if name == "image with extra edges":  # reversed duplicates, and long edges
        sources = rng.integers(0, node_count // 2, 50)
        tails, heads = np.r_[tails, heads[:300], node_count - 1 - sources], np.r_[heads, tails[:300], sources]
    y = np.empty(node_count)
    y[nodes.ravel()] = (np.indices(shape)[0] > shape[0] / 3).ravel() + 0.4 * rng.normal(size=node_count)
    return GraphOperator(node_count, tails, heads, 1.0), y


@pytest.mark.parametrize("name", GRAPH_NAMES)
@pytest.mark.parametrize(("unit", "mean"), [(1.0, 0.0), (1e-60, 0.0), (1e60, 0.0), (1.0, 1e9)])
def test_warm_start_approximates_the_minimizer_in_any_units(name, unit, mean):
    rng = np.random.default_rng(0)
    D, y = build_graph(name, rng)
    weights = rng.uniform(0.5, 2, len(y))
    capacities = rng.uniform(0.1, 0.3, D.shape[0])
    expected, _ = MaxFlowDenoiser(weights, D.tails, D.heads).denoise_signal(y, capacities)
    degrees = np.bincount(np.r_[D.tails, D.heads])
    denoiser = PrimalDualDenoiser(unit * weights, D.tails, D.heads, degrees)
    capacities *= unit**2
    flows, cut_mask, values = denoiser.approximate_flows(unit * y + mean, capacities, 0 * capacities)
    assert np.std((values - mean) / unit - expected) < 0.02
    assert np.std(y - D.rmatvec(flows) / unit**2 / weights - expected) < 0.04
    assert cut_mask.any()
    assert np.mean(D.matvec(expected)[cut_mask] * flows[cut_mask] > 0) > 0.99
    np.testing.assert_array_equal(abs(flows[cut_mask]), capacities[cut_mask])


@pytest.mark.parametrize("name", GRAPH_NAMES)
@pytest.mark.parametrize(("weight_decades", "missing_fraction"), [(0, 0.0), (0, 0.4), (6, 0.1)])
def test_flows_prove_the_values_optimal(name, weight_decades, missing_fraction):
    rng = np.random.default_rng(1)
    D, y = build_graph(name, rng)
    weights = 10 ** -rng.uniform(0, weight_decades, len(y)) * (rng.random(len(y)) >= missing_fraction)
    denoiser = MaxFlowDenoiser(weights, D.tails, D.heads)
    for lam in 0.5, 0.02, 100.0, 2.0, 0.0, 0.2:
        capacities = lam * rng.integers(1, 3, D.shape[0])
        values, flows = denoiser.denoise_signal(y, capacities)
        rows = D.matvec(values)
        np.testing.assert_allclose(weights * (values - y) + D.rmatvec(flows), 0, atol=1e-11)
        assert (abs(flows) <= capacities + 1e-12).all()
        np.testing.assert_allclose(flows * rows, capacities * abs(rows), atol=1e-11)


@pytest.mark.parametrize("name", GRAPH_NAMES)
@pytest.mark.parametrize("weight_decades", [0, 6])
@pytest.mark.parametrize("ground_edge_count", [0, 40])
def test_minimax_duals_saturate_a_cut(name, weight_decades, ground_edge_count):
    rng = np.random.default_rng(2)
    D, y = build_graph(name, rng)
    tails = np.append(D.tails, np.full(ground_edge_count, len(y)))
    heads = np.append(D.heads, np.arange(ground_edge_count))
    weights = 10 ** rng.uniform(0, weight_decades, len(tails)) * rng.choice([-1, 1], len(tails))
    D = GraphOperator(len(y), tails, heads, weights)
    g = y if ground_edge_count else y - y.mean()
    duals = lam_max.minimize_max_dual(D, None, g)
    np.testing.assert_allclose(D.rmatvec(duals), g, atol=1e-14 * abs(duals * weights).max() + 1e-12)
    # Below the minimum, the denoised signal has a jump.
    denoiser = MaxFlowDenoiser(np.append(np.ones(len(y)), 1e30), tails, heads)
    values, _ = denoiser.denoise_signal(np.append(g, 0), (1 - 1e-6) * abs(duals).max() * abs(weights))
    assert abs(values[:-1]).max() > 1e-10


def test_contracted_graphs_nearly_find_the_largest_ratio():
    D, y = build_graph("image", np.random.default_rng(3))
    g = y - y.mean()
    graph = lam_max._Graph(D.tails, D.heads, np.ones(D.shape[0]), np.append(g, 0.0))
    node_mask, flows_per_lam = lam_max._estimate_solution(graph)
    expected = abs(lam_max.minimize_max_dual(D, None, g)).max()
    assert graph.compute_ratio(node_mask) == pytest.approx(expected, rel=0.01)
    assert abs(expected * D.rmatvec(flows_per_lam) - g).mean() < 0.1 * abs(g).mean()
