import numpy as np
import pytest
import scipy.sparse as sp

import l1forms as lf
from l1forms.analysis.selection.ridge_folds import score_ridge_folds
from l1forms.analysis.selection.scoring import Scoring

LAMS = [30.0, 0.5, 1e-3, 1e-5]


def make_regression(row_count, column_count):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count)) * np.logspace(-1, 1, column_count)
    y = X[:, -3:].sum(axis=1) + rng.standard_normal(row_count)
    return X + 1, y + 100, rng.uniform(0.2, 3, row_count)


def compute_rebuilt_errors(build_model, X, y, weights, splits, power=2):
    errors = []
    for train, test in splits:
        model = build_model(X[train], y[train], weights[train])
        residuals = [y[test] - model.solve(lam=lam).predict(X[test]) for lam in LAMS]
        errors.append(np.average(np.abs(residuals) ** power, axis=1, weights=weights[test]))
    return errors


def count_closed_form_folds(result):
    arguments = result.canonical, result.parameter_grid, result.splits, Scoring("error"), "auto"
    return sum(errors is not None for errors in score_ridge_folds(*arguments))


@pytest.mark.parametrize(
    ("shape", "fold_count"), [((12, 40), 3), ((12, 40), 12), ((20, 4), 4), ((20, 4), 20)]
)
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"loss": "rss"}], ids=str)
@pytest.mark.parametrize("to_matrix", [np.asarray, sp.csr_array])
def test_closed_form_equals_rebuilt_models(shape, fold_count, options, to_matrix):
    def build_model(X, y, weights):
        term = lf.SquaredL2(weights=np.linspace(1, 2, shape[1]))
        return lf.Model(to_matrix(X), y, term, sample_weight=weights, **options)

    data = make_regression(*shape)
    result = lf.cross_validate(build_model(*data), fold_count, LAMS)
    assert count_closed_form_folds(result) == fold_count
    expected = compute_rebuilt_errors(build_model, *data, result.splits)
    np.testing.assert_allclose(result.fold_errors, expected, rtol=1e-9)


def build_ridge(X, y, weights):
    return lf.ridge(X, y, sample_weight=weights)


def test_closed_form_applies_the_scoring():
    data = make_regression(12, 40)
    result = lf.cross_validate(build_ridge(*data), 3, LAMS, scoring="mae")
    expected = compute_rebuilt_errors(build_ridge, *data, result.splits, power=1)
    np.testing.assert_allclose(result.fold_errors, expected, rtol=1e-9)


@pytest.mark.parametrize("cause", ["leverage", "repeated row", "unused row"])
def test_a_fold_without_an_accurate_closed_form_is_solved(cause):
    X, y, weights = make_regression(12, 40 if cause == "repeated row" else 4)
    splits = [(np.arange(3, 12), np.arange(3)), (np.arange(9), np.arange(9, 12))]
    if cause == "leverage":
        X[1:, 0] = 0.0
    elif cause == "repeated row":
        X[5] = X[1]
    else:
        splits[0] = (np.arange(4, 12), np.arange(3))
    result = lf.cross_validate(build_ridge(X, y, weights), splits, LAMS)
    assert count_closed_form_folds(result) == (cause != "repeated row")
    expected = compute_rebuilt_errors(build_ridge, X, y, weights, splits)
    np.testing.assert_allclose(result.fold_errors, expected, rtol=1e-7)
