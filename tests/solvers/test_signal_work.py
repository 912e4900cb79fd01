"""Bounds on the work for large signals, counted in calls."""

import math
from unittest.mock import Mock

import numpy as np
import pytest

import l1forms as lf
from l1forms.linalg import factorization
from l1forms.linalg.basis import ClusterBasis
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.optimality import active_set, tie_breaking
from l1forms.solvers.total_variation import lam_max, max_flow


def make_signal(point_count):
    positions = np.linspace(0, 1, point_count)
    noise = np.random.default_rng(0).normal(size=point_count)
    return np.sin(12 * positions) + (positions > 0.5) + 0.3 * noise


def spy_on(monkeypatch, module, name):
    spy = Mock(wraps=getattr(module, name))
    monkeypatch.setattr(module, name, spy)
    return spy


@pytest.mark.parametrize(("degree", "point_count"), [(3, 30_000), (4, 10_000), (5, 5_000)])
@pytest.mark.parametrize("is_cyclic", [False, True])
def test_knots_of_a_high_degree_need_little_refinement(monkeypatch, degree, point_count, is_cyclic):
    model = lf.generalized_lasso(None, make_signal(point_count), lf.trend(degree=degree, cyclic=is_cyclic))
    lam = 1e-3 * model.lam_max()
    faces = spy_on(monkeypatch, active_set, "Face")
    assert model.solve(lam=lam).solver == "knots"
    assert faces.call_count <= 3


def test_unpenalized_trend_starts_at_the_signal(monkeypatch):
    y = np.round(64 * make_signal(5000)) / 64
    faces = spy_on(monkeypatch, active_set, "Face")
    radius = lf.generalized_lasso(None, y, lf.trend(degree=2)).radius_max()
    assert radius == pytest.approx(abs(np.diff(y, 3)).sum(), rel=1e-12)
    assert faces.call_count <= 2


@pytest.mark.parametrize("D", [lf.chain(), lf.trend(), lf.grid((60, 50))], ids=["chain", "trend", "grid"])
@pytest.mark.parametrize("decimals", [1, 12])
def test_gaps_at_lam_zero_are_filled_from_the_last_segment(monkeypatch, D, decimals):
    weights = 1.0 * (np.random.default_rng(1).random(3000) > 0.2)
    model = lf.generalized_lasso(None, make_signal(3000).round(decimals), D, sample_weight=weights)
    with monkeypatch.context() as patch:
        patch.setattr(tie_breaking, "_find_path_end", lambda *_: None)
        expected = model.solve(lam=0).coef
    monkeypatch.delattr(tie_breaking, "minimize_norms")
    np.testing.assert_allclose(model.solve(lam=0).coef, expected, atol=1e-10)


def test_lam_max_at_a_leaf_ignores_the_rounding_error_of_the_other_nodes(monkeypatch):
    rng = np.random.default_rng(2)
    node_count = 3000
    core_nodes = np.arange(node_count - 1)
    tails = np.append(np.tile(core_nodes, 4), 0)
    heads = np.append((tails[:-1] + rng.integers(1, 2000, len(tails) - 1)) % len(core_nodes), node_count - 1)
    g = np.append(rng.uniform(-1, 1, node_count - 1), -3.0)
    g[:-1] -= g.sum() / (node_count - 1) - 1e-12
    solves = spy_on(monkeypatch, max_flow, "_extract_flows")
    duals = lam_max.minimize_max_dual(GraphOperator(node_count, tails, heads, 1.0), None, g)
    assert abs(duals).max() == pytest.approx(3, rel=1e-11)
    assert solves.call_count <= 10


def test_sum_over_a_large_cluster_is_accurate():
    values = np.full(1_000_000, 0.1)
    (total,) = ClusterBasis(np.zeros(len(values), int), 1).rmatvec(values)
    assert total == pytest.approx(math.fsum(values), rel=5e-13)


def test_stiff_term_on_long_runs_keeps_a_banded_hessian(monkeypatch):
    y = np.clip(np.linspace(-1, 2, 4000), 0, 1)
    terms = [lf.L1(lf.chain()), lf.SquaredL2(lf.trend(degree=2))]
    monkeypatch.delattr(factorization, "factorize_sparse")
    fit = lf.Model(None, y, terms).solve(lam=[1e-2, 3e6])
    assert np.count_nonzero(np.diff(fit.coef) == 0) > 500
