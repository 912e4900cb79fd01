import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import Bounds, LinearConstraint

import l1forms as lf
from l1forms.analysis.selection.grids import Grid
from l1forms.optimality import tie_breaking
from l1forms.optimality.active_set import build_unrefined_face
from l1forms.optimality.certificate import compute_certificate
from l1forms.paths.batch import pivoting, pivoting_kernels, signal, spline_kernels, squared
from l1forms.paths.batch.parametric import ParametricSolver
from l1forms.paths.grid import iter_grid_coefs

COLUMN_COUNT = 12
MONOTONE = LinearConstraint(np.diff(np.eye(COLUMN_COUNT), axis=0), lb=0)
SIMPLEX = [Bounds(0, np.inf), LinearConstraint(np.ones(COLUMN_COUNT), 1, 1)]
PIVOTED_MODELS = {
    "fused": ([lf.L1(), lf.L1(lf.chain())], None),
    "image": ([lf.L1(lf.grid((3, 4)))], None),
    "elastic": ([lf.L1(weights=np.arange(COLUMN_COUNT)), lf.SquaredL2(lf.trend())], None),
    "nonnegative": ([lf.L1()], Bounds(0, np.inf)),
    "nonpositive ridge": ([lf.SquaredL2()], Bounds(-np.inf, 0)),
    "box without zero": ([lf.L1(), lf.L1(lf.chain())], Bounds(0.1, 0.8)),
    "monotone": ([lf.L1(lf.trend())], MONOTONE),
    "simplex": ([lf.L1(lf.chain())], SIMPLEX),
}


def make_regression(row_count, column_count=COLUMN_COUNT):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count))
    y = X @ np.sin(np.arange(column_count) // 3) + rng.standard_normal(row_count)
    return X * np.logspace(-1, 1, column_count), y, rng.uniform(0.5, 2, row_count)


def make_signal_model(degree, weights, positions=None):
    rng = np.random.default_rng(0)
    y = np.sin(np.arange(len(weights)) / 9) + 0.3 * rng.standard_normal(len(weights))
    return lf.generalized_lasso(None, y, lf.trend(degree=degree, positions=positions), sample_weight=weights)


def build_points(model, values, over="lam"):
    grid = Grid(over, (np.array(values),) * len(model.terms))
    return grid.to_canonical(model.canonical), grid.points


def solve_directly(model, user_points):
    return [model.solve(lam=point.lam, radius=point.radius).optimum.coef for point in user_points]


@pytest.mark.parametrize("row_count", [7, 30])
@pytest.mark.parametrize("name", PIVOTED_MODELS)
def test_pivoting_agrees_with_certified_solves(name, row_count):
    X, y, weights = make_regression(row_count)
    terms, constraints = PIVOTED_MODELS[name]
    model = lf.Model(X, y, terms, constraints=constraints, sample_weight=weights)
    points, user_points = build_points(model, [0.7, 0.03, 0.0011])
    actual = [candidate.coef for candidate in pivoting.solve_grid(model.canonical.problem, points)]
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-9)


@pytest.mark.parametrize("name", ["fused", "box without zero", "monotone", "simplex"])
def test_the_duals_from_pivoting_pass_the_certificate(name):
    terms, constraints = PIVOTED_MODELS[name]
    model = lf.Model(*make_regression(30)[:2], terms, constraints=constraints)
    problem = model.canonical.problem
    points, _ = build_points(model, [0.7, 0.03])
    for point, candidate in zip(points, pivoting.solve_grid(problem, points)):
        face = build_unrefined_face(problem, point, candidate)
        assert compute_certificate(problem, point, face.iterate, face.basis).ok


@pytest.mark.parametrize("row_count", [10, 30])
@pytest.mark.parametrize("constraints", [None, Bounds(0, np.inf), Bounds(-0.3, 0.8), MONOTONE])
@pytest.mark.parametrize("D", [None, lf.chain()], ids=["lasso", "chain"])
def test_pivoting_meets_radii(D, constraints, row_count):
    X, y, weights = make_regression(row_count)
    model = lf.Model(X, y, lf.L1(D), constraints=constraints, sample_weight=weights)
    fractions = [0.0, 0.01, 0.4, 0.9, 1.5] if row_count > COLUMN_COUNT else [0.01, 0.4, 0.9]
    points, user_points = build_points(model, model.radius_max() * np.array(fractions), "radius")
    actual = [candidate.coef for candidate in pivoting.solve_grid(model.canonical.problem, points)]
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-9)


