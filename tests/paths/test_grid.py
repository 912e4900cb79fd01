from itertools import combinations

import numpy as np
import pytest

import l1forms as lf
from l1forms.analysis.selection.grids import Grid
from l1forms.paths.batch import parametric
from l1forms.paths.compression import compress_problem
from l1forms.paths.grid import iter_grid_coefs
from l1forms.paths.homotopy import tableau

I = np.eye(6)  # noqa: E741
CHAIN = np.diff(I, axis=0)
PAIRS = np.array([I[i] - I[j] for i, j in combinations(range(6), 2)])
TERMS = {
    "lasso": [lf.L1()],
    "weighted": [lf.L1(weights=[0, 1, 2, 3, 0.1, 1])],
    "chain": [lf.L1(CHAIN)],
    "trend": [lf.L1(np.diff(I, 2, axis=0))],
    "pairs": [lf.L1(PAIRS)],
    "repeated rows": [lf.L1(np.vstack([CHAIN, CHAIN, I]))],
    "ridge": [lf.SquaredL2(CHAIN)],
    "fused": [lf.L1(), lf.L1(CHAIN)],
    "elastic": [lf.L1(), lf.SquaredL2()],
}


def make_data(kind):
    rng = np.random.default_rng(0)
    if kind == "ties":
        return np.vstack([I, -I]), np.array([3.0, 3, 1, 1, -1, 0, -3, -3, -1, -1, 1, 0])
    X = rng.standard_normal((30, 6))
    return X * (np.logspace(-1, 1, 6) if kind == "units" else 1), X @ [2, 2, 0, 0, -1, 1] + rng.random(30)


def solve_directly(model, grid):
    return [model.solve(lam=point.lam, radius=point.radius).coef for point in grid.points]


@pytest.mark.parametrize("kind", ["plain", "ties", "units"])
@pytest.mark.parametrize(
    ("name", "over"),
    [(name, "lam") for name in TERMS] + [(name, "radius") for name in ("weighted", "chain", "pairs")],
)
def test_the_tableau_agrees_with_certified_solves(name, over, kind):
    model = lf.Model(*make_data(kind), TERMS[name])
    values = np.array([9.0, 0.3, 0.02, 0.0] if len(model.terms) == 1 else [0.3, 0.02])
    grid = Grid(over, (values,) * len(model.terms))
    actual = tableau.solve_grid(compress_problem(model.canonical.problem), grid.to_canonical(model.canonical))
    np.testing.assert_allclose(
        [candidate.coef for candidate in actual], solve_directly(model, grid), atol=1e-10
    )


def test_a_wrong_tableau_fails_the_kkt_check_and_falls_back_to_direct_solves(monkeypatch):
    initialize = tableau.Tableau.__init__

    def initialize_with_error(self, *arguments):
        initialize(self, *arguments)
        self.x *= 1 + 1e-7

    monkeypatch.setattr(tableau.Tableau, "__init__", initialize_with_error)
    model = lf.lasso(*make_data("plain"))
    grid = Grid("lam", (np.array([1.0, 0.3]),))
    problem = model.canonical.problem
    points = grid.to_canonical(model.canonical)
    assert list(tableau.solve_grid(compress_problem(problem), points)) == [None, None]
    np.testing.assert_allclose(
        list(iter_grid_coefs(problem, points, "auto")), solve_directly(model, grid), atol=1e-12
    )


@pytest.mark.parametrize("distance", [1e-11, 1e-7])
def test_nearly_dependent_columns_are_not_compressed(distance):
    X, y = make_data("plain")
    X[:, 0] = X[:, 1] + distance * X[:, 0]
    assert compress_problem(lf.lasso(X, y).canonical.problem) is None


@pytest.mark.parametrize("over", ["lam", "radius"])
@pytest.mark.parametrize("D", [None, lf.grid((8, 9))], ids=["lasso", "grid"])
def test_the_compiled_tableau_agrees_with_certified_solves(D, over, monkeypatch):
    monkeypatch.setattr(parametric, "MAX_TABLEAU_ENTRIES_PER_CALL", 1)  # several calls per grid line
    rng = np.random.default_rng(0)
    X = rng.standard_normal((150, 72))
    model = lf.Model(X, X[:, :24].sum(axis=1) + rng.standard_normal(150), lf.L1(D))
    grid = Grid(over, (np.array([5.0, 0.05]),))
    actual = tableau.solve_grid(compress_problem(model.canonical.problem), grid.to_canonical(model.canonical))
    np.testing.assert_allclose(
        [candidate.coef for candidate in actual], solve_directly(model, grid), atol=1e-10
    )


