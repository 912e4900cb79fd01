"""Newton steps on a working set and on the rows of a wide X, against the general steps on all of X."""

from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds
from scipy.special import expit

import l1forms as lf
from l1forms.optimality.newton.iteration import NewtonIteration
from l1forms.optimality.newton.working_set import WorkingSetSearch
from l1forms.problem.design import DesignMatrix

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_data(n, p):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    y = rng.random(n) < expit(X[:, :12] @ rng.normal(size=12) / 2)
    return X * 10 ** rng.uniform(-0.5, 0.5, p) + 3, y, rng.uniform(0.5, 2, n)


def record_searches(monkeypatch):
    candidates, find_candidate = [], WorkingSetSearch.find_candidate

    def record_candidate(search):
        candidates.append(find_candidate(search))
        return candidates[-1]

    monkeypatch.setattr(WorkingSetSearch, "find_candidate", record_candidate)
    return candidates


@pytest.mark.parametrize("shape", [(100, 600), (2000, 60)])
@pytest.mark.parametrize("has_groups", [False, True])
def test_the_working_set_converges_under_sign_constraints(shape, has_groups, monkeypatch):
    X, y, weights = make_data(*shape)
    kinds = np.arange(shape[1]) % 7
    bounds = Bounds(
        np.where(kinds < 4, 0, -np.inf), np.where(kinds >= 3, 0, np.inf) + np.where(kinds == 6, np.inf, 0)
    )
    term = lf.GroupL2(np.arange(shape[1]) // 4) if has_groups else lf.L1(weights=np.arange(shape[1]) > 2)
    model = lf.Model(X, y, term, loss="logistic", sample_weight=weights, constraints=bounds)
    lam = model.lam_max() / 10
    candidates = record_searches(monkeypatch)
    fit = model.solve(lam=lam, solver="native")
    constrained = model.solve(radius=fit.norm, solver="native")
    monkeypatch.setattr(NewtonIteration, "_accepts_working_set", lambda _: False)
    expected = model.solve(lam=lam).coef
    assert [candidate.is_converged for candidate in candidates] == [True, True]
    for coef in fit.coef, constrained.coef, *(candidate.coef for candidate in candidates):
        assert_allclose(coef, expected, atol=1e-9)
        assert_array_equal(coef == 0, expected == 0)
    assert constrained.lam == pytest.approx(lam, rel=1e-9)


@pytest.mark.parametrize(("shape", "search_count"), [((2000, 150), 1), ((80, 900), 0)])
def test_a_large_ridge_is_stationary_without_a_gram_matrix_of_the_rows_at_each_step(
    shape, search_count, monkeypatch
):
    X, y, weights = make_data(*shape)
    candidates = record_searches(monkeypatch)
    monkeypatch.setattr(DesignMatrix, "compute_row_gram", Mock(side_effect=AssertionError))
    model = lf.ridge(X, y, loss="logistic", sample_weight=weights)
    fit = model.solve(lam=0.01, solver="native")
    residuals = weights * (y - expit(fit.intercept + X @ fit.coef)) / weights.sum()
    assert_allclose(residuals @ X, 0.02 * fit.coef, atol=1e-12)
    assert len(candidates) == search_count
    assert model.solve(radius=fit.norm).lam == pytest.approx(0.01, rel=1e-9)