def test_pivoting_rejects_a_wrong_multiplier_of_a_radius(monkeypatch):
    find_lams = ParametricSolver.find_lams
    monkeypatch.setattr(ParametricSolver, "find_lams", lambda *arguments: find_lams(*arguments) * (1 + 1e-8))
    model = lf.lasso(*make_regression(30)[:2])
    assert not any(pivoting.solve_grid(model.canonical.problem, build_points(model, [0.3, 1.0], "radius")[0]))


@pytest.mark.parametrize("correlation", [0.0, 0.99])
@pytest.mark.parametrize("values", [np.geomspace(1, 1e-4, 30), np.linspace(0.3, 0, 30)])
def test_pivoting_solves_a_line_of_a_tableau_with_several_blocks(values, correlation):
    X, y, _ = make_regression(400, 2 * pivoting_kernels.BLOCK_SIZE + 9)
    X = (1 - correlation) ** 0.5 * X / X.std(axis=0) + correlation**0.5 * X[:, [100]] / X[:, 100].std()
    model = lf.lasso(X, y)
    points, user_points = build_points(model, values)
    actual = [candidate.coef for candidate in pivoting.solve_grid(model.canonical.problem, points)]
    np.testing.assert_allclose(actual[9::10], solve_directly(model, user_points[9::10]), atol=1e-8)


def test_pivoting_leaves_tied_minimizers_to_the_tie_rule():
    X, y, _ = make_regression(9)
    X[:, 10] = X[:, 11]
    model = lf.lasso(X, y + X[:, 11], constraints=Bounds(0, np.inf))
    points, user_points = build_points(model, np.geomspace(1, 0.01, 8))
    assert not any(pivoting.solve_grid(model.canonical.problem, points))
    actual = list(iter_grid_coefs(model.canonical.problem, points, "auto"))
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-9)


def test_pivoting_declines_rows_that_combine_columns_of_very_different_scales():
    X, y, _ = make_regression(30)
    model = lf.lasso(X * np.where(np.arange(COLUMN_COUNT) % 2, 1e-5, 1e5), y, constraints=MONOTONE)
    assert not any(pivoting.solve_grid(model.canonical.problem, build_points(model, [1.0, 0.1])[0]))


def test_wrong_outputs_of_the_pivoting_fail_the_check(monkeypatch):
    solve_points = pivoting_kernels.solve_points

    def solve_with_error(*arguments):
        count = solve_points(*arguments)
        arguments[-2][:] *= 1 + 1e-8
        return count

    monkeypatch.setattr(pivoting_kernels, "solve_points", solve_with_error)
    model = lf.fused_lasso(*make_regression(7)[:2])
    assert not any(pivoting.solve_grid(model.canonical.problem, build_points(model, [0.1, 0.03])[0]))


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("row_count", [7, 30])
@pytest.mark.parametrize(
    "term",
    [
        lf.SquaredL2(weights=1 + np.arange(COLUMN_COUNT)),
        lf.SquaredL2(weights=np.arange(COLUMN_COUNT)),
        lf.SquaredL2(lf.trend()),
    ],
)
@pytest.mark.parametrize("over", ["lam", "radius"])
def test_one_decomposition_agrees_with_certified_solves(term, row_count, is_sparse, over):
    X, y, weights = make_regression(row_count)
    model = lf.Model(sp.csr_array(X) if is_sparse else X, y, term, sample_weight=weights)
    points, user_points = build_points(model, [1e5, 1.0, 1e-3])
    if over == "radius":
        points, user_points = build_points(model, [model.solve(lam=lam).norm for lam in (1e3, 0.1)], over)
    actual = [candidate.coef for candidate in squared.solve_grid(model.canonical.problem, points)]
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-9)


def test_the_decomposition_declines_a_null_space_shared_with_the_term():
    model = lf.Model(np.tile(np.eye(4), (3, 1)), np.arange(12.0), lf.SquaredL2(lf.chain()))
    assert not any(squared.solve_grid(model.canonical.problem, build_points(model, [1.0, 0.1])[0]))


@pytest.mark.parametrize("degree", [0, 1, 2, 3])
@pytest.mark.parametrize("is_uneven", [False, True])
def test_a_signal_with_held_out_points_follows_the_tie_rule(degree, is_uneven):
    rng = np.random.default_rng(1)
    weights = (np.arange(90) % 5 != 0) * (rng.uniform(0.5, 2, 90) if is_uneven else 1.0)
    model = make_signal_model(degree, weights, np.cumsum(rng.uniform(0.5, 2, 90)) if is_uneven else None)
    points, user_points = build_points(model, [0.5, 0.01, 3e-4, 1e-4])
    candidates = list(signal.solve_grid(model.canonical.problem, points))
    assert all(candidate.is_converged for candidate in candidates)
    actual = [candidate.coef for candidate in candidates]
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-9)


