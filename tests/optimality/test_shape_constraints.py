"""Trends whose active rows include differences of a lower order, which make the higher ones dependent."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import LinearConstraint

import l1forms as lf

POSITIONS = np.linspace(0, 1, 100)
Y = np.sin(5 * POSITIONS) + 3 * POSITIONS**2 + 0.3 * np.random.default_rng(0).normal(size=100)
SECOND, THIRD = (np.diff(np.eye(100), order, axis=0) for order in (2, 3))


@pytest.mark.parametrize("lam", [0.1, 10.0, 1000.0])
def test_a_convex_quadratic_trend_agrees_with_cvxpy(lam):
    model = lf.generalized_lasso(
        None, Y, lf.trend(degree=2), loss="rss/2", constraints=LinearConstraint(SECOND, lb=0)
    )
    b = cp.Variable(100)
    objective = cp.Minimize(cp.sum_squares(Y - b) / 2 + lam * cp.norm1(THIRD @ b))
    cp.Problem(objective, [SECOND @ b >= 0]).solve(
        "CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11
    )
    assert_allclose(model.solve(lam=lam).coef, b.value, atol=1e-6)


@pytest.mark.parametrize("lam", [(0.1, 1.0), (10.0, 3.0), (100.0, 100.0)])
def test_the_order_of_two_trend_terms_does_not_change_the_fit(lam):
    terms = [lf.L1(lf.trend(degree=2)), lf.L1(lf.trend(degree=1))]
    expected = lf.Model(None, Y, terms[::-1], loss="rss/2").solve(lam=lam[::-1]).coef
    assert_allclose(lf.Model(None, Y, terms, loss="rss/2").solve(lam=lam).coef, expected, atol=1e-10)


def build_differences(point_count, order):
    return lf.trend(point_count, order - 1).matrix if order else sp.eye_array(point_count, format="csr")


def draw_signal(point_count):
    positions = np.linspace(0, 1, point_count)
    noise = np.random.default_rng(0).normal(size=point_count)
    return np.sin(13 * positions) + (positions > 0.5) + 0.3 * noise


def build_model(y, degree, order):
    constraint = LinearConstraint(build_differences(len(y), order), lb=0)
    return lf.generalized_lasso(None, y, lf.trend(degree=degree), loss="rss/2", constraints=constraint)


@pytest.mark.parametrize("order", range(4))
@pytest.mark.parametrize("degree", range(4))
def test_a_planted_solution_with_dependent_active_rows_is_recovered(degree, order):
    """The solution is 0 up to a knot and then a power. y follows from it and from feasible duals."""
    point_count = 600
    D, A = build_differences(point_count, degree + 1), build_differences(point_count, order)
    expected = (np.arange(point_count) == 400).astype(float)
    for _ in range(max(degree + 1, order)):
        expected = expected.cumsum()
    lam = 50.0
    duals = lam * np.where(D @ expected == 0, 0.5 * np.sin(np.arange(D.shape[0]) / 40), 1.0)
    constraint_duals = (A @ expected == 0) * (2 + np.cos(np.arange(A.shape[0]) / 25))
    expected /= expected.max()
    model = build_model(expected + D.T @ duals - A.T @ constraint_duals, degree, order)
    assert_allclose(model.solve(lam=lam).coef, expected, atol=1e-10)


@pytest.mark.parametrize(
    ("degree", "order"), [(0, 3), (1, 2), (2, 1), (2, 2), (2, 3), (3, 0), (3, 2), (3, 3)]
)
def test_a_long_trend_has_the_same_fit_in_both_forms(degree, order):
    model = build_model(draw_signal(3000), degree, order)
    lam = 0.1 * 100.0**degree
    fit = model.solve(lam=lam)
    constrained_fit = model.solve(radius=fit.norm)
    assert np.diff(fit.coef, order).min() >= -1e-14
    assert_allclose(constrained_fit.coef, fit.coef, atol=1e-8)
    assert constrained_fit.lam == pytest.approx(lam, rel=1e-6)


@pytest.mark.parametrize(("degree", "order"), [(0, 1), (0, 2), (1, 2), (1, 3), (2, 2), (3, 3)])
def test_lam_max_is_the_threshold_of_a_zero_norm(degree, order):
    model = build_model(draw_signal(1000), degree, order)
    lam_max = model.lam_max()
    assert model.solve(lam=1.0001 * lam_max).norm == 0
    assert model.solve(lam=0.9999 * lam_max).norm > 0


def test_a_monotone_trend_has_exact_ties():
    steps = np.diff(build_model(draw_signal(3000), 2, 1).solve(lam=100.0).coef)
    assert np.count_nonzero(steps == 0) == np.count_nonzero(np.abs(steps) < 1e-13) > 100


@pytest.mark.parametrize(("degree", "order"), [(2, 1), (2, 3), (3, 2), (3, 3)])
def test_radius_max_is_the_norm_of_the_shape_regression(degree, order):
    y = draw_signal(3000)
    constraint = LinearConstraint(build_differences(3000, order), lb=0)
    rows = np.diff(lf.Model(None, y, [], constraints=constraint).solve().coef, degree + 1)
    expected = np.abs(rows[np.abs(rows) > 1e-13]).sum()
    assert build_model(y, degree, order).radius_max() == pytest.approx(expected, rel=1e-6)


def test_a_bound_far_from_zero_gives_the_shifted_fit():
    y = draw_signal(2000)
    expected = build_model(y, 1, 0).solve(lam=25.0).coef
    bound = LinearConstraint(build_differences(2000, 0), lb=-0.7)
    fit = lf.generalized_lasso(None, y - 0.7, lf.trend(), loss="rss/2", constraints=bound).solve(lam=25.0)
    assert fit.solver == "interior point"
    assert_allclose(fit.coef + 0.7, expected, atol=1e-10)


def test_lam_max_of_a_constant_signal_with_a_shape_constraint_is_zero():
    convex = LinearConstraint(lf.trend(800).matrix, lb=0)
    assert lf.generalized_lasso(None, np.full(800, 2.0), lf.chain(), constraints=convex).lam_max() == 0
