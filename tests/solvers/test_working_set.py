"""The working-set solver, compared with CVXPY before any refinement."""

import signal
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.signal import lfilter

import l1forms as lf
from l1forms.optimality import pipeline
from l1forms.solvers.registry import WORKING_SET
from l1forms.solvers.working_set import solver as working_set
from l1forms.solvers.working_set.newton import NewtonSystem
from l1forms.solvers.working_set.subproblem import WorkingSetSubproblem

SHAPES = {"small": (30, 12), "wide": (24, 150), "tall": (320, 140), "sparse": (60, 150)}


def make_data(shape, seed=0):
    rng = np.random.default_rng(seed)
    n, p = SHAPES[shape]
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1)) + rng.integers(0, 4, p)
    if shape == "sparse":
        X *= rng.random((n, p)) < 0.1
    y = X[:, :8] @ rng.normal(size=8) + rng.normal(size=n)
    return sp.csr_array(X) if shape == "sparse" else X, y


def make_terms(kind, p):
    group_labels = np.arange(p) // 3
    return {
        "lasso": lambda: [lf.L1()],
        "unpenalized columns": lambda: [lf.L1(weights=np.r_[0, 0, np.linspace(0.5, 2, p - 2)])],
        "groups": lambda: [lf.GroupL2(group_labels)],
        "scattered groups": lambda: [lf.GroupL2([[1, 7, 3], [2], *np.arange(8, p).reshape(-1, 2).tolist()])],
        "elastic net": lambda: [lf.L1(), lf.SquaredL2()],
        "constrained ridge with L1": lambda: [lf.SquaredL2(), lf.L1()],
        "sparse groups": lambda: [lf.GroupL2(group_labels), lf.L1()],
    }[kind]()


def solve_unrefined(model, warm_start=None, **parameters):
    canonical = model.canonical
    hyperparameters = canonical.to_canonical(
        canonical.validate_parameters(parameters.get("lam"), parameters.get("radius"))
    )
    assert WORKING_SET.accepts_problem(canonical.problem, hyperparameters)
    return working_set.solve(canonical.problem, hyperparameters, warm_start)


def assert_matches_clarabel(model, warm_start=None, **parameters):
    """Check the candidate against the fitted values and multipliers of the certified Clarabel fit."""
    candidate = solve_unrefined(model, warm_start, **parameters)
    fit = model.solve(solver="clarabel", **parameters)
    quadratic = model.canonical.problem.quadratic
    error = quadratic.design.sqrt_weights * quadratic.compute_fitted(candidate.coef - fit.coef)
    assert np.linalg.norm(error) <= 1e-9 * quadratic.y_norm
    for k, (penalty, term) in enumerate(zip(model.canonical.problem.penalties, fit.terms)):
        if term.lam > 0:
            assert penalty.compute_value(penalty.operator.matvec(candidate.coef)) == pytest.approx(
                term.norm, rel=1e-8
            )
        if term.radius > 0:
            assert candidate.lam[k] * model.canonical.loss_unit == pytest.approx(
                term.lam, rel=1e-7, abs=1e-14
            )
    return fit


