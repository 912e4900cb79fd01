"""The batch method for a likelihood's grid, against separate solves of rebuilt models."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import Bounds, LinearConstraint
from sklearn.metrics import log_loss, mean_tweedie_deviance

import l1forms as lf
from l1forms.analysis.selection import fold_errors
from l1forms.paths.batch import smooth
from l1forms.problem.problem import Hyperparameters

LOSSES = ["logistic", "poisson", "gamma", lf.Tweedie(1.5)]
MODEL_KINDS = ["lasso", "ridge", "net", "two terms", "bounds", "monotone", "table", "table lasso"]


def draw_response(rng, loss, eta):
    if loss == "logistic":
        return (rng.random(len(eta)) < 1 / (1 + np.exp(-eta))).astype(float)
    if loss == "poisson":
        return rng.poisson(np.exp(eta)).astype(float)
    return 1000 * rng.gamma(2, np.exp(eta)) * (loss == "gamma" or rng.random(len(eta)) < 0.6)


def draw_model_builder(rng, kind, loss, row_count=150):
    """Return the function of the rows that builds the model, and the data that score it."""
    X = rng.standard_normal((row_count, 6)) + rng.standard_normal((row_count, 1))
    offset = rng.uniform(-1, 0, row_count)
    y = draw_response(rng, loss, offset + X @ [0.0, 0.0, 0.3, 0.3, -0.4, 0.0])
    weights = rng.uniform(0.5, 2, row_count)
    options = {"standardize": kind in ("lasso", "net")}
    terms = [lf.L1()]
    if kind in ("lasso", "ridge"):
        X = X * np.logspace(-2, 2, 6) + [0, 0, 0, 0, 0, 2000]
        terms = [lf.L1() if kind == "lasso" else lf.SquaredL2()]
    elif kind == "net":
        terms = [lf.L1() + 0.5 * lf.SquaredL2()]
    elif kind == "two terms":
        terms = [lf.L1(), lf.L1(lf.chain())]
    elif kind == "bounds":
        options["constraints"] = Bounds(0, 0.2)
    elif kind == "monotone":
        options["constraints"] = LinearConstraint(lf.chain(6).matrix, lb=0)
    else:
        ages = pd.Categorical(np.digitize(X[:, 2], [-1, 0, 0.5, 1]), ordered=True)
        X = pd.DataFrame({"age": ages, "zone": pd.Categorical(rng.integers(0, 4, row_count)), "x": X[:, 4]})
        if kind == "table":
            terms = [lf.L1(lf.stack(lf.chain("age"), lf.all_pairs("zone")))]

    def build_model(rows):
        return lf.Model(
            X.take(rows, 0),
            y[rows],
            terms,
            loss=loss,
            sample_weight=weights[rows],
            offset=offset[rows],
            **options,
        )

    return build_model, X, y, weights, offset


@pytest.fixture
def batch_results(monkeypatch):
    results = []

    def record_grid(*arguments):
        minimizers = smooth.solve_smooth_grid(*arguments)
        results.extend(minimizers)
        return minimizers

    monkeypatch.setattr(fold_errors, "solve_smooth_grid", record_grid)
    return results


@pytest.mark.parametrize("seed", range(16))
def test_fold_errors_equal_those_of_rebuilt_models(seed, batch_results):
    kind = MODEL_KINDS[seed % len(MODEL_KINDS)]
    loss = LOSSES[(seed + seed // len(MODEL_KINDS)) % len(LOSSES)]
    build_model, X, y, weights, offset = draw_model_builder(np.random.default_rng(seed), kind, loss)
    model = build_model(np.arange(len(y)))
    result = lf.cross_validate(model, 2, 3 if kind == "two terms" else 9)
    assert len(batch_results) == result.fold_errors.size and None not in batch_results
    train, test = result.splits[0]
    rebuilt = build_model(train)
    power = {"poisson": 1, "gamma": 2}.get(loss, 1.5)
    for lam, actual in zip(result.grid, result.fold_errors[0]):
        means = rebuilt.solve(lam=lam).predict(X.take(test, 0), offset=offset[test])
        if loss == "logistic":
            expected = 2 * log_loss(y[test], means, sample_weight=weights[test])
        else:
            expected = mean_tweedie_deviance(y[test], means, sample_weight=weights[test], power=power)
        assert actual == pytest.approx(expected, rel=1e-9)


def test_a_tie_that_changes_a_prediction_is_left_to_the_tie_rule(batch_results):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((80, 3))
    train, test = np.arange(60), np.arange(60, 80)
    X[train, 1] = X[train, 0]
    y = rng.poisson(np.exp(X[:, 0]))
    grid = np.geomspace(0.1, 0.001, 8)
    result = lf.cross_validate(lf.lasso(X, y, loss="poisson"), [(train, test), (test, train)], grid)
    assert batch_results[:8] == [None] * 8
    for lam, actual in zip(grid, result.fold_errors[0]):
        means = lf.lasso(X[train], y[train], loss="poisson").solve(lam=lam).predict(X[test])
        deviances = 2 * (y[test] * np.log(np.maximum(y[test], 1) / means) - y[test] + means)
        assert actual == pytest.approx(deviances.mean(), rel=1e-9)


def test_separated_classes_have_no_fit_at_lam_zero(batch_results):
    X = np.random.default_rng(0).standard_normal((60, 3))
    result = lf.cross_validate(
        lf.lasso(X, X[:, 0] > 0, loss="logistic"), 2, [*np.geomspace(0.2, 0.01, 8), 0.0]
    )
    assert np.isfinite(result.fold_errors[:, :-1]).all() and np.isinf(result.fold_errors[:, -1]).all()
    assert batch_results.count(None) == 2


@pytest.mark.parametrize("seed", range(4))
def test_nearly_separated_counts_converge_in_the_linear_predictor(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((20, 10))
    model = lf.lasso(X, rng.poisson(np.exp(X[:, 0] - 1.5)), loss="poisson")
    route = model.canonical.route
    grid = [model.canonical.to_canonical(Hyperparameters((lam,), (None,))) for lam in np.logspace(-1, -8, 8)]
    minimizers = smooth.solve_smooth_grid(route, grid, "auto")
    assert None not in minimizers[:3]
    for point, minimizer in zip(grid, minimizers):
        if minimizer is not None:
            np.testing.assert_allclose(minimizer.coef, route.solve_problem(point).coef, rtol=0, atol=1e-8)
