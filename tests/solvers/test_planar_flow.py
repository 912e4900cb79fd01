"""The planar method for lam_max of an image, against maximum flows."""

import numpy as np
import pytest

import l1forms as lf
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.linalg.operators.grid import GridOperator
from l1forms.optimality import pipeline
from l1forms.solvers.total_variation import lam_max, planar_flow


def make_supplies(name, shape, rng):
    rows, columns = np.indices(shape)
    disc = np.hypot(rows - shape[0] / 2, columns - shape[1] / 3) < min(shape) / 4 + 0.5
    images = {"noise": rng.normal(size=shape), "disc": 1.0 * disc, "ramp": rows + columns + 0.0}
    return (images[name] - images[name].mean()).ravel()


def assert_minimal(D, g, duals):
    expected = abs(lam_max._run_dinkelbach(D, g)).max()
    assert abs(duals).max() == pytest.approx(expected, rel=1e-11)
    np.testing.assert_allclose(D.matrix.T @ duals, g, atol=1e-12 * abs(g).max())


@pytest.mark.parametrize("name", ["noise", "disc", "ramp"])
@pytest.mark.parametrize("shape", [(2, 2), (2, 40), (37, 3), (30, 41)])
@pytest.mark.parametrize("weight_decades", [0, 5])
def test_planar_duals_equal_the_minimum_of_maximum_flows(name, shape, weight_decades):
    rng = np.random.default_rng(0)
    D = GridOperator(shape)
    D = D.scale_rows(10 ** rng.uniform(0, weight_decades, D.shape[0]))
    g = make_supplies(name, shape, rng)
    assert_minimal(D, g, planar_flow.minimize_congestion(D, g))


def test_grid_is_recognized_in_any_edge_order_and_orientation():
    rng = np.random.default_rng(1)
    grid = GridOperator((12, 17))
    edge_count, node_count = grid.shape
    tails, heads = rng.permuted(rng.permutation(np.column_stack([grid.tails, grid.heads])), axis=1).T
    weights = rng.uniform(1, 2, edge_count) * rng.choice([-1, 1], edge_count)
    D = GraphOperator(node_count, tails, heads, weights)
    g = make_supplies("noise", grid.grid_shape, rng)
    assert_minimal(D, g, planar_flow.minimize_congestion(D, g))
    tails[0], heads[0] = 16, 17  # adjacent indices in different rows
    assert planar_flow.minimize_congestion(D, g) is None


def test_exhausted_budget_falls_back_to_maximum_flows(monkeypatch):
    D = GridOperator((20, 20))
    g = make_supplies("noise", D.grid_shape, np.random.default_rng(2))
    monkeypatch.setattr(planar_flow, "MAX_SCANS_PER_CORNER", 1)
    assert planar_flow.minimize_congestion(D, g) is None
    assert_minimal(D, g, lam_max.minimize_max_dual(D, None, g))


@pytest.mark.parametrize("shape", [(40, 45), (9, 10, 11)])
@pytest.mark.parametrize("has_gaps", [False, True])
def test_lam_max_of_a_grid_needs_no_refinement(monkeypatch, shape, has_gaps):
    rng = np.random.default_rng(3)
    y = rng.normal(size=shape) + np.indices(shape)[0] / 10
    weights = rng.integers(0, 3, y.size) if has_gaps else None
    model = lf.generalized_lasso(None, y.ravel(), lf.grid(shape), sample_weight=weights)
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "solve_fused_graph", lambda *_: None)
        expected = model.lam_max()
    if not has_gaps:
        monkeypatch.delattr(pipeline, "refine_candidate")
    assert model.lam_max() == pytest.approx(expected, rel=1e-11)


def test_lam_max_of_a_constant_image_is_zero():
    assert lf.generalized_lasso(None, np.full((40, 40), 0.1), lf.grid()).lam_max() == 0


@pytest.mark.parametrize("shape", [(2, 2), (4, 7), (3, 2, 5)])
def test_grid_products_equal_those_of_its_matrix(shape):
    rng = np.random.default_rng(4)
    D = GridOperator(shape)
    D = D.scale_rows(rng.uniform(1, 2, D.shape[0]))
    b = rng.normal(size=D.shape[1])
    u = rng.normal(size=D.shape[0])
    differences = [np.diff(b.reshape(shape), axis=axis) for axis in range(len(shape))]
    np.testing.assert_allclose(D.matrix @ b, D.weights * np.concatenate(differences, axis=None))
    np.testing.assert_allclose(D.matvec(b), D.matrix @ b)
    np.testing.assert_allclose(D.abs_matvec(b), abs(D.matrix) @ b)
    np.testing.assert_allclose(D.rmatvec(u), D.matrix.T @ u)
    np.testing.assert_allclose(D.abs_rmatvec(u), abs(D.matrix).T @ u)
