"""Squared penalties on ill-conditioned D, against closed forms and 120-digit arithmetic."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import l1forms as lf
from benchmarks.fuzz import trend_oracle
from benchmarks.fuzz.problems import Signal
from l1forms.optimality import degrees_of_freedom
from l1forms.optimality.stiff_quadratic import compute_first_order_certificate
from l1forms.problem.problem import Hyperparameters
from l1forms.solvers.smoothing import Smoother

to_decimal = np.vectorize(lambda value: Decimal(float(value)), otypes=[object])


def make_signal(point_count):
    noise = np.random.default_rng(0).normal(size=point_count)
    return np.sin(9 * np.arange(point_count) / point_count) + 0.3 * noise


def solve_precisely(X, y, weights, D, lam, intercept):
    """Return the fitted values, ||D b||² and df for sum w r² + lam ||D b||², by Gauss-Jordan elimination."""
    with localcontext(prec=120):
        X, y, weights = to_decimal(X), to_decimal(y), to_decimal(weights)
        D = D if D.dtype == object else to_decimal(D)
        y_mean = weights @ y / weights.sum() if intercept else 0
        if intercept:
            X = X - weights @ X / weights.sum()
        gram = X.T @ (weights[:, None] * X)
        size = len(gram)
        hessian = gram + Decimal(lam) * (D.T @ D) + np.eye(size, dtype=int) * Decimal("1e-60")
        table = np.column_stack([hessian, gram, X.T @ (weights * (y - y_mean))])
        for index in range(size):
            pivot_row = table[index] / table[index, index]
            table -= np.outer(table[:, index], pivot_row)
            table[index] = pivot_row
        coef = table[:, -1]
        fitted = (X @ coef + y_mean).astype(float)
        return fitted, float(np.sum((D @ coef) ** 2)), float(np.trace(table[:, size:-1]))


def build_precise_trend(positions, degree):
    with localcontext(prec=120):
        positions = to_decimal(positions)
        D = np.diff(to_decimal(np.eye(len(positions))), axis=0)
        for level in range(1, degree + 1):
            D = np.diff(D * (level / (positions[level:] - positions[:-level]))[:, None], axis=0)
        return D


@pytest.mark.parametrize("kind", ["gaps", "uneven", "sample weights", "row weights", "intercept", "dense X"])
@pytest.mark.parametrize("degree, lam", [(0, 1e13), (2, 1e-3), (3, 1e14), (5, 1e13), (5, 1e24)])
def test_trend_matches_extended_precision(kind, degree, lam):
    rng = np.random.default_rng(1)
    point_count = 50
    y = make_signal(point_count)
    weights = rng.uniform(0.5, 2, point_count)
    if kind in ("gaps", "intercept"):
        weights[np.r_[:3, 20:30]] = 0
    if kind == "sample weights":
        weights = 10 ** rng.uniform(-12, 13, point_count)
    positions = np.sort(rng.uniform(0, 50, point_count)) if kind == "uneven" else np.arange(50.0)
    row_scales = 2.0 ** (rng.integers(-20, 22, point_count - degree - 1) * (kind == "row weights"))
    X = rng.normal(size=(point_count, point_count)) if kind == "dense X" else None
    intercept = kind in ("intercept", "dense X")
    with localcontext(prec=120):
        D = build_precise_trend(positions, degree) * to_decimal(row_scales)[:, None]
    fitted, norm, df = solve_precisely(np.eye(point_count) if X is None else X, y, weights, D, lam, intercept)
    term = lf.SquaredL2(lf.trend(degree=degree, positions=positions), weights=row_scales**2)
    model = lf.Model(X, y, term, sample_weight=weights, intercept=intercept, loss="rss")
    for fit in model.solve(lam=lam), model.solve(radius=norm):
        assert_allclose(fit.fitted, fitted, atol=1e-9 * np.abs(fitted).max())
        assert_allclose([fit.lam, *fit.lam_interval, fit.norm], [lam, lam, lam, norm], rtol=1e-7)
        assert fit.df == pytest.approx(df, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("degree, bandwidth", [(0, 5000), (3, 2), (3, 3000), (5, 300), (5, 20_000)])
def test_long_cyclic_trend_matches_its_fourier_transform(degree, bandwidth):
    point_count = 8000
    y = make_signal(point_count)
    lam = float(bandwidth) ** (2 * degree + 2)
    eigenvalues = (2 * np.sin(np.pi * np.fft.fftfreq(point_count))) ** (2 * degree + 2)
    gains = 1 / (1 + lam * eigenvalues)
    spectrum = gains * np.fft.fft(y)
    norm = eigenvalues @ np.abs(spectrum) ** 2 / point_count
    model = lf.Model(None, y, lf.SquaredL2(lf.trend(degree=degree, cyclic=True)), loss="rss")
    for fit in model.solve(lam=lam), model.solve(radius=norm):
        assert_allclose(fit.coef, np.fft.ifft(spectrum).real, atol=1e-10)
        assert_allclose([fit.lam, fit.norm, fit.df], [lam, norm, gains.sum()], rtol=1e-7)


def test_radius_max_with_gaps_is_the_norm_of_the_smoothest_interpolant():
    y = make_signal(40)
    weights = np.ones(40)
    weights[10:25] = 0
    fitted, norm, _ = solve_precisely(np.eye(40), y, weights, np.diff(np.eye(40), 6, axis=0), 1e-25, False)
    model = lf.Model(None, y, lf.SquaredL2(lf.trend(degree=5)), sample_weight=weights)
    assert model.radius_max() == pytest.approx(norm, rel=1e-10)
    fit = model.solve(radius=2 * norm)
    assert (fit.lam, fit.df) == (0, 25)
    assert_allclose(fit.coef, fitted, rtol=1e-9)


def test_path_of_a_smooth_signal_matches_the_singular_values():
    point_count = 300
    y = np.sin(np.arange(point_count) / 30)
    path = lf.Model(None, y, lf.SquaredL2(lf.trend(degree=2)), loss="rss").path(lam_min=1e6)
    _, values, vectors = np.linalg.svd(np.diff(np.eye(point_count), 3, axis=0), full_matrices=False)
    gains = 1 / (1 + path.lam[:, None] * values**2)
    assert path.lam[0] > 1e11
    assert_allclose(path.df, 3 + gains.sum(axis=1), rtol=1e-7)
    assert_allclose(path.radius, np.sum((gains * values * (vectors @ y)) ** 2, axis=1), rtol=1e-7)


@pytest.mark.parametrize("fault", ["other lam", "polynomial", "rows", "smooth error"])
def test_certificate_rejects_a_wrong_stiff_fit(fault):
    point_count = 5000
    model = lf.Model(None, make_signal(point_count), lf.SquaredL2(lf.trend(degree=3)))
    smoother = Smoother(model.canonical.problem)
    hyperparameters = Hyperparameters((1e24,), (None,))
    iterate = smoother.solve_at_lam([1e24])
    assert compute_first_order_certificate(smoother, hyperparameters, iterate).ok
    if fault == "other lam":
        iterate = smoother.solve_at_lam([1.00001e24])._replace(lam=[1e24])
    elif fault == "polynomial":
        iterate = smoother.solve_at_lam([1e60])._replace(lam=[1e24])
    elif fault == "rows":
        iterate = iterate._replace(rows=[iterate.rows[0] * (1 + 1e-6)])
    else:
        iterate.unknowns[:point_count] += 1e-7 * np.sin(np.arange(point_count) / 500)
    assert not compute_first_order_certificate(smoother, hyperparameters, iterate).ok


@pytest.mark.parametrize("side", [8, 30])
@pytest.mark.parametrize("lam", [1e-9, 1.0, 1e11, 1e26])
def test_smoothed_image_matches_its_eigenvalues(side, lam):
    y = make_signal(side * side)
    eigenvalues = (2 * np.sin(np.pi * np.arange(side) / (2 * side))) ** 2
    gains = 1 / (1 + lam * (eigenvalues[:, None] + eigenvalues))
    fit = lf.Model(None, y.reshape(side, side), lf.SquaredL2(lf.grid()), loss="rss").solve(lam=lam)
    assert fit.df == pytest.approx(gains.sum(), rel=1e-7)
    assert fit.coef.mean() == pytest.approx(y.mean(), rel=1e-10)


@pytest.mark.parametrize("route", ["dense", "sparse", "wide"])
@pytest.mark.parametrize("kind", ["raw units", "trend", "graph weights", "sample weights"])
@pytest.mark.parametrize("lam", [1e-4, 1e8, 1e16])
def test_df_matches_extended_precision_on_each_route(route, kind, lam, monkeypatch):
    rng = np.random.default_rng(2)
    row_count = 12 if route == "wide" else 60
    X = rng.normal(size=(row_count, 30))
    y = rng.normal(size=row_count)
    weights = 10 ** rng.uniform(-12, 13, row_count) if kind == "sample weights" else np.ones(row_count)
    D = np.diff(np.eye(30), 4 * (kind == "trend"), axis=0)
    if kind == "graph weights":
        D = lf.grid((5, 6)).matrix.toarray() * 2.0 ** rng.integers(-20, 22, (49, 1))
    if route == "sparse":
        X *= rng.random(X.shape) < 0.1
    if kind == "raw units":
        X[:, :5] = np.eye(5)[rng.integers(5, size=row_count)]
        X[:, 5:] *= 10 ** rng.uniform(-4, 9, 25)
    if route != "dense":
        monkeypatch.setattr(degrees_of_freedom, "MAX_DENSE_DIMENSION", 1)
        monkeypatch.setattr(degrees_of_freedom, "MAX_FALLBACK_COLUMNS", 0)
    layout = sp.csr_array if route == "sparse" else np.asarray
    fit = lf.Model(layout(X), y, lf.SquaredL2(D), sample_weight=weights, loss="rss").solve(lam=lam)
    assert fit.df == pytest.approx(solve_precisely(X, y, weights, D, lam, True)[2], rel=1e-6, abs=1e-7)


def test_rank_ignores_the_range_of_the_sample_weights():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(8, 12))
    weights = np.logspace(-20, 20, 8)
    design = lf.ols(X, rng.normal(size=8), sample_weight=weights).canonical.problem
    assert (
        degrees_of_freedom._compute_rank(
            design.quadratic, design.stack_active_rows([]).basis, is_regular=False
        )
        == 7
    )


def test_df_raises_when_no_method_is_accurate(monkeypatch):
    fit = lf.Model(None, make_signal(600), lf.SquaredL2(lf.trend(degree=3)), loss="rss").solve(lam=1e22)
    monkeypatch.setattr(degrees_of_freedom, "AUGMENTED_REGULARIZATIONS", ())
    monkeypatch.setattr(degrees_of_freedom, "MAX_FALLBACK_COLUMNS", 0)
    with pytest.raises(lf.SolveError, match="six digits"):
        _ = fit.df


@pytest.mark.parametrize("lam", [0, 1e-30, 1e-5])
@pytest.mark.parametrize("seed", range(6))
def test_light_smoothing_across_gaps_with_weights_over_many_decades(seed, lam, monkeypatch):
    rng = np.random.default_rng(seed)
    point_count = 300
    row_count = point_count - 4
    row_weights = np.where(rng.random(row_count) < 0.5, 10 ** rng.uniform(-12, 13, row_count), 1)
    row_weights[rng.random(row_count) < 0.2 * (seed % 2)] = np.inf
    sample_weight = (rng.random(point_count) > 0.05).astype(float)
    sample_weight[100:120] = 0
    signal = Signal(
        y=make_signal(point_count),
        lam=lam,
        penalty="squared",
        sample_weight=sample_weight,
        penalty_weights=row_weights,
        degree=3,
        positions=None,
    )
    fit = signal.build_model().solve(lam=lam)
    monkeypatch.setattr(trend_oracle, "GAP_WEIGHT", Decimal(0))
    monkeypatch.setattr(trend_oracle, "PRECISION", 400)
    with localcontext(prec=400):
        system = trend_oracle.TrendSystem(signal, lam or 1e-100, np.isinf(row_weights))
        expected = system.solve_system(signal.y, np.zeros(row_count)).astype(float)
    assert_allclose(fit.coef, expected, rtol=1e-8, atol=1e-8)
    if lam:
        assert fit.df == pytest.approx(trend_oracle.compute_df(signal, fit), rel=1e-6)
