"""Columns, or edge weights, that span many powers of ten."""

from unittest.mock import Mock

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import Bounds, LinearConstraint

import l1forms as lf
from l1forms.optimality import pipeline


def make_constrained_group_lasso(seed, standardize=False):
    """Return a model, whose kind of constraint depends on `seed`, and a lam."""
    rng = np.random.default_rng(seed)
    n = int(rng.choice([8, 15, 60]))
    p = int(rng.choice([6, 9, 12]))
    units = 10 ** rng.choice([-3.0, -2, 0, 3, 4], p)
    Z = rng.normal(size=(n, p))
    y = Z @ (rng.normal(size=p) * (rng.random(p) < 0.6)) + rng.normal(size=n)
    X = Z * units
    constraints = [
        [Bounds(-1, 1)],
        [LinearConstraint(np.ones((1, p)), 0, 0)],
        [LinearConstraint(rng.normal(size=(3, p)), ub=0)],
        [LinearConstraint(np.ones((1, p)), 1, 1), Bounds(lb=0)],
    ][seed % 6]
    model = lf.group_lasso(X, y, np.arange(p) // 3, constraints=constraints, standardize=standardize)
    return model, 10 ** rng.uniform(-6, -0.1) * np.abs((Z if standardize else X).T @ y).max() / n


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize(
    ("seed", "standardize"),
    [
        *((seed, False) for seed in (42, 66, 151, 206, 357, 396, 541)),
        *((seed, True) for seed in (8, 13, 277)),
    ],
)
def test_constrained_group_lasso_agrees_in_both_forms(seed, standardize):
    model, lam = make_constrained_group_lasso(seed, standardize)
    penalized = model.solve(lam=lam)
    constrained = model.solve(radius=penalized.norm)
    assert constrained.lam == pytest.approx(lam, rel=1e-6)
    np.testing.assert_allclose(constrained.fitted, penalized.fitted, atol=1e-7)
    assert penalized.objective == pytest.approx(model.penalized(lam).problem.solve(cp.CLARABEL), rel=1e-5)


@pytest.mark.parametrize("seed", [45, 201])
def test_group_lasso_on_the_simplex_reaches_its_minimum_norm_only_in_the_limit(seed):
    model, _ = make_constrained_group_lasso(seed)
    assert model.lam_max() == np.inf


def test_the_search_for_lam_and_the_attempt_at_lam_max_do_not_call_each_other(monkeypatch):
    monkeypatch.setattr(pipeline, "refine_and_certify", Mock(side_effect=lf.SolveError("Not certified.")))
    model, lam = make_constrained_group_lasso(45)
    with pytest.raises(lf.SolveError, match="Not certified"):
        model.solve(lam=lam)


def make_weighted_graph(rng, max_node_count, max_exponents):
    """Return the node count, and a connected graph with log-uniform edge weights."""
    node_count = int(rng.integers(4, max_node_count))
    edges = {(int(rng.integers(0, node)), node) for node in range(1, node_count)}
    for _ in range(int(rng.integers(0, 2 * node_count))):
        edges.add(tuple(sorted(rng.choice(node_count, 2, replace=False).tolist())))
    exponent = rng.choice(max_exponents)
    return node_count, lf.graph(sorted(edges), weights=10 ** rng.uniform(-exponent, exponent, len(edges)))


@pytest.mark.parametrize("seed", [41, 65, 79, 287, 329])
def test_signal_on_a_weighted_graph_is_constant_at_lam_max(seed):
    rng = np.random.default_rng(seed)
    node_count, D = make_weighted_graph(rng, 30, [3])
    model = lf.generalized_lasso(None, rng.normal(size=node_count), D)
    lam_max = model.lam_max()
    fit = model.solve(lam=lam_max)
    assert (fit.df, fit.norm) == (1, 0)
    assert model.solve(lam=(1 - 1e-8) * lam_max).df == 2


@pytest.mark.parametrize("seed", [113, 143, 193])
def test_logistic_fit_on_a_weighted_graph_is_fused_at_lam_max(seed):
    rng = np.random.default_rng(seed)
    node_count, D = make_weighted_graph(rng, 20, [2, 4])
    model = lf.generalized_lasso(rng.normal(size=(40, node_count)), rng.random(40) < 0.5, D, loss="logistic")
    fit = model.solve(lam=model.lam_max())
    assert (fit.df, fit.norm) == (1, 0)
