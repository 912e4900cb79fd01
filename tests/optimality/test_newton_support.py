"""The last Newton steps of a lasso, which share one factorization while a few signs change."""

from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import l1forms as lf
from l1forms.optimality.newton import support
from l1forms.optimality.newton.quadratic import GramModel
from l1forms.optimality.newton.violations import measure_violations
from l1forms.problem.least_squares import QuadraticModel


def make_model(X, y, anchor):
    design = QuadraticModel(X, y).design
    model = GramModel(design, np.empty(0), 1.0, anchor, X.T @ (X @ anchor - y))
    model.cache_gram(X.T @ X)
    return model


def solve_lasso(X, y, weights, lam):
    return lf.Model(X, y, lf.L1(weights=weights), loss="rss/2", intercept=False).solve(lam=lam)


def make_data(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(120, 60))
    return (
        X,
        X[:, :10] @ rng.normal(size=10) + rng.normal(size=120),
        rng.uniform(0.5, 2, 60) * (np.arange(60) > 1),
    )


@pytest.mark.parametrize("is_constrained", [False, True])
def test_a_returned_minimizer_is_exact_and_most_sign_changes_need_no_factorization(
    is_constrained, monkeypatch
):
    factorize = Mock(wraps=support.factorize_cholesky)
    monkeypatch.setattr(support, "factorize_cholesky", factorize)
    entering_count = leaving_count = 0
    for seed in range(20):
        X, y, weights = make_data(seed)
        start_lam = 4.0 * (1.08, 0.93)[seed % 2]
        start, expected = solve_lasso(X, y, weights, start_lam), solve_lasso(X, y, weights, 4.0)
        solver = support.SupportSolver(weights, expected.norm if is_constrained else None)
        result = solver.solve_model(make_model(X, y, start.coef), start_lam if is_constrained else 4.0)
        if result is not None:
            assert_allclose(result[0], expected.coef, atol=1e-12)
            assert_array_equal(result[0] == 0, expected.coef == 0)
            assert result[1] == pytest.approx(4.0, rel=1e-11)
            entering_count += (result[0][start.coef == 0] != 0).any()
            leaving_count += (result[0][start.coef != 0] == 0).any()
    assert min(entering_count, leaving_count) >= 3
    assert factorize.call_count == 20


def test_a_column_that_enters_from_outside_the_factorization_is_detected(monkeypatch):
    monkeypatch.setattr(support, "MIN_FACTORIZED_GRADIENT", np.inf)
    X, y, weights = make_data(0)
    weights += 0.1
    start = solve_lasso(X, y, weights, 8.0).coef
    assert (solve_lasso(X, y, weights, 6.0).coef[start == 0] != 0).any()
    assert support.SupportSolver(weights, None).solve_model(make_model(X, y, start), 6.0) is None


def test_a_duplicate_of_a_column_in_the_support_is_not_factorized():
    X, y, weights = make_data(1)
    expected = solve_lasso(X, y, weights, 4.0).coef
    index = 2 + np.abs(expected[2:]).argmax()
    X, weights, expected = np.c_[X, X[:, index]], np.r_[weights, 1.01 * weights[index]], np.r_[expected, 0.0]
    coef, _ = support.SupportSolver(weights, None).solve_model(make_model(X, y, 1.001 * expected), 4.0)
    assert_allclose(coef, expected, atol=1e-12)


def test_the_violations_of_single_columns_follow_their_definition():
    rng = np.random.default_rng(3)
    gradient, norms, lam = rng.normal(size=21), rng.uniform(1, 2, 21), np.array([0.5, 2.0])
    coef = rng.normal(size=21) * (np.arange(21) % 5 == 1)
    term_weights = np.zeros((2, 3, 21))
    term_weights[:, 0, 1:] = rng.uniform(0.1, 1, (2, 20))  # the first column is unpenalized
    weights = lam @ term_weights[:, 0]
    is_kept = (coef != 0) | (weights == 0)
    violations = np.empty(21)
    residual = measure_violations(gradient, coef, norms, np.arange(22), lam, term_weights, violations)
    assert_allclose(violations, np.where(is_kept, -np.inf, (np.abs(gradient) - weights) / norms))
    assert residual == pytest.approx(np.abs((gradient + weights * np.sign(coef)) / norms)[is_kept].max())
