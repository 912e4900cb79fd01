"""A single-precision Gram matrix must change no fit, and must be rejected where it is too inaccurate."""

import numpy as np
import pytest

import l1forms as lf
from l1forms.problem import single_precision
from l1forms.problem.design import DesignMatrix
from l1forms.problem.least_squares import QuadraticModel


@pytest.fixture(autouse=True)
def approximate_small_matrices(monkeypatch):
    monkeypatch.setattr(single_precision, "MIN_GRAM_DIMENSION", 1)
    monkeypatch.setattr(single_precision, "MIN_GRAM_FLOPS", 1)
    monkeypatch.setattr(single_precision, "CHUNK_LENGTH", 64)


def make_data(n, p, kind):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p))
    if kind == "collinear":
        X[:, 1:] += 1e4 * X[:, :1]
    if kind == "duplicate":
        X[:, 0] = X[:, 1]
    y = X @ rng.standard_normal(p) + rng.standard_normal(n)
    if kind == "units":
        X = (X + rng.choice([0, 1.5, 1e5], p)) * 10 ** rng.uniform(-0.5, 0.5, p) * 1e8
    if kind == "overflow":
        X *= 1e25
    weights = rng.uniform(0.5, 2, n) * (np.arange(n) > 2) if kind == "weighted" else None
    return X, y, weights


def solve_both_ways(monkeypatch, build_model, **parameters):
    """Return the fit, the fit in float64 alone, and whether the first formed a float64 Gram matrix."""
    calls = []
    with monkeypatch.context() as patch:
        for name in "compute_gram_rows", "compute_row_gram":
            method = getattr(DesignMatrix, name)
            patch.setattr(DesignMatrix, name, lambda *args, f=method: calls.append(f(*args)) or calls[-1])
        fit = build_model().solve(solver="native", **parameters)
    with monkeypatch.context() as patch:
        patch.setattr(single_precision, "MIN_GRAM_FLOPS", np.inf)
        expected = build_model().solve(solver="native", **parameters)
    return fit, expected, any(len(gram) > 100 for gram in calls)


def assert_same_fit(fit, expected, tolerance):
    np.testing.assert_allclose(fit.coef, expected.coef, rtol=0, atol=tolerance * np.abs(expected.coef).max())
    assert fit.lam == pytest.approx(expected.lam, rel=1e3 * tolerance)
    assert fit.unique == expected.unique
    assert fit.df == pytest.approx(expected.df)


@pytest.mark.parametrize("form", ["lam", "radius"])
@pytest.mark.parametrize("shape", [(700, 140), (140, 700), (140, 160)])
@pytest.mark.parametrize("kind", ["plain", "weighted", "units", "collinear", "overflow"])
def test_ridge_equals_the_float64_fit(monkeypatch, form, shape, kind):
    X, y, weights = make_data(*shape, kind)
    lam = 20 * X.std(axis=0).min() ** 2
    value = lam if form == "lam" else lf.ridge(X, y, sample_weight=weights).solve(lam=lam).norm
    fit, expected, has_exact_gram = solve_both_ways(
        monkeypatch, lambda: lf.ridge(X, y, sample_weight=weights), **{form: value}
    )
    assert has_exact_gram == (kind in ("collinear", "overflow"))
    assert_same_fit(fit, expected, 1e-6 if kind == "collinear" else 1e-12)


@pytest.mark.parametrize("form", ["lam", "radius"])
@pytest.mark.parametrize("kind", ["plain", "units", "duplicate", "overflow"])
def test_lasso_with_dense_support_equals_the_float64_fit(monkeypatch, form, kind):
    X, y, _ = make_data(700, 140, kind)
    lam = lf.lasso(X, y).lam_max() / 1000
    value = lam if form == "lam" else lf.lasso(X, y).solve(lam=lam, solver="native").norm
    fit, expected, has_exact_gram = solve_both_ways(monkeypatch, lambda: lf.lasso(X, y), **{form: value})
    assert has_exact_gram == (kind in ("duplicate", "overflow"))
    assert fit.unique == (kind != "duplicate")
    assert_same_fit(fit, expected, 1e-12)


@pytest.mark.parametrize("shape", [(700, 140), (140, 700)])
@pytest.mark.parametrize("fraction", [1 - 1e-9, 2.0])
def test_ridge_near_radius_max_equals_the_float64_fit(monkeypatch, shape, fraction):
    X, y, _ = make_data(*shape, "plain")
    radius = fraction * lf.ridge(X, y).radius_max()
    fit, expected, _ = solve_both_ways(monkeypatch, lambda: lf.ridge(X, y), radius=radius)
    np.testing.assert_allclose(fit.coef, expected.coef, atol=1e-11)
    assert (fit.lam == 0) == (fraction > 1)


def test_collinear_ridge_skips_single_precision(monkeypatch):
    X, y, _ = make_data(700, 40, "duplicate")
    monkeypatch.setattr(single_precision, "_sum_outer_products", lambda *_: pytest.fail("single precision"))
    coef = lf.ridge(X, y).solve(lam=1e-4, solver="native").coef
    assert coef[0] == pytest.approx(coef[1])


@pytest.mark.parametrize("seed", range(8))
def test_rank_test_finds_a_dependence_that_the_cholesky_pivots_miss(seed):
    X = np.random.default_rng(seed).standard_normal((300, 40))

    def verify_rank():
        design = QuadraticModel(X, np.zeros(300), intercept=True).design
        return single_precision.verify_full_rank(design, single_precision.approximate_gram(design))

    assert verify_rank()
    X[:, 0] = X[:, 1] + 1e-3 * X[:, -1]
    assert not verify_rank()
