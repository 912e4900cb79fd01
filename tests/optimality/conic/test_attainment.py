"""Barriers, and objectives that do not attain their infimum, on the general route."""

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import Bounds, nnls
from scipy.special import xlogy

import l1forms as lf
from l1forms.analysis.verification.convex import ConvexVerifier

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 4))
Y = X @ [1, -1, 2, 0.5] + RNG.normal(size=30)
LOG_BARRIER = lf.Convex(lambda b: -cp.sum(cp.log(b)))
ENTROPY = lf.Convex(lambda b: -cp.sum(cp.entr(b)))
EXPONENTIAL_LOSS = lf.ConvexLoss(lambda y, eta: cp.exp(-cp.multiply(y, eta)))


@pytest.mark.parametrize(
    "term",
    [
        LOG_BARRIER,
        lf.Convex(lambda b: -cp.sum(cp.log(1 - b) + cp.log(1 + b))),
        lf.Convex(lambda b: cp.sum(cp.inv_pos(b))),
    ],
)
def test_barrier_that_excludes_the_minimizer_has_no_radius_max(term):
    model = lf.Model(X, Y, term)
    assert (model.radius_max(), model.lam_max()) == (np.inf, np.inf)
    with pytest.raises(lf.InputError, match="infinite at every minimizer"):
        model.solve(lam=0)
    assert model.solve(radius=model.solve(lam=0.1).norm).lam == pytest.approx(0.1, rel=1e-4)


def test_barrier_that_contains_the_minimizer_has_its_value():
    coef = np.array([1, 1e-3, 2, 0.5])
    assert lf.Model(X, X @ coef, LOG_BARRIER).radius_max() == pytest.approx(-np.log(coef).sum(), rel=1e-5)


def test_term_is_finite_on_the_boundary_of_a_closed_domain():
    coef = nnls(X - X.mean(axis=0), Y - Y.mean())[0]
    model = lf.Model(X, Y, ENTROPY)
    expected = xlogy(coef, coef).sum()
    assert (model.radius_max(), model.solve(radius=50).norm) == pytest.approx((expected, expected), rel=1e-6)
    roots = lf.Model(X, Y, lf.Convex(lambda b: -cp.sum(cp.sqrt(b))))
    assert roots.radius_max() == pytest.approx(-np.sqrt(coef).sum(), rel=1e-4)
    assert roots.solve(radius=-5).norm == pytest.approx(-5)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_convex_loss_of_separated_classes_has_no_radius_max(unit):
    model = lf.lasso(X * unit, np.sign(X[:, 0]), loss=EXPONENTIAL_LOSS)
    assert model.radius_max() == np.inf
    with pytest.raises(lf.InputError, match="no minimizer"):
        model.solve(lam=0)


def test_minimizer_exists_with_bounds_or_a_flat_loss():
    x = np.array([[-1.0], [-0.5], [0.5], [1.0]])
    y = np.sign(x[:, 0])
    hinge = lf.ConvexLoss(lambda y, eta: cp.pos(1 - cp.multiply(y, eta)) ** 1.5)
    assert lf.lasso(x, y, loss=hinge).radius_max() == pytest.approx(2, rel=1e-4)
    bounded = lf.lasso(x, y, loss=EXPONENTIAL_LOSS, constraints=Bounds(-3, 3))
    assert bounded.radius_max() == pytest.approx(3, rel=1e-6)


def test_term_that_is_zero_on_the_separating_ray_has_no_minimizer():
    model = lf.Model(X, X[:, 3] > 0, lf.Convex(lambda d: cp.sum(cp.neg(d)), lf.chain()), loss="logistic")
    with pytest.raises(lf.InputError, match="no minimizer"):
        model.solve(lam=0.1)


@pytest.mark.parametrize("row_count", [3, 30])
def test_graphical_lasso_has_a_radius_max_only_at_full_rank(row_count):
    covariance = X[:row_count].T @ X[:row_count] / row_count
    S = cp.Variable((4, 4), symmetric=True)
    model = lf.from_cvxpy(cp.trace(covariance @ S) - cp.log_det(S), cp.sum(cp.abs(S)))
    expected = np.abs(np.linalg.inv(covariance)).sum() if row_count > 4 else np.inf
    assert model.radius_max() == pytest.approx(expected, rel=1e-4)


