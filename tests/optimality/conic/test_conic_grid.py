"""A grid on the general route equals its single solves."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import LinearConstraint

import l1forms as lf
from benchmarks.fuzz.convex import PENALTIES
from l1forms.optimality.conic import grid
from l1forms.problem.problem import Hyperparameters

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 6))
Y = X @ [2, -2, 1, 0, 0, 0] + RNG.normal(size=40)
POINTS = [Hyperparameters((lam,), (None,)) for lam in np.geomspace(300, 0.3, 8)]


def assert_equal_to_single_solves(route):
    for point, optimum in zip(POINTS, route.iter_optima(POINTS), strict=True):
        expected = route.solve_problem(point).coef
        assert_allclose(optimum.coef, expected, rtol=1e-11)
        assert_array_equal(np.equal.outer(optimum.coef, optimum.coef), np.equal.outer(expected, expected))


@pytest.mark.parametrize("constraints", [None, LinearConstraint(np.ones((1, 6)), 1, 1)])
@pytest.mark.parametrize("name", PENALTIES)
def test_grid_has_the_zeros_and_ties_of_single_solves(name, constraints):
    route = lf.Model(X, Y, lf.Convex(PENALTIES[name]), constraints=constraints).canonical.route
    assert grid.accepts_grid(route.solver, POINTS)
    assert grid.solve_grid(route.solver, POINTS).count(None) < len(POINTS) / 2
    assert_equal_to_single_solves(route)


def test_uncertified_points_are_solved_again(monkeypatch):
    monkeypatch.setattr(grid, "REFINEMENT_STEPS", 0)
    route = lf.Model(X, Y, lf.Convex(cp.norm_inf)).canonical.route
    assert grid.solve_grid(route.solver, POINTS).count(None) == len(POINTS)
    assert_equal_to_single_solves(route)


def test_factors_in_several_batches_need_no_single_solve(monkeypatch):
    monkeypatch.setattr(grid, "MAX_FACTOR_ENTRIES", 1000)
    route = lf.Model(X, Y, lf.Convex(PENALTIES["sum of largest"])).canonical.route
    assert None not in grid.solve_grid(route.solver, POINTS)
    assert_equal_to_single_solves(route)
