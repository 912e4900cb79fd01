import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import Bounds, LinearConstraint

import l1forms as lf
from l1forms.analysis.selection.grids import Grid
from l1forms.paths.batch import dense_group_kernels, groups
from l1forms.paths.batch.dense_groups import DenseGroupCorrector
from l1forms.paths.batch.disjoint_groups import DisjointGroupCorrector
from l1forms.paths.batch.predictor import Predictor
from l1forms.paths.batch.secant_search import SecantSearch
from l1forms.solvers.overlapping_groups import minimize_max_group_norm
from l1forms.solvers.working_set import solver as working_set
from l1forms.solvers.working_set.subproblem import WorkingSetSubproblem


def make_group_term(column_count, size, stride=None):
    starts = range(0, column_count - size + 1, stride or size)
    return lf.GroupL2([list(range(start, start + size)) for start in starts])


def make_regression(row_count, column_count):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count))
    y = X[:, :8] @ rng.standard_normal(8) + rng.standard_normal(row_count)
    return X * np.logspace(-0.5, 0.5, column_count) + 1, y


def build_grid(model, point_count=12):
    """Return the canonical and the user's points: `point_count` for the last term, and two for the others."""
    axes = [np.array([0.05, 0.03])] * (len(model.terms) - 1) + [np.geomspace(1.5, 0.02, point_count)]
    grid = Grid("lam", tuple(axes))
    return grid.to_canonical(model.canonical), grid.points


def assert_equal_to_single_solves(model):
    points, user_points = build_grid(model)
    assert groups.can_solve_grid(model.canonical.problem, points)
    actual = np.array([candidate.coef for candidate in groups.solve_grid(model.canonical.problem, points)])
    expected = np.array([model.solve(lam=point.lam).optimum.coef for point in user_points[::3]])
    np.testing.assert_allclose(actual[::3], expected, atol=1e-9)
    np.testing.assert_array_equal(actual[::3] == 0, expected == 0)


