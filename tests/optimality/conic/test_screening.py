"""A piecewise linear loss on a tall X is solved on a working set, with the result of the whole program."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import Bounds
from sklearn.linear_model import QuantileRegressor

import l1forms as lf
from l1forms.optimality.conic import interior_point, knots, screening
from tests.optimality.conic.test_linear_programs import draw_regression, record_arguments

ROW_COUNT = 1000
QUANTILE = lf.Quantile(0.7)


def build_model(name):
    X, y = draw_regression(ROW_COUNT, 5)
    rng = np.random.default_rng(0)
    term = lf.L1()
    options = {"loss": QUANTILE}
    match name:
        case "duplicate columns":
            X[:, 1] = X[:, 0]
        case "raw units":
            X = 1000 + X * np.logspace(-2, 2, 5)
        case "sparse":
            X = sp.csr_array(X * (rng.random(X.shape) < np.logspace(-2.5, -1, 5)))
            options["intercept"] = False
        case "tied responses":
            X = (X > 0) * 1.0
            y = np.round(3 * y)
        case "weights and offset":
            options |= {"sample_weight": rng.integers(0, 20, ROW_COUNT), "offset": rng.random(ROW_COUNT)}
        case "bounds":
            options["constraints"] = Bounds(0, 0.5)
        case "elastic net":
            term = lf.L1() + lf.SquaredL2()
        case "custom loss and term":
            term = lf.Convex(cp.norm_inf)
            options["loss"] = lf.ConvexLoss(lambda y, eta: cp.abs(y - eta))
    return lf.Model(X, y, term, **options)


def solve_both_forms(model):
    constrained = model.solve(fraction=0.5)
    penalized = model.solve(lam=constrained.lam)
    values = [model.lam_max(), model.radius_max(), *constrained.lam_interval, *penalized.radius_interval]
    return np.concatenate([values, constrained.coef, penalized.coef, [constrained.unique, penalized.unique]])


@pytest.mark.parametrize(
    "name",
    [
        "duplicate columns",
        "raw units",
        "sparse",
        "tied responses",
        "weights and offset",
        "bounds",
        "elastic net",
        "custom loss and term",
    ],
)
def test_screening_gives_the_result_of_the_whole_program(monkeypatch, name):
    calls = record_arguments(monkeypatch, screening.ScreeningSolver, "_expand_solution")
    actual = solve_both_forms(build_model(name))
    assert calls
    monkeypatch.setattr(screening, "MIN_OBSERVATION_COUNT", np.inf)
    assert_allclose(actual, solve_both_forms(build_model(name)), rtol=1e-9, atol=1e-12)


def test_clarabel_receives_only_a_working_set(monkeypatch):
    X, y = draw_regression(3000, 5)
    calls = record_arguments(monkeypatch, interior_point, "run_clarabel")
    fit = lf.lasso(X, y, loss=QUANTILE).solve(lam=0.02)
    assert max(A.shape[0] for _, _, A, *_ in calls) < 700
    expected = QuantileRegressor(quantile=QUANTILE.level, alpha=0.02).fit(X, y)
    assert_allclose(fit.coef, expected.coef_, atol=1e-8)


def test_wrong_signs_are_released(monkeypatch):
    expected = build_model("plain").solve(lam=0.02)
    estimate_residuals = screening.ScreeningSolver._estimate_residuals

    def flip_signs(*arguments):
        residuals, bandwidth = estimate_residuals(*arguments)
        residuals[np.argsort(residuals)[:3]] *= -1
        return residuals, bandwidth

    monkeypatch.setattr(screening.ScreeningSolver, "_estimate_residuals", flip_signs)
    calls = record_arguments(monkeypatch, screening.PiecewiseLinearLoss, "restrict_block")
    assert_allclose(build_model("plain").solve(lam=0.02).coef, expected.coef, rtol=1e-12)
    assert len(calls) == 2


def test_a_response_that_is_mostly_zero_is_solved_in_full():
    X, y = draw_regression(ROW_COUNT, 5)
    fit = lf.lasso(X, np.where(y > 2, y, 0), loss=lf.Quantile(0.3)).solve(lam=0.01)
    assert not fit.coef.any()
    assert fit.intercept == 0


def test_a_path_with_many_sign_changes_is_a_grid(monkeypatch):
    monkeypatch.setattr(knots, "MAX_LOSS_ROW_CHANGES", 10)
    model = lf.lasso(*draw_regression(40, 3), loss=QUANTILE)
    path = model.path()
    assert not path.exact
    assert path.radius[-1] == pytest.approx(model.radius_max())
    assert model.path(0.95 * model.lam_max()).exact
