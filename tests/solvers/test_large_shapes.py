"""Problems too large for dense linear algebra, over the full range of lam, without a CVXPY fallback."""

import numpy as np
import pytest
import scipy.sparse as sp

import l1forms as lf
from l1forms.problem.problem import Hyperparameters
from l1forms.solvers.interior_point import solver as interior_point
from l1forms.solvers.interior_point import trend_filter


def make_noisy_signal(n):
    time = np.linspace(0, 1, n)
    return np.sin(30 * time**2) + 2 * abs(time - 0.4) + 0.3 * np.random.default_rng(0).normal(size=n)


def make_positions(n):
    return np.cumsum(np.random.default_rng(1).exponential(size=n))


def build_surface_operator(side):
    D = lf.trend(side).matrix
    eye = sp.eye_array(side)
    return sp.vstack([sp.kron(D, eye), sp.kron(eye, D)])


SIGNALS = {
    "linear": lambda: lf.trend(4000),
    "uneven cubic": lambda: lf.trend(4000, 3, make_positions(4000)),
    "cyclic quadratic": lambda: lf.trend(2000, 2, cyclic=True),
    "raw uneven linear": lambda: lf.trend(1000, 1, make_positions(1000)).matrix,
    "ring": lambda: lf.chain(4000, cyclic=True),
    "cube": lambda: lf.grid((12, 12, 12)),
    "surface": lambda: build_surface_operator(22),
    "stacked": lambda: sp.vstack([lf.chain(600).matrix, 10 * lf.trend(600).matrix]),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_both_forms_agree_up_to_lam_max(name):
    D = SIGNALS[name]()
    model = lf.generalized_lasso(None, make_noisy_signal(D.shape[1]), D)
    lam_max = model.lam_max()
    for lam in np.geomspace(0.01 / D.shape[1], 0.9 * lam_max, 4):
        penalized = model.solve(lam=lam, solver="native")
        constrained = model.solve(radius=penalized.norm, solver="native")
        np.testing.assert_allclose(constrained.coef, penalized.coef, atol=1e-4)
        assert constrained.lam == pytest.approx(lam, rel=1e-3)
    assert model.solve(lam=1.001 * lam_max, solver="native").norm == 0


def test_cubic_trend_ignores_a_long_run_of_zero_weights():
    y = make_noisy_signal(3000)
    weights = np.ones(3000)
    weights[1000:1400] = 0
    fits = [
        lf.generalized_lasso(None, signal, lf.trend(3000, 3), sample_weight=weights).solve(lam=1e-5)
        for signal in (y, np.where(weights > 0, y, 50.0))
    ]
    assert fits[0].solver == "knots"
    np.testing.assert_allclose(fits[0].coef, fits[1].coef, rtol=1e-7)


def test_banded_design_selects_the_interior_point_solver():
    X = sp.diags_array([1.0, 2, 4, 2, 1], offsets=range(-2, 3), shape=(3000, 3000))
    assert (
        lf.generalized_lasso(X, make_noisy_signal(3000), lf.chain()).solve(lam=1e-3).solver
        == "interior point"
    )


@pytest.mark.parametrize("ratio", [1e-4, 0.5, 1.0, 1.3, 1e3])
@pytest.mark.parametrize(
    ("solver", "name"), [(trend_filter, "linear"), (interior_point, "stacked"), (interior_point, "ring")]
)
def test_warm_start_does_not_change_the_solution(solver, name, ratio):
    D = SIGNALS[name]()
    problem = lf.generalized_lasso(None, make_noisy_signal(D.shape[1]), D).canonical.problem
    penalized = Hyperparameters((0.2,), (None,))
    expected = solver.solve(problem, penalized)
    warm_start = solver.solve(problem, Hyperparameters((0.2 * ratio,), (None,)))
    for hyperparameters in penalized, Hyperparameters((None,), (np.abs(D @ expected.coef).sum(),)):
        candidate = solver.solve(problem, hyperparameters, warm_start)
        np.testing.assert_allclose(candidate.coef, expected.coef, atol=1e-5)
        assert candidate.lam[0] == pytest.approx(0.2, rel=1e-4)


MISSING_VALUE_TERMS = {
    "linear": lambda: [lf.L1(lf.trend(42))],
    "uneven quadratic": lambda: [lf.L1(lf.trend(42, 2, make_positions(42)))],
    "image": lambda: [lf.L1(lf.grid((6, 7)))],
    "sparse chain": lambda: [lf.L1(), lf.L1(lf.chain(42))],
    "broken ring": lambda: [lf.L1(lf.chain(42, cyclic=True), weights=np.arange(42) % 7)],
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", MISSING_VALUE_TERMS)
def test_signal_with_missing_values_matches_an_identity_design(name, seed):
    rng = np.random.default_rng(seed)
    terms = MISSING_VALUE_TERMS[name]()
    y = rng.normal(size=42).cumsum()
    weights = 1.0 * (rng.random(42) > (0.15, 0.4)[seed % 2])
    signal, regression = (
        lf.Model(X, y, terms, intercept=False, sample_weight=weights).solve(lam=[2e-3] * len(terms))
        for X in (None, np.eye(42))
    )
    np.testing.assert_allclose(signal.coef, regression.coef, atol=1e-10)


def test_lam_max_of_a_large_disconnected_graph():
    """lam_max is the maximum over the connected components."""
    D = lf.grid((24, 24)).matrix
    y = make_noisy_signal(2 * 576)
    component_values = [lf.generalized_lasso(None, half, D, loss="rss").lam_max() for half in np.split(y, 2)]
    lam_max = lf.generalized_lasso(None, y, sp.block_diag([D, D]), loss="rss").lam_max()
    assert lam_max == pytest.approx(max(component_values), rel=1e-9)


@pytest.mark.parametrize("degree", [3, 4])
def test_heavier_weights_on_zero_rows_leave_the_candidate_knots_unchanged(degree):
    y = make_noisy_signal(15_000)
    model = lf.generalized_lasso(None, y, lf.trend(degree=degree))
    fit = model.solve(lam=model.lam_max() / 100)
    zero_mask = fit.terms[0].zero
    weights = np.where(zero_mask & (np.random.default_rng(2).random(len(zero_mask)) < 0.5), 1e3, 1)
    canonical = lf.Model(None, y, lf.L1(lf.trend(degree=degree), weights=weights)).canonical
    candidate = trend_filter.solve(
        canonical.problem, canonical.to_canonical(Hyperparameters((fit.lam,), (None,)))
    )
    knots = np.flatnonzero(~candidate.active_masks[0])
    distances = np.abs(knots[:, None] - np.flatnonzero(~zero_mask))
    assert distances.min(axis=0).max() <= 1
    assert distances.min(axis=1).max() <= 1