KINDS = [
    "lasso",
    "unpenalized columns",
    "groups",
    "scattered groups",
    "elastic net",
    "constrained ridge with L1",
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", [*KINDS, "sparse groups"])
def test_both_forms_agree_with_cvxpy(shape, kind):
    X, y = make_data(shape)
    model = lf.Model(X, y, make_terms(kind, X.shape[1]))
    count = len(model.terms)
    fit = assert_matches_clarabel(model, lam=[0.03] * count)
    assert_matches_clarabel(model, lam=[None, 0.03][:count], radius=[fit.terms[0].norm, None][:count])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("intercept", [True, False])
def test_row_weights(shape, intercept):
    X, y = make_data(shape, 1)
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    model = lf.lasso(X, y, sample_weight=weights, intercept=intercept)
    fit = assert_matches_clarabel(model, lam=0.02)
    assert_matches_clarabel(model, radius=fit.norm)


def test_direct_cvxpy_formulation_finds_the_same_objective():
    X, y = make_data("wide")
    b = cp.Variable(X.shape[1])
    b0 = cp.Variable()
    bound = cp.norm1(b) <= 3
    minimum = cp.Problem(cp.Minimize(cp.sum_squares(y - b0 - X @ b) / (2 * len(y))), [bound]).solve(
        "CLARABEL"
    )
    fit = lf.lasso(X, y).solve(radius=3, solver="native")
    assert fit.solver == "working set"
    assert fit.loss == pytest.approx(minimum, rel=1e-6)
    assert fit.lam == pytest.approx(bound.dual_value, rel=1e-4)


@pytest.mark.parametrize("shape", ["small", "wide"])
def test_two_radii(shape):
    X, y = make_data(shape)
    model = lf.Model(X, y, make_terms("sparse groups", X.shape[1]))
    assert_matches_clarabel(model, radius=[term.norm for term in model.solve(lam=[0.05, 0.05]).terms])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("parameters", [{"radius": 0}, {"lam": 1e3}, {"radius": 1e-9}])
def test_solution_near_lam_max(shape, parameters):
    assert_matches_clarabel(lf.lasso(*make_data(shape)), **parameters)


@pytest.mark.parametrize("shape", ["small", "wide", "tall"])
@pytest.mark.parametrize("parameters", [{"radius": 1e3}, {"lam": 0}])
def test_solution_at_lam_zero(shape, parameters):
    assert_matches_clarabel(lf.lasso(*make_data(shape)), **parameters)


@pytest.mark.parametrize("shape", ["small", "wide", "tall"])
@pytest.mark.parametrize("parameters", [{"radius": 2.0}, {"lam": 0.05}])
def test_duplicate_columns_get_equal_coefficients(shape, parameters):
    X, y = make_data(shape)
    X[:, -4:] = X[:, :4]
    X[:, 6] = 7.0
    model = lf.lasso(X, y)
    assert_matches_clarabel(model, **parameters)
    coef = model.solve(solver="native", **parameters).coef
    assert coef[:4].any() and coef[6] == 0
    np.testing.assert_allclose(coef[-4:], coef[:4], atol=1e-10)


@pytest.mark.parametrize("p", [6, 140])
def test_ties_enter_together(p):
    y = np.r_[3.0, -3, 3, 1, 1, np.zeros(p - 5)]
    model = lf.lasso(np.eye(p), y, intercept=False, loss="rss/2")
    for parameters in {"lam": 1.0}, {"radius": 6.0}:  # a knot, at which two more are about to enter
        fit = model.solve(solver="native", **parameters)
        np.testing.assert_allclose(fit.coef, np.r_[2, -2, 2, np.zeros(p - 3)], rtol=1e-14)
        assert fit.lam == pytest.approx(1, rel=1e-13)


@pytest.mark.parametrize("x_unit, y_unit", [(1e6, 1e-6), (1e-6, 1e6), (1e-40, 1e-40)])
@pytest.mark.parametrize("kind", ["lasso", "groups"])
def test_solution_is_scale_equivariant(x_unit, y_unit, kind):
    X, y = make_data("wide")
    unscaled = solve_unrefined(lf.Model(X, y, make_terms(kind, 150)), radius=4.0)
    scaled = solve_unrefined(
        lf.Model(X * x_unit, y * y_unit, make_terms(kind, 150)), radius=4 * y_unit / x_unit
    )
    np.testing.assert_allclose(scaled.coef * x_unit / y_unit, unscaled.coef, atol=1e-10)


@pytest.mark.parametrize("degree", [5, 7, 9])
def test_ill_conditioned_columns_are_solved_accurately(degree):
    x = np.linspace(0, 1, 40)
    model = lf.lasso(x[:, None] ** np.arange(1, degree + 1), np.sin(9 * x))
    radius = 0.9 * model.radius_max()
    native_fit, clarabel_fit = (
        model.solve(radius=radius, solver=solver) for solver in ("native", "clarabel")
    )
    np.testing.assert_allclose(native_fit.coef, clarabel_fit.coef, rtol=0, atol=1e-7 * radius)
    assert native_fit.lam == pytest.approx(clarabel_fit.lam, rel=1e-5)


def matches_refined_solution(model, **parameters):
    canonical = model.canonical
    candidate = solve_unrefined(model, **parameters)
    hyperparameters = canonical.to_canonical(
        canonical.validate_parameters(parameters.get("lam"), parameters.get("radius"))
    )
    refined = pipeline.refine_and_certify(
        canonical.problem, hyperparameters, candidate._replace(is_converged=False), ""
    ).iterate.coef
    return np.abs(refined - candidate.coef).max() <= 1e-7 * np.abs(refined).max()


@pytest.mark.parametrize("seed", range(3))
def test_descent_converges_on_groups_of_nearly_equal_columns(seed):
    rng = np.random.default_rng(seed)
    X = lfilter([0.14], [1, -0.99], rng.normal(size=(60, 600)))
    model = lf.group_lasso(X, X[:, ::50].sum(axis=1) + rng.normal(size=60), np.arange(600) // 10)
    assert matches_refined_solution(model, lam=1e-3 * model.lam_max())


@pytest.mark.parametrize("kind", ["lasso", "groups"])
def test_a_wide_fit_far_below_lam_max(kind):
    model = lf.Model(*make_data("wide"), make_terms(kind, 150))
    assert matches_refined_solution(model, lam=1e-7 * model.lam_max())


@pytest.mark.parametrize("shape", SHAPES)
def test_a_warm_start_from_either_side(shape):
    model = lf.lasso(*make_data(shape))
    warm_start = solve_unrefined(model, lam=0.05)
    original_coef = warm_start.coef.copy()
    for parameters in {"lam": 0.02}, {"lam": 0.5}, {"radius": 1.0}:
        assert_matches_clarabel(model, warm_start, **parameters)
    assert np.array_equal(warm_start.coef, original_coef)


@pytest.mark.parametrize("kind", ["groups", "elastic net", "sparse groups"])
def test_cholesky_woodbury_and_iterative_solvers_agree(kind):
    X, y = make_data("wide")
    problem = lf.Model(X, y, make_terms(kind, 150)).canonical.problem
    order, starts, term_weights = working_set.build_column_blocks(problem.penalties, 150)
    rng = np.random.default_rng(0)
    subproblem = WorkingSetSubproblem(problem.quadratic, None)
    subproblem.set_columns(
        order,
        starts,
        term_weights,
        rng.normal(size=150) * (np.arange(150) < 45),
        np.zeros(150),
        is_temporary=False,
    )
    system = NewtonSystem(subproblem, term_weights.sum(axis=0))
    v = rng.normal(size=45)
    expected = system._build_cholesky_solver()(v)
    for solve in system._build_woodbury_solver(), system._build_iterative_solver():
        np.testing.assert_allclose(solve(v), expected, atol=1e-6 * np.abs(expected).max())


def test_overlapping_groups_and_other_matrices_are_declined():
    X, y = make_data("small")
    for model in lf.Model(X, y, lf.GroupL2([[0, 1], [1, 2]])), lf.generalized_lasso(X, y, np.ones((1, 12))):
        canonical = model.canonical
        assert not WORKING_SET.accepts_problem(canonical.problem, canonical.validate_parameters(1.0, None))


def test_threads_share_a_model():
    X, y = make_data("tall")
    lams = np.tile(np.geomspace(0.3, 0.003, 6), 3)
    expected = [lf.lasso(X, y).solve(lam=lam, solver="native").coef for lam in lams]
    model = lf.lasso(X, y)
    with ThreadPoolExecutor(4) as pool:
        candidate = list(pool.map(lambda lam: model.solve(lam=lam, solver="native").coef, lams))
    np.testing.assert_allclose(candidate, expected, atol=1e-12)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_ctrl_c_stops_a_long_solve_and_leaves_the_model_usable():
    rng = np.random.default_rng(0)
    model = lf.lasso(rng.normal(size=(700, 3000)), rng.normal(size=700))
    expected = model.solve(lam=0.05, solver="native").coef
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            model.solve(lam=1e-7)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    np.testing.assert_allclose(model.solve(lam=0.05, solver="native").coef, expected, atol=1e-12)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, sp.csc_array])
@pytest.mark.parametrize("weights", [None, np.arange(320) % 3])
@pytest.mark.parametrize("is_temporary", [False, True])
def test_every_layout_represents_the_centered_loss(layout, weights, is_temporary):
    X, y = make_data("tall")
    quadratic = lf.lasso(layout(X), y, sample_weight=weights).canonical.problem.quadratic
    rng = np.random.default_rng(0)
    subproblem = WorkingSetSubproblem(quadratic, None)
    columns = rng.permutation(140)[:45]
    starts = np.array([0, 3, 4, 45])
    coef = np.isin(np.arange(140), columns) * rng.normal(size=140)
    step = rng.normal(size=45)
    subproblem.set_columns(
        columns,
        starts,
        np.zeros((1, 3, 45)),
        coef,
        -quadratic.compute_gradient(coef)[columns],
        is_temporary=is_temporary,
    )
    gram = quadratic.gram[np.ix_(columns, columns)]
    np.testing.assert_allclose(
        subproblem.compute_correlations(subproblem.compute_state_change(step)), gram @ step, atol=1e-9
    )
    np.testing.assert_allclose(
        subproblem.compute_correlations(subproblem.state),
        -quadratic.compute_gradient(coef)[columns],
        atol=1e-9,
    )
    np.testing.assert_allclose(
        subproblem.compute_all_correlations(coef), -quadratic.compute_gradient(coef), atol=1e-9
    )
    if not (is_temporary and layout is sp.csc_array):
        np.testing.assert_allclose(subproblem.group_grams[:3], gram[:3, :3], atol=1e-9)
    assert not subproblem.group_grams[3:].any()


