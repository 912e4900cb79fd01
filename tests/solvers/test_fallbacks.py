"""The branches that the solvers take on degenerate inputs, at size limits and after a numerical failure."""

import numpy as np
import pytest
import scipy.sparse as sp

import l1forms as lf
from l1forms.optimality.pipeline import refine_and_certify
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.problem import Hyperparameters
from l1forms.solvers import augmented_lagrangian, normal_equations
from l1forms.solvers.interior_point import kkt, mehrotra, trend_filter
from l1forms.solvers.interior_point import solver as interior_point
from l1forms.solvers.total_variation import solver as total_variation
from l1forms.solvers.weight_capping import cap_row_weights
from l1forms.solvers.working_set import newton, subproblem
from l1forms.solvers.working_set import solver as working_set


def make_data(n, p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X[:, : p // 3].sum(axis=1) + rng.normal(size=n)


def make_signal(n):
    return np.random.default_rng(0).normal(size=n).cumsum()


def canonicalize_model(model, lam=None, radius=None):
    canonical = model.canonical
    return canonical.problem, canonical.to_canonical(canonical.validate_parameters(lam, radius))


def assert_matches_clarabel(solver, model, *, atol=1e-6, warm_start=None, **parameters):
    candidate = solver.solve(*canonicalize_model(model, **parameters), warm_start)
    np.testing.assert_allclose(candidate.coef, model.solve(solver="clarabel", **parameters).coef, atol=atol)


def patch_to_fail(monkeypatch, module, name, failure_count=np.inf):
    """Make the first `failure_count` calls of a factorization return None, and return the list of calls."""
    factorize = getattr(module, name)
    calls = []

    def factorize_or_fail(*args, **options):
        calls.append(args)
        return None if len(calls) <= failure_count else factorize(*args, **options)

    monkeypatch.setattr(module, name, factorize_or_fail)
    return calls


@pytest.mark.parametrize("solver", [augmented_lagrangian, interior_point])
def test_constant_response_gives_zero_coefficients(solver):
    model = lf.generalized_lasso(make_data(20, 30)[0], np.full(20, 2.0), lf.chain())
    assert not solver.solve(*canonicalize_model(model, lam=0.1)).coef.any()


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_augmented_lagrangian_raises_when_its_budget_is_exceeded(monkeypatch, layout):
    X, y = make_data(20, 30)
    problem, hyperparameters = canonicalize_model(lf.generalized_lasso(layout(X), y, lf.chain()), lam=1e-3)
    monkeypatch.setattr(augmented_lagrangian, "MAX_TOTAL_NEWTON_STEPS", 0)
    monkeypatch.setattr(augmented_lagrangian, "CG_TOLERANCE", 1e-100)  # uses up the matvec budget
    with pytest.raises(lf.SolveError, match="interior-point"), np.errstate(all="ignore"):
        augmented_lagrangian.solve(problem, hyperparameters)


def test_augmented_lagrangian_recovers_from_a_failed_factorization(monkeypatch):
    calls = patch_to_fail(monkeypatch, augmented_lagrangian, "factorize_cholesky", 2)
    assert_matches_clarabel(
        augmented_lagrangian, lf.generalized_lasso(*make_data(20, 30), lf.chain()), lam=0.5
    )
    assert len(calls) > 2


def test_interior_point_uses_a_low_rank_hessian_for_wide_data(monkeypatch):
    monkeypatch.setattr(interior_point, "MAX_DENSE_HESSIAN_COLUMNS", 0)
    assert_matches_clarabel(
        interior_point, lf.generalized_lasso(*make_data(12, 40), lf.trend()), atol=1e-4, lam=0.5
    )


@pytest.mark.parametrize(
    "term, parameters",
    [
        (lf.SquaredL2(), {"lam": [0.1, 0.2]}),
        (lf.L1(np.eye(12)[:3]), {"lam": [0.1, None], "radius": [None, 0]}),
    ],
)
def test_interior_point_adds_quadratic_terms_to_the_hessian(term, parameters):
    assert_matches_clarabel(
        interior_point, lf.Model(*make_data(40, 12), [lf.L1(lf.chain()), term]), **parameters
    )


def test_interior_point_uses_sparse_normal_equations_for_wide_bands(monkeypatch):
    for name in "MAX_CHOLESKY_BANDWIDTH", "MAX_LU_BANDWIDTH", "MAX_LU_FLOPS":
        monkeypatch.setattr(kkt, name, 0)
    calls = patch_to_fail(monkeypatch, kkt, "factorize_symmetric_sparse", 1)
    assert_matches_clarabel(interior_point, lf.generalized_lasso(None, make_signal(40), lf.trend()), lam=0.05)
    assert len(calls) > 1


def test_interior_point_raises_if_every_diagonal_shift_fails(monkeypatch):
    calls = patch_to_fail(monkeypatch, kkt, "factorize_cholesky")
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        interior_point.solve(
            *canonicalize_model(lf.generalized_lasso(*make_data(40, 12), lf.chain()), lam=0.1)
        )
    assert len(calls) == len(kkt.NORMAL_SHIFTS)


@pytest.mark.parametrize("valid_solve_count", [4, 5], ids=["predictor", "corrector"])
def test_interior_point_keeps_the_last_finite_iterate(valid_solve_count):
    y = make_signal(20)
    H = kkt.Hessian(sp.eye_array(20, format="csr"))
    D = sp.csr_array(np.diff(np.eye(20), axis=0))
    kkt_solver = kkt.build_normal_equations_solver(H, D, 1e-12)
    calls = []

    def factorize_kkt(dual_diagonal):
        def solve_kkt(r, g):
            calls.append(r)
            rhs = r if len(calls) <= valid_solve_count else np.full_like(r, np.nan)
            return kkt_solver.factorize(dual_diagonal)(rhs, g)

        return solve_kkt

    program = mehrotra.L1Program(H, y, y @ y, D, [19], Hyperparameters((1.0,), (None,)))
    solution = mehrotra.solve_program(program, kkt_solver._replace(factorize=factorize_kkt))
    assert len(calls) == valid_solve_count + 1
    assert np.isfinite(solution.coef).all()


def test_stalled_trend_filter_returns_its_best_candidate(monkeypatch):
    problem, hyperparameters = canonicalize_model(
        lf.generalized_lasso(None, make_signal(2000), lf.trend()), lam=0.01
    )
    monkeypatch.setattr(trend_filter, "_add_neighbors", lambda rows, knots: knots)  # adds no violated row
    solutions = []
    solve_on_splines = trend_filter._solve_on_splines

    def solve_from_cold_start(face, problem, hyperparameters, _):
        solutions.append(solve_on_splines(face, problem, hyperparameters, None))
        return solutions[-1]

    monkeypatch.setattr(trend_filter, "_solve_on_splines", solve_from_cold_start)
    candidate = trend_filter.solve(problem, hyperparameters)
    assert len(solutions) == 1 + trend_filter.MAX_STALLED_ROUNDS
    assert np.count_nonzero(~candidate.active_masks[0]) == np.count_nonzero(~solutions[0].active_mask)


def test_normal_equations_reuse_a_warm_multiplier():
    model = lf.ridge(*make_data(40, 12))
    warm_start = normal_equations.solve(*canonicalize_model(model, radius=1.0))
    assert_matches_clarabel(normal_equations, model, atol=1e-10, warm_start=warm_start, radius=1.1)


def test_normal_equations_stop_if_the_constrained_rows_are_zero():
    model = lf.Model(np.eye(3), [1.0, 2.0, 0.0], lf.SquaredL2(np.eye(3)[2:]), intercept=False)
    assert_matches_clarabel(normal_equations, model, radius=1.0)


def test_total_variation_recovers_from_a_warm_start_above_lam_max():
    model = lf.generalized_lasso(None, make_signal(40), lf.chain())
    warm_start = total_variation.solve(*canonicalize_model(model, lam=1e3))
    assert_matches_clarabel(total_variation, model, atol=1e-10, warm_start=warm_start, radius=5.0)


@pytest.mark.parametrize(
    "module, name",
    [(newton, "factorize_cholesky"), (newton, "factorize_capacitance")],
)
def test_working_set_converges_without_a_factorization(monkeypatch, module, name):
    calls = patch_to_fail(monkeypatch, module, name)
    assert_matches_clarabel(working_set, lf.group_lasso(*make_data(24, 150), np.arange(150) // 5), lam=0.01)
    assert calls


def test_working_set_uses_conjugate_gradients_above_the_size_limit(monkeypatch):
    model = lf.group_lasso(*make_data(24, 150), np.arange(150) // 5)
    expected = model.solve(lam=0.01, solver="clarabel").coef
    monkeypatch.setattr(QuadraticModel, "can_factorize", lambda *_: False)
    np.testing.assert_allclose(
        working_set.solve(*canonicalize_model(model, lam=0.01)).coef, expected, atol=1e-6
    )


def test_refinement_finishes_a_stalled_working_set(monkeypatch):
    model = lf.lasso(*make_data(24, 150))
    expected = model.solve(lam=0.01, solver="clarabel").coef
    monkeypatch.setattr(subproblem, "MAX_STALLED_ITERATIONS", 0)
    np.testing.assert_allclose(model.solve(lam=0.01, solver="native").coef, expected, atol=1e-10)


def test_working_set_expands_the_bracket_without_newton_steps(monkeypatch):
    model = lf.ridge(*make_data(40, 12))
    warm_start = working_set.solve(*canonicalize_model(model, lam=1e-4))
    monkeypatch.setattr(newton.NewtonSystem, "compute_lam_change", lambda *_: np.nan)
    assert_matches_clarabel(working_set, model, warm_start=warm_start, radius=0.5)


@pytest.mark.parametrize("large_weight", [1e12, np.inf])
def test_weight_capping_preserves_the_solution_and_round_trips_duals(large_weight):
    weights = np.where(np.arange(39) % 5, 1.0, large_weight)
    model = lf.Model(None, make_signal(40), lf.L1(lf.chain(), weights=weights))
    problem, hyperparameters = canonicalize_model(model, lam=0.01)
    capped = cap_row_weights(problem, hyperparameters, relax_fixed_rows=True)
    assert capped.problem is not problem
    candidate = total_variation.solve(capped.problem, hyperparameters)
    np.testing.assert_allclose(candidate.coef, model.solve(lam=0.01, solver="clarabel").coef, atol=1e-10)
    np.testing.assert_allclose(capped.apply(capped.invert(candidate)).duals, candidate.duals)


def test_constant_image_with_spread_edge_weights_has_a_lam_max_of_zero():
    model = lf.Model(None, np.zeros((3, 4)), lf.L1(lf.grid(), weights=np.geomspace(1e-4, 1e4, 17)))
    assert model.lam_max() == 0
    assert not model.solve(radius=0).coef.any()


def test_refinement_finishes_after_failed_line_searches(monkeypatch):
    model = lf.generalized_lasso(*make_data(20, 30), lf.chain())
    problem, hyperparameters = canonicalize_model(model, lam=0.5)
    monkeypatch.setattr(augmented_lagrangian, "MIN_STEP_LENGTH", 1.0)
    candidate = augmented_lagrangian.solve(problem, hyperparameters)
    assert not candidate.coef.any()
    solution = refine_and_certify(problem, hyperparameters, candidate, "")
    np.testing.assert_allclose(solution.iterate.coef, model.solve(lam=0.5).coef, atol=1e-10)


def test_interior_point_skips_the_augmented_system_for_a_large_dense_hessian():
    p = 400
    D = sp.csr_array(np.diff(np.eye(p), 2, axis=0))
    kkt_solver = kkt.build_augmented_solver(kkt.Hessian(np.eye(p)), D)
    assert kkt_solver.regularization == kkt.NORMAL_REGULARIZATION
    r = make_signal(p)
    x, u = kkt_solver.factorize(np.ones(p - 2))(r, np.zeros(p - 2))
    np.testing.assert_allclose(x + D.T @ u, r, atol=1e-10)
    np.testing.assert_allclose(D @ x, u, atol=1e-10)
