"""The compiled homotopy of signals agrees with the general one, and rejects a wrong face solution."""

import numpy as np
import pytest

import l1forms as lf
from l1forms.paths.base import FastPathError
from l1forms.paths.homotopy import signal, signal_kernels
from l1forms.paths.homotopy.problem import HomotopyProblem
from l1forms.problem.problem import Hyperparameters

rng = np.random.default_rng(0)
IMAGE = np.add.outer(np.arange(6) > 2, np.arange(6) / 3) + 0.4 * rng.normal(size=(6, 6))
SERIES = np.sin(np.arange(40) / 5) + 0.3 * rng.normal(size=40)
WEIGHTS = rng.uniform(0.2, 5, 40)
MODELS = {
    "image": lambda: lf.generalized_lasso(None, IMAGE + 1e6, lf.grid()),
    "tied image": lambda: lf.generalized_lasso(None, IMAGE.round(), lf.grid()),
    "ground node": lambda: lf.generalized_lasso(None, SERIES, lf.stack(lf.chain(40), np.eye(40))),
    "edge weights": lambda: lf.Model(None, SERIES, lf.L1(lf.chain(), weights=WEIGHTS[1:])),
    "tied trend": lambda: lf.generalized_lasso(None, SERIES.round(), lf.trend()),
    "cyclic trend": lambda: lf.generalized_lasso(None, SERIES, lf.trend(cyclic=True), sample_weight=WEIGHTS),
    "tied cyclic trend": lambda: lf.generalized_lasso(None, SERIES.round(), lf.trend(degree=2, cyclic=True)),
    "weighted trend": lambda: lf.generalized_lasso(None, SERIES, lf.trend(degree=2), sample_weight=WEIGHTS),
}


def list_knots(model):
    problem = HomotopyProblem(model.canonical.problem, Hyperparameters.make_unpenalized(1), 0)
    return list(signal.SignalHomotopy(problem).iter_knots(0.0))


@pytest.mark.parametrize("name", MODELS)
def test_path_equals_that_of_the_general_method(name, monkeypatch):
    model = MODELS[name]()
    expected = model.path()
    expected_coef = expected.coef
    monkeypatch.setattr(signal, "MIN_ROW_COUNT", 0)
    assert len(list_knots(model)) == len(expected.lam)
    path = model.path()
    np.testing.assert_allclose(path.lam, expected.lam, rtol=1e-9)
    np.testing.assert_allclose(path.radius, expected.radius, rtol=1e-9)
    np.testing.assert_allclose(path.coef, expected_coef, rtol=1e-14, atol=1e-10)
    np.testing.assert_array_equal(path.df, expected.df)
    if "image" in name:  # fused values are exactly equal
        assert [len(set(row)) for row in path.coef[:-1]] == [len(set(row)) for row in expected_coef[:-1]]


@pytest.mark.parametrize("index", [0, 1], ids=["coefficients", "duals"])
def test_wrong_face_solution_is_rejected(index, monkeypatch):
    solve_on_band = signal_kernels.solve_on_band

    def solve_with_error(*arguments):
        solution = solve_on_band(*arguments)
        solution[index][0, 5] += 1e-8
        return solution

    monkeypatch.setattr(signal, "MIN_ROW_COUNT", 0)
    monkeypatch.setattr(signal_kernels, "solve_on_band", solve_with_error)
    with pytest.raises(FastPathError):
        list_knots(MODELS["cyclic trend"]())


def test_a_long_quadratic_trend_has_the_knots_of_single_solves():
    y = np.sin(np.arange(900) / 70) + 0.3 * np.random.default_rng(1).normal(size=900)
    model = lf.generalized_lasso(None, y, lf.trend(degree=2), loss="rss/2")
    knots = list_knots(model)
    for knot in knots[50::500]:
        fit = model.solve(lam=knot.lam)
        np.testing.assert_allclose(knot.coef, fit.optimum.coef, atol=1e-9)
        assert knot.radius == pytest.approx(fit.norm, rel=1e-8)


def test_ill_conditioned_band_is_declined():
    with pytest.raises(FastPathError):
        list_knots(lf.generalized_lasso(None, np.sin(np.arange(2000) / 99), lf.trend(degree=3)))
