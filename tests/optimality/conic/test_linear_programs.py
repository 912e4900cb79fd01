"""Linear programs: the elimination of epigraph variables, and the refinement near a degenerate vertex."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from scipy.sparse.linalg import splu

import l1forms as lf
from benchmarks.fuzz.convex import draw_model
from l1forms.linalg import factorization
from l1forms.optimality.conic import interior_point, kkt, refinement, solution_sets
from l1forms.optimality.conic.extrapolation import extrapolate_limit

LEVEL = 0.7


def record_arguments(monkeypatch, module, name):
    """Return a list that receives the arguments of each call of the function."""
    calls = []
    original = getattr(module, name)

    def record_call(*arguments):
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(module, name, record_call)
    return calls


def draw_regression(row_count, column_count):
    rng = np.random.default_rng(3)
    X = rng.standard_normal((row_count, column_count))
    return X, X[:, :3].sum(axis=1) + rng.standard_normal(row_count)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("column_count", "density"), [(10, 1.0), (100, 0.02), (400, 0.01)])
def test_eliminating_pairs_solves_the_kkt_system(monkeypatch, column_count, density, is_transposed):
    rng = np.random.default_rng(0)
    X = sp.random_array((300, column_count), density=density, rng=rng)
    epigraph = sp.diags_array(rng.uniform(0.5, 2, 300))
    A = sp.block_array([[X, -epigraph], [-X.tocsr()[:20], -epigraph.tocsr()[:20]]], format="csr")
    A = A.T.tocsr() if is_transposed else A
    row_mask = rng.random(A.shape[0]) < 0.9
    hessian = sp.diags_array((np.arange(A.shape[1]) < 5) * 2.0, format="csr")
    hessian.eliminate_zeros()
    regularization = rng.uniform(1e-3, 1e-2, A.shape[1] + row_mask.sum())
    matrix = sp.block_array([[hessian, A[row_mask].T], [A[row_mask], None]]).toarray()
    matrix += np.diag(np.where(np.arange(len(matrix)) < A.shape[1], regularization, -regularization))
    expected = rng.standard_normal(len(matrix))
    calls = record_arguments(monkeypatch, kkt, "_eliminate_pairs")
    solve = kkt.factorize_kkt(hessian, A, row_mask, regularization)
    assert_allclose(solve(matrix @ expected), expected, atol=1e-9)
    assert len(calls) == 1


def test_a_quantile_fit_passes_clarabel_one_copy_of_x(monkeypatch):
    n, p, lam = 200, 20, 0.02
    X, y = draw_regression(n, p)
    calls = record_arguments(monkeypatch, interior_point, "run_clarabel")
    fit = lf.lasso(X, y, loss=lf.Quantile(LEVEL)).solve(lam=lam)
    assert max(A.nnz for _, _, A, *_ in calls) < 1.5 * X.size
    costs = np.repeat([lam, 0.0, LEVEL / n, (1 - LEVEL) / n], [2 * p, 2, n, n])
    ones = np.ones((n, 1))
    expected = linprog(costs, A_eq=np.hstack([X, -X, ones, -ones, np.eye(n), -np.eye(n)]), b_eq=y)
    assert fit.objective == pytest.approx(expected.fun, rel=1e-9)


def test_a_lam_beside_a_step_needs_few_factorizations(monkeypatch):
    model = lf.lasso(*draw_regression(500, 20), loss=lf.Quantile(LEVEL))
    lam_max = model.lam_max()
    calls = record_arguments(monkeypatch, refinement, "factorize_kkt")
    fits = [model.solve(lam=lam_max * (1 + offset)) for offset in (1e-6, -1e-6, 1e-7, -1e-7)]
    assert [fit.norm > 0 for fit in fits] == [False, True, False, True]
    assert len(calls) <= 300


def test_a_seminorm_has_a_minimum_in_widely_spread_units():
    X, y = draw_regression(8, 12)
    for seed in 5, 15, 25:
        units = 10 ** np.random.default_rng(seed).uniform(-6, 6, 12)
        model = lf.Model(X * units, y, lf.Convex(lambda b: cp.max(b) - cp.min(b)))
        assert model.canonical.route.find_minimum_radius(0).value == 0


@pytest.mark.parametrize("jump_position", [3e-3, 3e-4, 3e-5, 3e-6])
def test_the_limit_of_a_step_function_is_its_last_level(jump_position):
    """With the quantile loss, lam is such a function of the radius."""
    assert extrapolate_limit(lambda step: 1.01 if step < jump_position else 1.0) == pytest.approx(1.01)


def test_lam_max_is_right_to_rounding_with_columns_in_mixed_units():
    model = draw_model(243).build_model()
    lam_max = model.lam_max()
    constrained = model.solve(radius=0)
    assert constrained.certificate.residual < 1e-14
    assert model.solve(lam=lam_max * (1 + 1e-13)).norm == 0
    assert model.solve(lam=lam_max * (1 - 1e-13)).norm > 0


def test_ties_are_broken_on_the_free_variables_alone(monkeypatch):
    y = np.repeat([0.0, 2, 1], 70) + np.random.default_rng(0).standard_normal(210)
    model = lf.generalized_lasso(None, y, lf.chain(), loss=lf.Quantile(0.5))
    calls = record_arguments(monkeypatch, solution_sets, "_solve_from_origin")
    fit = model.solve(lam=2 / len(y))
    assert 0 < max(len(program.c) for (program,) in calls) < 2 * len(y)
    assert not fit.unique
    monkeypatch.setattr(solution_sets, "MIN_PRESOLVE_VARIABLES", np.inf)
    assert_allclose(fit.coef, model.solve(lam=2 / len(y)).coef, atol=1e-12)


def test_the_row_of_a_radius_does_not_fill_the_factors(monkeypatch):
    n = 1000
    y = np.cos(np.linspace(0, 12, n)) + 0.5 * np.random.default_rng(0).standard_normal(n)
    fill_ratios = []

    def record_fill(matrix, *arguments, **options):
        factors = splu(matrix, *arguments, **options)
        fill_ratios.append(factors.nnz / matrix.nnz)
        return factors

    monkeypatch.setattr(factorization, "splu", record_fill)
    lf.generalized_lasso(None, y, lf.chain(), loss=lf.Quantile(LEVEL)).solve(radius=0)
    assert max(fill_ratios) < 5