@pytest.mark.parametrize("degree", [0, 1, 2])
def test_a_signal_meets_radii(degree):
    model = make_signal_model(degree, (np.arange(90) % 5 != 2).astype(float))
    points, user_points = build_points(model, [0.0, 0.02, 0.3, 2.0, 1e3, 2e3], "radius")
    candidates = list(signal.solve_grid(model.canonical.problem, points))
    assert [bool(c and c.is_converged) for c in candidates] == [False, True, True, True, False, False]
    actual = list(iter_grid_coefs(model.canonical.problem, points, "auto"))
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-8)


@pytest.mark.parametrize("over", ["lam", "radius"])
@pytest.mark.parametrize("degree", [1, 2])
def test_a_cyclic_trend_is_solved_on_its_periodic_extension(degree, over):
    rng = np.random.default_rng(0)
    y = np.sin(np.arange(90) * 4 * np.pi / 90) + 0.3 * rng.standard_normal(90)
    weights = (np.arange(90) % 5 != 0) * rng.uniform(0.5, 2, 90)
    model = lf.generalized_lasso(None, y, lf.trend(degree=degree, cyclic=True), sample_weight=weights)
    points, user_points = build_points(model, [0.1, 0.01, 1e-3] if over == "lam" else [0.1, 2.0], over)
    candidates = list(signal.solve_grid(model.canonical.problem, points))
    assert all(candidate.is_converged for candidate in candidates)
    actual = [candidate.coef for candidate in candidates]
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-9)


def test_a_cyclic_trend_with_too_little_padding_fails_the_check(monkeypatch):
    monkeypatch.setattr(signal, "MAX_PADDING_PERIODS", 0.05)
    model = lf.generalized_lasso(None, np.sin(np.arange(90) / 9), lf.trend(cyclic=True))
    points, user_points = build_points(model, [0.1])
    assert not next(signal.solve_grid(model.canonical.problem, points)).is_converged
    actual = list(iter_grid_coefs(model.canonical.problem, points, "auto"))
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-9)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("gaps", ["alternate", "blocks"])
def test_a_signal_with_adjacent_gaps_matches_direct_solves(degree, gaps):
    observed_mask = np.arange(90) % 2 if gaps == "alternate" else np.arange(90) % 20 > 3
    model = make_signal_model(degree, observed_mask.astype(float))
    points, user_points = build_points(model, [0.5, 0.01, 3e-4, 0.0])
    actual = list(iter_grid_coefs(model.canonical.problem, points, "auto"))
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-8)


@pytest.mark.parametrize(
    ("D", "constraints", "is_batched"),
    [
        (lf.chain(), Bounds(0, np.inf), True),
        (lf.grid((9, 10)), Bounds(-0.2, 0.5), True),
        (lf.trend(), Bounds(-5, 5), True),
        (lf.chain(), LinearConstraint(lf.chain(90).matrix, lb=0), True),
        (lf.chain(), LinearConstraint(lf.chain(90).matrix, ub=0), True),
        (lf.trend(), LinearConstraint(lf.trend(90).matrix, lb=0), True),
        (lf.trend(), Bounds(0, np.inf), False),
        (lf.chain(), Bounds(np.linspace(-0.5, 0, 90), 0.5), False),
    ],
)
def test_a_constrained_signal_with_gaps_follows_the_tie_rule(D, constraints, is_batched, monkeypatch):
    y = np.sin(np.arange(90) / 9) + 0.3 * np.random.default_rng(0).standard_normal(90)
    weights = (np.arange(90) % 7 != 2).astype(float)
    model = lf.generalized_lasso(None, y, D, sample_weight=weights, constraints=constraints)
    points, user_points = build_points(model, [3e-3, 3e-4])
    if is_batched:
        assert all(candidate.is_converged for candidate in signal.solve_grid(model.canonical.problem, points))
    actual = list(iter_grid_coefs(model.canonical.problem, points, "auto"))
    monkeypatch.setattr(tie_breaking, "_interpolate_gaps", lambda _: None)
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-8)


@pytest.mark.parametrize("shape", [(60, 25), (25, 28), (25, 70)])
def test_a_ridge_grid_and_its_df_come_from_one_tridiagonal_form(shape):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape) + 0.5
    term = lf.SquaredL2(weights=rng.uniform(0.5, 2, shape[1]))
    model = lf.Model(X, X[:, 0] + rng.standard_normal(len(X)), term, sample_weight=np.arange(len(X)) % 7)
    problem = model.canonical.problem
    points, user_points = build_points(model, np.geomspace(1e3, 1e-7, 11))
    actual = [candidate.coef for candidate in squared.solve_grid(problem, points)]
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-8)
    spectrum = squared.compute_ridge_spectrum(problem).values
    expected_df = model.solve(lam=user_points[4].lam).df
    assert (spectrum / (spectrum + 2 * points[4].lam[0])).sum() == pytest.approx(expected_df, rel=1e-9)