def test_radius_just_above_radius_max_is_certified():
    counts = np.random.default_rng(1).poisson(np.exp(X[:, 0]))
    model = lf.Model(X, counts, lf.Convex(cp.norm_inf), loss="poisson")
    radius_max = model.radius_max()
    for excess in np.logspace(-9, -5, 5):
        assert model.solve(radius=radius_max * (1 + excess)).lam == pytest.approx(0, abs=1e-4)


def test_verify_accepts_an_inexact_loss_of_zero():
    hinge = lf.ConvexLoss(lambda y, eta: cp.pos(1 - cp.multiply(y, eta)) ** 1.5)
    assert not lf.verify(lf.lasso(X[:12, :2], np.sign(X[:12, 0]), loss=hinge)).failures


def test_verify_has_a_loss_scale_if_the_default_lam_interpolates():
    model = lf.group_lasso(np.eye(4), [1, 2, 3, 4], [0, 0, 1, 1], loss=lf.Quantile(0.5), intercept=False)
    verifier = ConvexVerifier(model, "auto")
    assert model.solve(lam=verifier.compute_default_lam(0)).loss < 1e-7
    assert verifier.evaluate_fit(model.solve(lam=0)).loss_scale > 0.01


@pytest.mark.parametrize("function", [cp.max, lambda b: -cp.sum(cp.log(b))])
def test_every_radius_is_inactive_if_the_term_has_no_minimum_on_the_minimizers(function):
    model = lf.Model([[1.0, -1.0]], [1.0], lf.Convex(function), intercept=False)
    assert model.radius_max() == -np.inf
    for fit in model.solve(radius=-3), model.solve(lam=0):
        assert fit.lam == 0
        assert fit.coef[0] - fit.coef[1] == pytest.approx(1, rel=1e-5)
    with pytest.raises(lf.InputError, match="radius_max is -inf"):
        model.path()


def test_coefficients_are_in_the_domain_of_an_entropy():
    model = lf.Model(X, Y, ENTROPY, loss=lf.Quantile(0.25))
    assert min(model.solve(lam=lam).coef.min() for lam in (0, 1e-3, 1e-2)) >= 0


@pytest.mark.parametrize("loss", ["rss/2n", lf.Quantile(0.5)])
@pytest.mark.parametrize("function", [cp.max, lambda b: -cp.sum(cp.log(b)), lambda b: cp.sum(cp.exp(b))])
def test_default_grid_of_a_term_without_a_minimum_spans_the_useful_fits(function, loss):
    model = lf.Model(X, Y, lf.Convex(function), loss=loss)
    largest_lam, _, smallest_lam = lf.cross_validate(model, 2, 3).grid
    assert 0.05 < largest_lam < 200
    assert smallest_lam < 0.01


def test_path_starts_at_a_lam_that_has_a_minimizer():
    # (|1 - b| + |1 - 2 b|) / 4 + lam b is bounded below only for lam <= 3 / 4.
    path = lf.Model([[1.0], [2.0]], [1.0, 1.0], lf.Convex(cp.sum), loss=lf.Quantile(), intercept=False).path()
    assert 0 < path.lam[0] <= 0.75
    assert path.radius[-1] == pytest.approx(0.5)


def test_loss_with_its_own_array_of_rows_is_rejected_by_cross_validation():
    weights = np.linspace(1, 2, len(Y))
    model = lf.lasso(X, Y, loss=lf.ConvexLoss(lambda y, eta: cp.multiply(weights, cp.abs(y - eta))))
    with pytest.raises(lf.InputError, match="ConvexLoss's function raised"):
        lf.cross_validate(model, 2, [0.1])


@pytest.mark.parametrize("coef", [[1, -1, 2, 0.5], [2, 1, 2, 1.5]])
def test_the_path_of_a_reciprocal_penalty_reaches_the_least_loss(coef):
    y = X @ coef + 0.1 * np.random.default_rng(1).normal(size=30)
    model = lf.Model(X, y, lf.Convex(lambda b: cp.sum(cp.inv_pos(b))))
    path = model.path()
    expected = nnls(X - X.mean(axis=0), y - y.mean())[0]
    np.testing.assert_allclose(path.coef[path.lam > 0][-1], expected, atol=0.1)
