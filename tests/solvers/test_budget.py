"""Work budgets, and the sparse factorization that replaces stalled conjugate gradients."""

import numpy as np
import pytest
import scipy.sparse as sp

import l1forms as lf
from l1forms.linalg.basis import SubsetBasis
from l1forms.problem.least_squares import QuadraticModel
from l1forms.solvers import budget, registry
from l1forms.solvers.interior_point import solver as interior_point
from l1forms.solvers.working_set import subproblem


def make_blurred_data(n, half_width=10, variance=9):
    rng = np.random.default_rng(0)
    offsets = np.arange(-half_width, half_width + 1)
    X = sp.diags_array(np.exp(-(offsets**2) / (2 * variance)), offsets=offsets, shape=(n, n)).tocsc()
    return X, X @ (rng.uniform(1, 20, n) * (rng.random(n) < 0.1)) + rng.normal(size=n)


def test_stalled_working_set_yields_to_the_interior_point_method():
    fit = lf.lasso(*make_blurred_data(8000)).solve(lam=1e-4)
    assert fit.solver == "interior point"
    assert fit.certificate.ok


def test_working_set_is_repeated_without_a_budget_if_the_next_solver_fails(monkeypatch):
    def raise_solve_error(*_):
        raise lf.SolveError("Stalled.")

    model = lf.lasso(*make_blurred_data(300))
    expected = model.solve(lam=0.01, solver="clarabel").coef
    monkeypatch.setattr(budget, "MIN_BUDGET", 0)
    monkeypatch.setattr(registry, "INTERIOR_POINT_BUDGET", 0)
    assert model.solve(lam=0.01, solver="native").solver == "interior point"
    monkeypatch.setattr(interior_point, "solve", raise_solve_error)
    monkeypatch.setattr(registry, "MAX_CVXPY_ENTRIES", 0)
    fit = model.solve(lam=0.01, solver="native")
    assert fit.solver == "working set"
    np.testing.assert_allclose(fit.coef, expected, atol=1e-7)


def test_auto_abandons_a_long_refinement(monkeypatch):
    model = lf.lasso(*make_blurred_data(300))
    monkeypatch.setattr(registry, "MAX_CVXPY_ENTRIES", 0)
    monkeypatch.setattr(subproblem, "MAX_STALLED_ITERATIONS", 0)
    assert model.solve(lam=0.3).solver == "working set"
    monkeypatch.setattr(registry, "MAX_REFINEMENT_ROUNDS", 2)
    assert model.solve(lam=0.3).solver == "interior point"


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
def test_ill_conditioned_sparse_hessian_is_solved_in_few_iterations(monkeypatch, intercept, is_shuffled):
    X, y = make_blurred_data(2400)
    rng = np.random.default_rng(0)
    if is_shuffled:
        X = X[:, rng.permutation(2400)]
    quadratic = QuadraticModel(X, y, rng.uniform(0.5, 2, 2400), intercept)
    C = 0.01 * sp.eye_array(2400, format="csr")
    monkeypatch.setattr("l1forms.linalg.conjugate_gradients.MAX_CG_ITERATIONS", 50)
    expected = rng.normal(size=2400)
    rhs = quadratic.design.rmatvec(quadratic.design.matvec(expected)) + 1e-4 * expected
    hessian = quadratic.factorize_hessian(SubsetBasis(np.arange(2400), 2400), C)
    np.testing.assert_allclose(hessian.solve(rhs), expected, atol=1e-4)
    assert not hessian.is_singular()


def test_group_lasso_on_a_banded_design_converges_in_the_working_set():
    fit = lf.group_lasso(*make_blurred_data(3000), np.arange(3000) // 4).solve(lam=1e-3, solver="native")
    assert np.count_nonzero(fit.coef) > 1000
    assert fit.solver == "working set"
    assert fit.certificate.ok