@pytest.mark.parametrize("degree", [1, 2])
def test_a_trend_with_random_gaps_needs_no_general_tie_breaking(degree):
    model = make_signal_model(degree, (np.random.default_rng(2).random(90) > 0.3).astype(float))
    points, user_points = build_points(model, [0.01, 1e-3, 1e-4])
    candidates = list(signal.solve_grid(model.canonical.problem, points))
    assert all(candidate.is_converged for candidate in candidates)
    actual = [candidate.coef for candidate in candidates]
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-9)


def test_a_trend_with_a_missing_knot_fails_the_check(monkeypatch):
    monkeypatch.setattr(signal, "DUAL_TOLERANCE", 0.01)
    model = make_signal_model(1, np.ones(90))
    points, user_points = build_points(model, [0.3])
    (candidate,) = signal.solve_grid(model.canonical.problem, points)
    assert not candidate.is_converged
    actual = list(iter_grid_coefs(model.canonical.problem, points, "auto"))
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-10)


def test_a_trend_is_solved_directly_if_the_active_set_method_fails(monkeypatch):
    monkeypatch.setattr(spline_kernels, "solve_trend", lambda *_: False)
    model = make_signal_model(1, np.ones(90))
    points, user_points = build_points(model, [0.3])
    actual = list(iter_grid_coefs(model.canonical.problem, points, "auto"))
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-10)


@pytest.mark.parametrize("name", ["fused", "image"])
def test_isolated_missing_points_of_a_graph_follow_the_tie_rule(name):
    rng = np.random.default_rng(0)
    terms = [lf.L1(weights=rng.integers(1, 3, 72)), lf.L1(lf.chain())]
    if name == "image":
        terms = [lf.L1(lf.grid((8, 9)))]
    model = lf.Model(None, rng.standard_normal(72), terms, sample_weight=np.sign(np.arange(72) % 5))
    points, user_points = build_points(model, [0.004, 0.002, 1e-4])
    candidates = list(signal.solve_grid(model.canonical.problem, points))
    assert all(candidate.is_converged for candidate in candidates)
    actual = [candidate.coef for candidate in candidates]
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-10)


@pytest.mark.parametrize("D", [lf.chain(), lf.trend(), lf.trend(degree=2), lf.grid((10, 30))])
def test_banded_factorizations_agree_with_certified_solves(D):
    rng = np.random.default_rng(0)
    weights = (np.arange(300) % 40 > 5) * rng.uniform(0.5, 2, 300)
    model = lf.Model(None, rng.standard_normal(300).cumsum(), lf.SquaredL2(D), sample_weight=weights)
    points, user_points = build_points(model, [1e7, 1.0, 1e-6])
    actual = [candidate.coef for candidate in squared.solve_grid(model.canonical.problem, points)]
    np.testing.assert_allclose(actual, solve_directly(model, user_points), atol=1e-9)


def test_banded_factorizations_decline_a_trend_through_one_point():
    model = lf.Model(None, np.arange(9.0), lf.SquaredL2(lf.trend()), sample_weight=np.eye(9)[3])
    assert not any(squared.solve_grid(model.canonical.problem, build_points(model, [1.0, 0.1])[0]))


@pytest.mark.parametrize("scale", [1.0, 1e6])
def test_a_zero_column_does_not_stop_the_grid_of_a_ridge(scale):
    X, y, _ = make_regression(30)
    X[:, 4] = 0.0
    X[:, 0] *= scale
    model = lf.ridge(X, y)
    points, user_points = build_points(model, np.geomspace(10, 1e-3, 8))
    actual = [candidate.coef for candidate in squared.solve_grid(model.canonical.problem, points)]
    np.testing.assert_allclose(actual, solve_directly(model, user_points), rtol=1e-9)


def test_the_spectrum_gives_the_df_of_a_ridge_in_raw_units():
    X, y, _ = make_regression(30)
    model = lf.ridge(X * np.logspace(4, -5, COLUMN_COUNT), y, loss="rss/2")
    spectrum = squared.compute_ridge_spectrum(model.canonical.problem)
    for lam in np.geomspace(1e-8, 1e6, 8):
        assert lam > spectrum.min_lam
        assert np.sum(spectrum.values / (spectrum.values + 2 * lam)) == pytest.approx(model.solve(lam=lam).df)
