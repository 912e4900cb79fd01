"""Bounds in the working-set solver, and linear constraints in the interior-point method."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import Bounds, LinearConstraint, isotonic_regression, nnls

import l1forms as lf
from l1forms.optimality import active_set, pipeline
from l1forms.solvers.interior_point import solver as interior_point
from l1forms.solvers.working_set import solver as working_set

SHAPES = {"small": (40, 12), "tall": (200, 140), "wide": (40, 150), "sparse": (120, 150)}
TERMS = {
    "lasso": lambda p: [lf.L1(weights=np.r_[0, np.linspace(0.5, 2, p - 1)])],
    "ridge": lambda p: [lf.SquaredL2()],
    "elastic net": lambda p: [lf.L1(), lf.SquaredL2()],
    "groups": lambda p: [lf.GroupL2(np.arange(p) // 3)],
    "chain": lambda p: [lf.L1(lf.chain())],
    "fused": lambda p: [lf.L1(), lf.L1(lf.chain())],
    "trend": lambda p: [lf.L1(lf.trend())],
}
CONSTRAINTS = {
    "nonnegative": lambda p: Bounds(0, np.inf),
    "signs": lambda p: Bounds(np.resize([0, -np.inf, -np.inf, 0], p), np.resize([np.inf, 0, np.inf, 0], p)),
    "box": lambda p: Bounds(np.resize([-0.3, 0.05, -1, 0], p), np.resize([0.4, 0.7, -0.02, 0.2], p)),
    "scaled rows": lambda p: [LinearConstraint(-3 * np.eye(p), ub=0.7), Bounds(-np.inf, 0.3)],
    "monotone": lambda p: LinearConstraint(lf.chain(p).matrix, lb=0),
    "simplex": lambda p: [LinearConstraint(np.ones((1, p)), 1, 1), Bounds(0, np.inf)],
    "two-sided": lambda p: LinearConstraint(np.random.default_rng(1).normal(size=(5, p)), 0.2, 0.6),
}


def make_data(shape):
    rng = np.random.default_rng(0)
    n, p = SHAPES[shape]
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    if shape == "sparse":
        X *= rng.random((n, p)) < 0.1
    y = X[:, :8] @ rng.normal(size=8) + rng.normal(size=n)
    return sp.csr_array(X) if shape == "sparse" else X, y


def make_model(shape, term_kind, constraint_kind, **options):
    X, y = make_data(shape)
    p = X.shape[1]
    return lf.Model(X, y, TERMS[term_kind](p), constraints=CONSTRAINTS[constraint_kind](p), **options)


def assert_candidates_match_clarabel(solver, model, tolerance):
    """Check the solver's own candidates, in both forms, from a cold start and from a warm start."""
    canonical = model.canonical
    problem = canonical.problem
    lam = [0.05] * len(problem.penalties)
    fit = model.solve(lam=lam, solver="clarabel")
    expected = pipeline.solve_problem(
        problem, canonical.to_canonical(canonical.validate_parameters(lam, None)), "clarabel"
    )
    neighbor = pipeline.solve_problem(
        problem, canonical.to_canonical(canonical.validate_parameters([0.06] * len(lam), None)), "native"
    )
    for parameters in (lam, None), (None, [term.norm for term in fit.terms]):
        hyperparameters = canonical.to_canonical(canonical.validate_parameters(*parameters))
        for warm_start in None, neighbor.iterate.to_candidate():
            candidate = solver.solve(problem, hyperparameters, warm_start)
            np.testing.assert_allclose(candidate.coef, expected.coef, atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "term_kind", "constraint_kind"),
    [
        *((shape, "lasso", kind) for shape in SHAPES for kind in ["nonnegative", "box"]),
        ("small", "ridge", "box"),
        ("wide", "ridge", "nonnegative"),
        ("wide", "elastic net", "scaled rows"),
        ("small", "groups", "signs"),
        ("wide", "groups", "nonnegative"),
    ],
)
def test_working_set_meets_bounds(shape, term_kind, constraint_kind):
    assert_candidates_match_clarabel(working_set, make_model(shape, term_kind, constraint_kind), 1e-8)


