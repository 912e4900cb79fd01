"""The certificates of the general route reject planted faults."""

import cvxpy as cp
import numpy as np
import pytest

import l1forms as lf
from l1forms.optimality.conic.certificate import compute_conic_certificate, compute_exact_certificate
from l1forms.optimality.conic.program import Point
from l1forms.optimality.conic.refinement import Refinement

RNG = np.random.default_rng(5)
X = RNG.normal(size=(30, 4))
Y = X @ [2, -1, 0.5, 0] + RNG.normal(size=30)
FUNCTIONS = {
    "polyhedral": cp.norm1,
    "quadratic": lambda b: cp.norm1(b) + cp.sum_squares(b),
    "second-order": cp.norm2,
    "rotated": lambda b: cp.norm(b, 3),
    "power": lambda b: cp.sum(cp.power(cp.abs(b), 1.5, approx=False)),
    "exponential": lambda b: cp.log_sum_exp(cp.hstack([b, -b])) - 1.2,
    "semidefinite": lambda b: cp.normNuc(cp.reshape(b, (2, 2), order="C")),
}


def solve_model(name, unit, radius):
    model = lf.Model(X * unit, Y, lf.Convex(lambda b: FUNCTIONS[name](b * unit)))
    return model.solve(radius=radius).optimum.solution


def is_certified(solution, x, z):
    if solution.program.is_polyhedral:
        return compute_exact_certificate(solution.program, Point(x, z)).ok
    return compute_conic_certificate(solution.program, Point(x, z), solution.scaling, solution.scaling).ok


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_planted_faults_are_rejected(name, unit):
    solution = solve_model(name, unit, radius=1.0)
    x, z = solution.point
    error = 1e-9 if solution.program.is_polyhedral else 1e-4
    assert is_certified(solution, x, z)
    assert not is_certified(solution, x * (1 + error * (np.arange(len(x)) == 0)), z)
    assert not is_certified(solution, x, np.append(z[:-1], z[-1] * (1 + error)))
    assert not is_certified(solution, x, np.append(z[:-1], 0.0))
    assert not is_certified(solution, x, -z)
    assert not is_certified(solution, x * np.nan, z)
    for radius in 1 - 10 * error, 1 + 10 * error:  # stationary, but not tight or not feasible
        assert not is_certified(solution, *solve_model(name, unit, radius).point)


def test_stationary_point_with_a_negative_multiplier_is_rejected():
    solution = lf.Model(None, [1.0], lf.Convex(cp.sum), loss="rss/2").solve(radius=3).optimum.solution
    certificate = compute_exact_certificate(solution.program, Point(np.array([3.0]), np.array([-2.0])))
    assert (certificate.feasibility, certificate.face, certificate.stationarity) == (0, 0, 0)
    assert not certificate.ok


def test_uncertified_solution_raises(monkeypatch):
    original = Refinement.refine_point

    def discard_refined_point(refinement, point, *arguments):
        original(refinement, point, *arguments)
        return point

    monkeypatch.setattr(Refinement, "refine_point", discard_refined_point)
    with pytest.raises(lf.SolveError, match="KKT residual"):
        solve_model("polyhedral", 1.0, radius=1.0)