def test_next_working_set_has_the_gram_matrices_of_its_own_groups():
    X, y = make_data("tall")
    quadratic = lf.lasso(X, y).canonical.problem.quadratic
    subproblem = WorkingSetSubproblem(quadratic, None)
    groups = np.arange(140).reshape(20, 7)
    for group_indices in [4, 9], [2, 9, 11, 4]:
        columns = groups[group_indices].ravel()
        starts = np.arange(0, len(columns) + 1, 7)
        zero = np.zeros(140)
        weights = np.zeros((1, 3, len(columns)))
        subproblem.set_columns(columns, starts, weights, zero, zero[columns], is_temporary=True)
        blocks = X[:, groups[group_indices]].transpose(1, 2, 0)
        blocks = blocks - blocks.mean(axis=2, keepdims=True)
        np.testing.assert_allclose(subproblem.group_grams, np.vstack(blocks @ blocks.mT), atol=1e-9)


def test_small_and_large_groups_of_correlated_columns_together():
    X, y = make_data("tall")
    model = lf.group_lasso(X, y, np.repeat(np.arange(6), [3, 1, 32, 33, 61, 10]))
    assert_matches_clarabel(model, radius=assert_matches_clarabel(model, lam=0.01).norm)


def test_reverted_step_does_not_end_the_descent():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 40)) + 5 * rng.normal(size=(30, 1))
    quadratic = lf.lasso(np.tile(X, 4), X[:, 0]).canonical.problem.quadratic
    subproblem = WorkingSetSubproblem(quadratic, None)
    zero = np.zeros(160)
    term_weights = np.array([[0.0], [0.0], [1.0]]).repeat(40, axis=1)[None]
    subproblem.set_columns(
        np.arange(40),
        np.array([0, 40]),
        term_weights,
        zero,
        -quadratic.compute_gradient(zero)[:40],
        is_temporary=True,
    )
    subproblem.run_descent(term_weights[0], tolerance=1e6)
    assert subproblem.coef.any()