@pytest.mark.parametrize(
    ("shape", "term_kind", "constraint_kind"),
    [
        ("tall", "chain", "monotone"),
        ("small", "chain", "box"),
        ("small", "trend", "monotone"),
        ("wide", "fused", "nonnegative"),
        ("sparse", "chain", "simplex"),
        ("wide", "lasso", "two-sided"),
    ],
)
def test_interior_point_meets_linear_constraints(shape, term_kind, constraint_kind):
    assert_candidates_match_clarabel(interior_point, make_model(shape, term_kind, constraint_kind), 1e-4)


@pytest.mark.parametrize("constraint_kind", ["nonnegative", "box", "scaled rows"])
def test_converged_candidate_with_bounds_needs_no_refinement(monkeypatch, constraint_kind):
    model = make_model("wide", "lasso", constraint_kind, standardize=True)
    expected = model.solve(lam=0.05, solver="clarabel")
    monkeypatch.delattr(pipeline, "refine_candidate")
    fit = model.solve(lam=0.05, solver="native")
    assert fit.solver == "working set"
    np.testing.assert_allclose(fit.coef, expected.coef, atol=1e-10)


def test_nonnegative_least_squares_matches_scipy():
    X, y = make_data("tall")
    fit = lf.ols(X, y, intercept=False, constraints=Bounds(0, np.inf)).solve(solver="native")
    assert fit.solver == "working set"
    np.testing.assert_allclose(fit.coef, nnls(X, y)[0], atol=1e-10)


def test_isotonic_regression_matches_scipy():
    y = np.linspace(0, 3, 5000) + np.random.default_rng(0).normal(size=5000)
    fit = lf.ols(None, y, constraints=CONSTRAINTS["monotone"](5000)).solve()
    assert fit.solver == "interior point"
    np.testing.assert_allclose(fit.coef, isotonic_regression(y).x, atol=1e-10)


def test_dense_constraint_on_a_long_signal_only_shifts_the_fit():
    y = np.random.default_rng(0).normal(size=20_000).cumsum()
    unconstrained = lf.generalized_lasso(None, y, lf.chain()).solve(lam=0.01).coef
    zero_sum = LinearConstraint(np.ones((1, len(y))), 0, 0)
    fit = lf.generalized_lasso(None, y, lf.chain(), constraints=zero_sum).solve(lam=0.01, solver="native")
    np.testing.assert_allclose(fit.coef, unconstrained - unconstrained.mean(), atol=1e-9)


def test_lam_max_of_a_nonnegative_lasso_ignores_negative_correlations():
    X, y = make_data("wide")
    correlations = X.T @ (y - y.mean()) / len(y)
    signs = -np.sign(correlations[np.abs(correlations).argmax()])
    model = lf.lasso(signs * X, y, constraints=Bounds(0, np.inf))
    assert model.lam_max() == pytest.approx((signs * correlations).max(), rel=1e-12)


def test_minimum_radius_fixes_the_coefficients_at_their_bounds():
    model = lf.lasso(*make_data("wide"), constraints=Bounds(0.25, 1))
    fit = model.solve(radius=150 * 0.25, solver="native")
    assert fit.solver == "working set"
    assert (fit.coef == 0.25).all()
    with pytest.raises(lf.InputError, match="least feasible radius"):
        model.solve(radius=37, solver="native")


@pytest.mark.parametrize("A", [np.eye(1, 150), np.ones((1, 150))])
def test_infeasible_constraints_raise_input_error(A):
    constraints = [LinearConstraint(A, lb=2), LinearConstraint(A, ub=1)]
    with pytest.raises(lf.InputError, match="infeasible"):
        lf.lasso(*make_data("wide"), constraints=constraints).solve(lam=0.1, solver="native")


def test_refinement_activates_many_constraints_in_one_round():
    X, y = make_data("tall")
    problem = lf.ols(X, y, intercept=False, constraints=Bounds(0, np.inf)).canonical.problem
    hyperparameters = active_set.Hyperparameters((), ())
    faces = []
    with pytest.MonkeyPatch.context() as patch:
        minimize = active_set.Face.minimize_objective
        patch.setattr(active_set.Face, "minimize_objective", lambda *args: faces.append(1) or minimize(*args))
        face = active_set.refine_candidate(problem, hyperparameters, active_set.Candidate(np.ones(140), []))
    expected = nnls(X, y)[0]
    np.testing.assert_allclose(face.iterate.coef, expected, atol=1e-10)
    assert len(faces) < np.count_nonzero(expected == 0) / 2
