import numpy as np
import pytest
from scipy.optimize import Bounds

import l1forms as lf
from l1forms.analysis.selection.grids import Grid
from l1forms.paths.batch import runs
from l1forms.paths.grid import iter_grid_coefs

COLUMN_COUNT = 70
PENALTY_WEIGHTS = np.linspace(0, 2, COLUMN_COUNT)
SIGN_BOUNDS = Bounds(np.resize([0, 0, -np.inf], COLUMN_COUNT), np.resize([np.inf] * 5 + [0], COLUMN_COUNT))
MODELS = {
    "chain": ([lf.L1(lf.chain())], None),
    "fused": ([lf.L1(), lf.L1(lf.chain())], None),
    "weighted": ([lf.L1(lf.chain(), weights=1 + PENALTY_WEIGHTS[1:]), lf.L1(weights=PENALTY_WEIGHTS)], None),
    "nonnegative fused": ([lf.L1(), lf.L1(lf.chain())], Bounds(0, np.inf)),
    "two chains": ([lf.L1(np.delete(np.diff(np.eye(COLUMN_COUNT), axis=0), [30, 68], axis=0))], None),
    "grounded chain": ([lf.L1(np.diff(np.eye(COLUMN_COUNT), axis=0, prepend=0, append=0))], None),
    "lasso": ([lf.L1()], None),
    "lasso with signs": ([lf.L1()], SIGN_BOUNDS),
}


def make_regression(row_count, scale_decades=0):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, COLUMN_COUNT))
    y = X @ np.sin(np.arange(COLUMN_COUNT) // 9) + rng.standard_normal(row_count)
    return X * 10 ** rng.uniform(0, scale_decades, COLUMN_COUNT) + 3, y, rng.uniform(0.5, 2, row_count)


def build_points(model, values):
    grid = Grid("lam", (np.array(values),) * len(model.terms))
    return grid.to_canonical(model.canonical), grid.points


def assert_coefs_equal_solves(model, coefs, user_points):
    norms = model.canonical.problem.design.column_norms
    expected = [model.solve(lam=point.lam).optimum.coef * norms for point in user_points]
    np.testing.assert_allclose(np.array(coefs) * norms, expected, atol=1e-8)


@pytest.mark.parametrize(("row_count", "scale_decades"), [(20, 0), (40, 5), (150, 2)])
@pytest.mark.parametrize("name", MODELS)
def test_runs_agree_with_certified_solves(name, row_count, scale_decades):
    X, y, weights = make_regression(row_count, scale_decades)
    terms, constraints = MODELS[name]
    model = lf.Model(X, y, terms, constraints=constraints, sample_weight=weights)
    points, user_points = build_points(model, [0.7, 0.031, 0.0011])
    assert runs.can_solve_grid(model.canonical.problem, points * 3)
    candidates = runs.solve_grid(model.canonical.problem, points)
    assert candidates[0].is_converged
    assert_coefs_equal_solves(model, [candidate.coef for candidate in candidates], user_points)


@pytest.mark.parametrize("row_count", [30, 150])
@pytest.mark.parametrize("name", ["chain", "grounded chain", "lasso with signs"])
def test_runs_meet_the_radii_that_have_a_multiplier(name, row_count):
    X, y, weights = make_regression(row_count, 2)
    terms, constraints = MODELS[name]
    model = lf.Model(X, y, terms, constraints=constraints, sample_weight=weights)
    radii = model.radius_max() * np.array([0.0, 0.5, 0.01, 0.1, 0.7, 0.9, 1.1, 2.0])
    points = Grid("radius", (radii,)).to_canonical(model.canonical)
    problem = model.canonical.problem
    is_solved = [candidate is not None for candidate in runs.solve_grid(problem, points)]
    assert is_solved == [False, *[True] * 5, False, False]
    expected = [model.solve(radius=radius).optimum.coef for radius in radii]
    np.testing.assert_allclose(list(iter_grid_coefs(problem, points, "auto")), expected, atol=1e-8)


def test_runs_follow_a_grid_on_which_each_term_vanishes():
    model = lf.fused_lasso(*make_regression(30)[:2])
    points, user_points = build_points(model, [0.5, 0.0, 0.021])
    candidates = runs.solve_grid(model.canonical.problem, points)
    assert candidates.pop(4) is None
    del user_points[4]
    assert_coefs_equal_solves(model, [candidate.coef for candidate in candidates], user_points)


@pytest.mark.parametrize("name", ["chain", "lasso"])
def test_runs_leave_tied_minimizers_to_the_tie_rule(name):
    X, y, _ = make_regression(30)
    X[:, 11] = 0 if name == "chain" else X[:, 10]
    model = lf.Model(X, y + 20 * (X[:, 10] - X[:, 12]), MODELS[name][0])
    points, user_points = build_points(model, np.geomspace(0.1, 0.01, 8))
    problem = model.canonical.problem
    assert not any(candidate.is_converged for candidate in runs.solve_grid(problem, points))
    assert_coefs_equal_solves(model, list(iter_grid_coefs(problem, points, "auto")), user_points)


def test_runs_find_the_tie_of_a_zero_column():
    X, y, _ = make_regression(30)
    X[:, 0] = 0.0
    model = lf.fused_lasso(X, y + 20 * X[:, 1])
    points, _ = build_points(model, [0.1])
    (candidate,) = runs.solve_grid(model.canonical.problem, points)
    assert candidate.coef[1] > 0
    assert not candidate.is_converged


def test_runs_decline_a_nonzero_bound():
    X, y, _ = make_regression(30)
    for upper, expected in (np.inf, True), (1.0, False):
        model = lf.fused_lasso(X, y, constraints=Bounds(0, upper))
        assert runs.can_solve_grid(model.canonical.problem, build_points(model, [0.1])[0]) is expected