WEIGHTS = np.arange(30) % 4
MODELS = {  # the shape of X, the terms, and other arguments of Model
    "wide": ((30, 90), [make_group_term(90, 5)], {}),
    "weighted": ((30, 90), [make_group_term(90, 5)], {"sample_weight": WEIGHTS, "standardize": True}),
    "no intercept": ((30, 90), [make_group_term(90, 3)], {"intercept": False}),
    "nonnegative": ((30, 90), [make_group_term(90, 5)], {"constraints": Bounds(0, np.inf)}),
    "unpenalized columns": ((30, 93), [make_group_term(93, 5)], {}),
    "sparse-group": ((30, 90), [lf.L1(), make_group_term(90, 5)], {}),
    "L1 beside groups": ((30, 93), [lf.L1(), make_group_term(93, 5)], {}),
    "ridge": ((30, 90), [lf.SquaredL2(), make_group_term(90, 5)], {}),
    "tall": ((200, 140), [make_group_term(140, 5)], {}),
    "elastic net": ((30, 90), [lf.SquaredL2(), lf.L1()], {"sample_weight": WEIGHTS}),
    "tall elastic net": ((200, 140), [lf.L1(), lf.SquaredL2()], {}),
    "bounded lasso": ((40, 200), [lf.L1()], {"constraints": Bounds(0, 0.8)}),
    "small": ((30, 12), [make_group_term(12, 3)], {"sample_weight": WEIGHTS}),
    "overlapping": ((40, 16), [make_group_term(16, 4, 2)], {}),
    "overlapping, wide": ((12, 16), [make_group_term(16, 4, 2)], {}),
    "box": ((60, 20), [make_group_term(20, 4)], {"constraints": Bounds(-0.3, 0.2)}),
    "box without 0": ((60, 20), [make_group_term(20, 4, 2)], {"constraints": Bounds(0.01, 0.4)}),
    "sum constraint": (
        (60, 20),
        [make_group_term(20, 4)],
        {"constraints": LinearConstraint(np.ones(20), 1, 1)},
    ),
    "with a chain": ((40, 12), [lf.L1(lf.chain()), make_group_term(12, 4)], {}),
    "with a smooth trend": ((40, 12), [lf.SquaredL2(lf.trend()), make_group_term(12, 4)], {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_continuation_agrees_with_certified_solves_without_the_pipeline(name, monkeypatch):
    shape, terms, options = MODELS[name]
    monkeypatch.delattr(groups, "solve_with_warm_start")
    assert_equal_to_single_solves(lf.Model(*make_regression(*shape), terms, **options))


def test_continuation_accepts_a_sparse_design():
    X, y = make_regression(30, 90)
    assert_equal_to_single_solves(lf.Model(sp.csr_array(X * (X > 1.5)), y, make_group_term(90, 5)))


@pytest.mark.parametrize("shape", [(30, 90), (200, 140), (30, 15)])
def test_duplicate_groups_get_the_minimizer_of_the_tie_rule(shape):
    X, y = make_regression(*shape)
    X[:, -5:] = X[:, :5] = 3 * X[:, :5]
    assert_equal_to_single_solves(lf.Model(X, y, make_group_term(shape[1], 5)))


def test_duplicate_groups_get_equal_coefficients_at_every_lam():
    X, y = make_regression(30, 15)
    X[:, -5:] = X[:, :5] = 3 * X[:, :5]
    model = lf.Model(X, y, make_group_term(15, 5))
    coefs = np.array([model.solve(lam=lam).coef for lam in np.geomspace(0.03, 0.002, 30)])
    np.testing.assert_allclose(coefs[:, :5], coefs[:, -5:], atol=1e-8)


@pytest.mark.parametrize("corrector_type", [DenseGroupCorrector, DisjointGroupCorrector])
def test_a_tied_minimizer_is_not_converged(corrector_type):
    X, y = make_regression(30, 15)
    X[:, -5:] = X[:, :5]
    model = lf.Model(X, y, make_group_term(15, 5))
    point = build_grid(model)[0][-1]
    assert not corrector_type(model.canonical.problem).solve_point(point, None).is_converged


def test_an_inexact_candidate_is_not_converged(monkeypatch):
    model = lf.Model(*make_regression(30, 90), make_group_term(90, 5))
    problem = model.canonical.problem
    point = build_grid(model)[0][6]
    candidate = working_set.solve(problem, point)
    for factor, expected in (1.0, True), (1 + 1e-9, False):
        perturbed = candidate._replace(coef=factor * candidate.coef, is_converged=True)
        monkeypatch.setattr(working_set, "solve", lambda *_, result=perturbed: result)
        assert DisjointGroupCorrector(problem).solve_point(point, None).is_converged == expected


def test_a_wide_grid_needs_coordinate_descent_only_at_its_start(monkeypatch):
    model = lf.Model(*make_regression(30, 90), make_group_term(90, 5))
    calls = []
    minimize = WorkingSetSubproblem.minimize_objective
    monkeypatch.setattr(
        WorkingSetSubproblem,
        "minimize_objective",
        lambda *arguments: calls.append(arguments[2][0]) or minimize(*arguments),
    )
    grid = Grid("lam", (model.lam_max() * np.geomspace(0.9, 1e-3, 30),))
    groups.solve_grid(model.canonical.problem, grid.to_canonical(model.canonical))
    assert min(calls) == grid.to_canonical(model.canonical)[0].lam[0]


def test_a_working_set_that_misses_a_column_is_extended(monkeypatch):
    monkeypatch.delattr(groups, "solve_with_warm_start")
    monkeypatch.setattr(DisjointGroupCorrector, "_find_candidate_blocks", lambda self, coef, *_: coef != 0)
    starts = []
    solve = DisjointGroupCorrector._solve_from_start
    monkeypatch.setattr(
        DisjointGroupCorrector, "_solve_from_start", lambda *arguments: starts.append(1) or solve(*arguments)
    )
    assert_equal_to_single_solves(lf.lasso(*make_regression(40, 200)))
    assert len(starts) == 1


@pytest.mark.parametrize("name", ["weighted", "overlapping"])
def test_fold_errors_equal_those_of_rebuilt_models(name):
    shape, terms, options = MODELS[name]
    X, y = make_regression(*shape)
    weights = options.get("sample_weight", np.ones(len(y)))
    result = lf.cross_validate(lf.Model(X, y, terms, standardize=True, sample_weight=weights), 3, 12)
    train, test = result.splits[0]
    rebuilt = lf.Model(X[train], y[train], terms, standardize=True, sample_weight=weights[train])
    for index in 2, 6, 11:
        residuals = y[test] - rebuilt.solve(lam=result.grid[index]).predict(X[test])
        expected = np.average(residuals**2, weights=weights[test])
        assert result.fold_errors[0, index] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("shape", "build_model"),
    [
        ((30, 90), lambda X, y: lf.Model(X, y, make_group_term(90, 5))),
        ((40, 16), lambda X, y: lf.Model(X, y, make_group_term(16, 4, 2))),
        ((60, 20), lambda X, y: lf.Model(X, y, make_group_term(20, 4), constraints=Bounds(-0.3, 0.2))),
        ((60, 20), lf.elastic_net),
    ],
    ids=["wide", "overlapping", "box", "sum of terms"],
)
def test_fold_errors_by_radius_equal_those_of_rebuilt_models(shape, build_model, monkeypatch):
    X, y = make_regression(*shape)
    found_lams = []
    find_lam = SecantSearch.find_lam
    monkeypatch.setattr(
        SecantSearch, "find_lam", lambda *arguments: found_lams.append(find_lam(*arguments)) or found_lams[-1]
    )
    test, train = np.split(np.arange(len(y)), [len(y) // 4])
    result = lf.cross_validate(build_model(X, y), [(train, test)], 12, over="radius")
    assert sum(lam is not None for lam in found_lams) >= 4
    rebuilt = build_model(X[train], y[train])
    expected = [np.mean((y[test] - rebuilt.solve(radius=t).predict(X[test])) ** 2) for t in result.grid]
    np.testing.assert_allclose(result.fold_errors[0], expected, rtol=1e-8)


@pytest.mark.parametrize("term", [make_group_term(12, 3), lf.L1() + make_group_term(12, 3)])
def test_radii_are_solved_if_the_dense_corrector_fails_at_its_first_point(term, monkeypatch):
    model = lf.Model(*make_regression(40, 12), term)
    expected = lf.cross_validate(model, 2, 12, over="radius").fold_errors
    failures = []
    monkeypatch.setattr(dense_group_kernels, "solve_problem", lambda *_: failures.append(True))
    actual = lf.cross_validate(model, 2, 12, over="radius").fold_errors
    assert failures
    np.testing.assert_allclose(actual, expected, rtol=1e-8)


@pytest.mark.parametrize("seed", [5, 265, 388])
def test_a_released_group_keeps_its_direction_under_linear_constraints(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(13, 45))
    y = X[:, :6].sum(axis=1) + rng.normal(size=13)
    X[:, -3:] = X[:, 3:6]
    X *= 10.0 ** rng.integers(-2, 4, 45)
    constraints = LinearConstraint(rng.normal(size=(2, 45)), ub=0)
    model = lf.Model(X, y, make_group_term(45, 3), constraints=constraints)
    fit = model.solve(radius=0.02)
    np.testing.assert_allclose(model.solve(lam=fit.lam).fitted, fit.fitted, atol=1e-7)


def test_a_fit_at_lam_max_of_overlapping_groups_is_certified():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 40))
    X[:, 1:] += 0.6 * X[:, :-1]
    signal = X[:, :20] @ rng.normal(size=20)
    model = lf.Model(X, signal + rng.normal(size=400) * signal.std() / 3, make_group_term(40, 8, 4))
    assert lf.cross_validate(model, grid=8).df[0] == 0


def test_a_polynomial_is_predicted_exactly_and_a_new_line_starts_from_the_last_state():
    predictor = Predictor(8)
    for lam in np.geomspace(1, 0.2, 12).tolist():
        prediction = predictor.predict_state([2.0, lam])
        state = np.array([lam**5, 1 - lam**3])
        predictor.append_state(state)
    np.testing.assert_allclose(prediction, state, atol=1e-12)
    np.testing.assert_array_equal(predictor.predict_state([1.0, 0.2]), state)


def test_lam_max_of_overlapping_groups_splits_a_shared_column():
    # u = (3, s) and (7 - s, 4) have equal norms at s = 4.
    term = lf.GroupL2([[0, 1], [1, 2]], weights=[1, 1])
    model = lf.Model(np.eye(3), [3.0, 7.0, 4.0], term, intercept=False, loss="rss/2")
    duals = minimize_max_group_norm(model.canonical.problem.penalties[0], np.array([3.0, 7.0, 0.0, 4.0]))
    np.testing.assert_allclose(duals, [3, 4, 3, 4], rtol=1e-6)
    assert model.lam_max() == pytest.approx(5, rel=1e-12)


@pytest.mark.parametrize("name", ["wide", "overlapping"])
def test_a_corrected_path_has_the_nodes_of_single_solves(name):
    shape, terms, _ = MODELS[name]
    model = lf.Model(*make_regression(*shape), terms)
    assert groups.build_path_corrector(model.canonical.problem, build_grid(model)[0][0]) is not None
    path = model.path(lam_min=0.5 * model.lam_max())
    middle = len(path.lam) // 2
    np.testing.assert_allclose(path.coef[middle], model.solve(lam=path.lam[middle]).coef, atol=1e-9)