@pytest.mark.parametrize("D", [None, lf.chain()], ids=["lasso", "chain"])
@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("over", ["lam", "radius"])
def test_a_grid_on_a_wide_design_agrees_with_certified_solves(D, repeated, over):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20, 70))
    X[:, 1] = X[:, 1 - repeated]
    model = lf.Model(X, X[:, :3].sum(axis=1) + rng.standard_normal(20), lf.L1(D))
    grid = Grid(over, (np.array([50.0, 0.5, 0.49, 0.01]) if over == "lam" else np.geomspace(0.1, 40, 8),))
    actual = iter_grid_coefs(model.canonical.problem, grid.to_canonical(model.canonical), "auto")
    np.testing.assert_allclose(list(actual), solve_directly(model, grid), atol=1e-10)


@pytest.mark.parametrize("over", ["lam", "radius"])
@pytest.mark.parametrize("weights", [[0, 1, 2, 0, 0, 1, 0, 3, 0], [0, 0, 0, 1, 0, 0, 0, 0, 0]])
def test_missing_points_of_a_chain_match_direct_solves(over, weights):
    model = lf.generalized_lasso(
        None, [9, 1, 2, 7, 9, 5, 9, 0, 9], 2 * np.diff(np.eye(9), axis=0), sample_weight=weights
    )
    grid = Grid(over, (np.array([99.0, 0.1, 0.0]),))
    actual = iter_grid_coefs(model.canonical.problem, grid.to_canonical(model.canonical), "auto")
    np.testing.assert_allclose(list(actual), solve_directly(model, grid), atol=1e-10)


@pytest.mark.parametrize(
    ("kind", "name", "over"),
    [
        ("empty levels", "chain", "lam"),
        ("empty levels", "trend", "radius"),
        ("all levels", "lasso", "lam"),
        ("missing points", "trend", "lam"),
    ],
)
def test_a_path_through_many_minimizers_selects_those_of_direct_solves(kind, name, over, monkeypatch):
    levels = np.arange(30) % 6 if kind == "all levels" else np.array([0, 1, 3, 5])[np.arange(30) % 4]
    y = np.array([0, 1, 9, 4, 9, 2])[levels] + np.random.default_rng(0).standard_normal(30)
    model = lf.Model(I[levels], y, TERMS[name])
    if kind == "missing points":
        model = lf.Model(None, y[:6], TERMS[name], sample_weight=[1, 2, 0, 1, 0, 1])
    grid = Grid(over, (np.geomspace(2, 0.01, 6),))
    monkeypatch.setattr("l1forms.paths.grid.solve_grid_point", None)  # every point must come from the path
    actual = iter_grid_coefs(model.canonical.problem, grid.to_canonical(model.canonical), "auto")
    np.testing.assert_allclose(list(actual), solve_directly(model, grid), atol=1e-10)


@pytest.mark.parametrize(("column_count", "degree"), [(150, 3), (150, 5)])
def test_grid_fits_of_a_high_order_trend_match_certified_solves(column_count, degree):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3 * column_count, column_count))
    coef = np.sin(np.linspace(0, 9, column_count)) + 0.3 * rng.standard_normal(column_count)
    model = lf.Model(X, X @ coef, lf.L1(lf.trend(degree=degree)))
    grid = Grid("lam", (model.lam_max() * np.array([0.9, 0.1]),))
    actual = iter_grid_coefs(model.canonical.problem, grid.to_canonical(model.canonical), "auto")
    np.testing.assert_allclose(list(actual), solve_directly(model, grid), atol=1e-7)


def test_grid_fits_by_radius_do_not_depend_on_the_weight_of_a_zero_row():
    model, heavy_model = (
        lf.Model(*make_data("plain"), lf.L1(CHAIN, weights=[weight, 1, weight, 1, 1]))
        for weight in (1e3, 1e16)
    )
    grid = Grid("radius", (np.array([0.5, 2.0]),))
    actual = iter_grid_coefs(heavy_model.canonical.problem, grid.to_canonical(heavy_model.canonical), "auto")
    np.testing.assert_allclose(list(actual), solve_directly(model, grid), atol=1e-9)
