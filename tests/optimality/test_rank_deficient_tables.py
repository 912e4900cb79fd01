"""Tables with factors and columns in raw units, whose X is rank deficient and badly scaled."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.linalg import null_space
from scipy.optimize import Bounds, brentq, lsq_linear

import l1forms as lf
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.row_space import build_spanning_rows

NUMERIC_COUNT = 4
FACTOR_SPANS = slice(4, 10), slice(10, 15)


def make_table(seed, row_count=150):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({
        "turnover": rng.lognormal(19, 2, row_count),
        "time": rng.uniform(1.7e9, 1.73e9, row_count),
        "dose": rng.uniform(0, 1e-4, row_count),
        "age": rng.integers(20, 70, row_count),
        "site": pd.Categorical(rng.permutation(row_count) % 6),
        "shift": pd.Categorical(rng.permutation(row_count) % 5),
    })  # fmt: skip
    y = 1e4 * frame.dose + 0.05 * frame.age + frame.site.cat.codes - frame["shift"].cat.codes // 2
    return frame, (y + rng.normal(size=row_count)).to_numpy()


def encode_frame(frame):
    return pd.get_dummies(frame, dtype=float).to_numpy(float)


def fit_least_squares(X, y):
    """Return least-squares coefficients with an intercept, and the fitted values."""
    centred = X - X.mean(axis=0)
    norms = np.linalg.norm(centred, axis=0)
    coef = np.linalg.lstsq(centred / norms, y - y.mean(), rcond=1e-10)[0] / norms
    return coef, centred @ coef + y.mean()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_spanning_rows_have_the_null_space_of_the_design(sparse, intercept, declared):
    frame, y = make_table(0)
    X = encode_frame(frame)
    X = np.column_stack([X, X[:, 3] + X[:, 4]])
    weights = 1.0 * (frame.site != 2).to_numpy()  # an empty level
    columns = np.arange(X.shape[1])
    factor_columns = tuple(columns[span] for span in FACTOR_SPANS) if declared else ()
    matrix = sp.csr_array(X) if sparse else X
    quadratic = QuadraticModel(matrix, y, weights, intercept, factor_columns=factor_columns)
    rows = build_spanning_rows(quadratic, columns).toarray()
    assert_allclose(rows[:3], np.eye(3, len(columns)), rtol=0, atol=0)
    assert not rows[3:, :3].any()
    directions = null_space(rows)
    assert directions.shape[1] == 3 + intercept
    assert_allclose(quadratic.design.whiten_columns(X[:, 3:] @ directions[3:]), 0, atol=1e-11)


@pytest.mark.parametrize("seed", range(4))
def test_lasso_at_lam_zero_centres_each_factor_at_its_median(seed):
    frame, y = make_table(seed)
    expected = fit_least_squares(encode_frame(frame), y)[0]
    for span in FACTOR_SPANS:
        levels = np.sort(expected[span])
        expected[span] -= np.clip(levels.mean(), levels[(len(levels) - 1) // 2], levels[len(levels) // 2])
    fit = lf.lasso(frame, y).solve(lam=0)
    assert_allclose(fit.coef[:NUMERIC_COUNT], expected[:NUMERIC_COUNT], rtol=1e-9)
    assert_allclose(fit.coef[NUMERIC_COUNT:], expected[NUMERIC_COUNT:], atol=1e-10)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("make_model", [lf.ridge, lf.group_lasso])
def test_radius_max_gives_least_squares_with_centred_factors(make_model, seed):
    frame, y = make_table(seed)
    model = make_model(frame, y)
    radius_max = model.radius_max()
    fit = model.solve(radius=radius_max)
    assert_allclose(fit.fitted, fit_least_squares(encode_frame(frame), y)[1], atol=1e-8)
    binding = model.solve(radius=radius_max * (1 - 1e-6))
    assert binding.lam > 0
    for span in FACTOR_SPANS:
        assert_allclose([fit.coef[span].sum(), binding.coef[span].sum()], 0, atol=1e-8)


def test_ridge_on_an_array_of_indicators_reaches_radius_max():
    frame, y = make_table(1)
    X = encode_frame(frame)
    model = lf.ridge(X, y)
    assert_allclose(model.solve(radius=model.radius_max()).fitted, fit_least_squares(X, y)[1], atol=1e-8)


@pytest.mark.parametrize("radius", [1e-10, 1e-6, 1e-2, 0.4])
def test_bounded_ridge_by_radius_matches_bounded_least_squares(radius):
    frame, y = make_table(2)
    frame = frame.drop(columns=["turnover", "time"])
    X = encode_frame(frame)
    response = np.append(y - y.mean(), np.zeros(X.shape[1]))

    def solve_penalized(log_lam):
        stacked = np.vstack([X - X.mean(axis=0), np.exp(log_lam / 2) * np.eye(X.shape[1])])
        return lsq_linear(stacked, response, (-0.3, 0.3), method="bvls", tol=1e-14).x

    log_lam = brentq(lambda x: np.log(np.sum(solve_penalized(x) ** 2) / radius), -5, 30)
    fit = lf.ridge(frame, y, constraints=Bounds(-0.3, 0.3)).solve(radius=radius)
    assert_allclose(fit.coef, solve_penalized(log_lam), atol=1e-8 * np.sqrt(radius))
    assert_allclose(fit.lam, np.exp(log_lam), rtol=1e-7)


def test_bounded_ridge_is_cross_validated_over_the_radius():
    frame, y = make_table(3)
    frame = frame.drop(columns=["turnover", "time"])
    limits = Bounds(-0.3, 0.3)
    result = lf.cross_validate(lf.ridge(frame, y, constraints=limits), cv=2, over="radius", grid=12)
    train, test = result.splits[0]
    model = lf.ridge(frame.iloc[train], y[train], constraints=limits)
    predictions = np.array([model.solve(radius=radius).predict(frame.iloc[test]) for radius in result.grid])
    assert_allclose(result.fold_errors[0], np.mean((predictions - y[test]) ** 2, axis=1), rtol=1e-8)


@pytest.mark.parametrize("seed", range(6))
def test_dependent_columns_of_different_units_are_solved_at_lam_zero(seed):
    frame, y = make_table(seed)
    frame["fees"] = np.random.default_rng(seed).lognormal(11, 1, len(y))
    frame["gross"] = frame.turnover + frame.fees
    frame["district"] = pd.Categorical(frame.site.cat.codes // 2)
    model = lf.lasso(frame, y)
    assert_allclose(model.solve(lam=0).fitted, fit_least_squares(encode_frame(frame), y)[1], atol=1e-7)
    fit = model.solve(lam=1e-3)
    X = pd.get_dummies(frame, prefix_sep="=")[list(model.names)].to_numpy(float)
    expected = fit_least_squares(X[:, fit.coef != 0], y)[1]
    assert_allclose(fit.refit().fitted, expected, atol=1e-7)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("standardize", [False, True])
def test_lam_max_of_a_nonnegative_group_lasso(standardize, seed):
    frame, y = make_table(seed)
    for name in "turnover", "time":  # their constraints get the largest duals
        frame[name] *= -np.sign(np.cov(frame[name], y)[0, 1])
    X = encode_frame(frame)
    if standardize:
        X[:, :NUMERIC_COUNT] /= X[:, :NUMERIC_COUNT].std(axis=0)
    positive_parts = (X.T @ (y - y.mean())).clip(0) / len(y)
    groups = [*positive_parts[:NUMERIC_COUNT, None], *(positive_parts[span] for span in FACTOR_SPANS)]
    expected = max(np.sqrt(np.mean(group**2)) for group in groups)
    model = lf.group_lasso(frame, y, standardize=standardize, constraints=Bounds(0, np.inf))
    assert_allclose(model.lam_max(), expected, rtol=1e-6)


def test_radius_max_centres_a_factor_with_more_levels_than_a_dense_factorization_takes():
    rng = np.random.default_rng(0)
    codes = np.tile(np.arange(1200), 3)
    y = rng.normal(size=len(codes))
    level_means = np.bincount(codes, y) / 3
    model = lf.group_lasso({"level": [f"L{code}" for code in codes]}, y)
    expected = np.sqrt(1200) * np.linalg.norm(level_means - level_means.mean())
    assert model.radius_max() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_wide_fused_lasso_in_raw_units_interpolates_at_lam_zero(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(8, 16)) * 10 ** rng.uniform(-4, 6, 16)
    y = rng.normal(size=8)
    fit = lf.generalized_lasso(X, y, lf.all_pairs()).solve(lam=0)
    np.testing.assert_allclose(fit.fitted, y, atol=1e-7)


def test_two_terms_bridge_the_gaps_of_a_signal_with_a_large_mean_at_lam_zero():
    y = 1e6 + np.random.default_rng(0).normal(size=80)
    is_observed = np.arange(80) < 60
    fit = lf.fused_lasso(None, y, sample_weight=is_observed).solve(lam=(0, 0))
    np.testing.assert_allclose(fit.coef, np.where(is_observed, y, 0), rtol=0, atol=1e-7)
