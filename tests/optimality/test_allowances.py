"""Inputs on which a rounding allowance could exceed the quantity that it guards."""

from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, pairwise

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import null_space

import l1forms as lf
from l1forms.linalg.operators.selection import IdentityOperator
from l1forms.linalg.operators.sparse import SparseOperator
from l1forms.modeling.terms import Term
from l1forms.optimality import pipeline
from l1forms.optimality.certificate import compute_certificate
from l1forms.optimality.face import Face
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.penalties import Penalty, StructuredPenalty
from l1forms.problem.problem import Hyperparameters, Iterate

CHAIN_RESPONSE = [8, 6, 0, 3, 2, 0]


def make_signal(point_count, seed=0):
    """Return multiples of 1/256, so that adding an integer is exact."""
    x = np.linspace(-1, 1, point_count)
    noise = np.random.default_rng(seed).normal(size=point_count)
    return np.round(256 * (np.cos(5 * x) + np.abs(x - 0.3) + noise / 4)) / 256


def make_weighted_chain(large_weight):
    weights = [8.1, large_weight, 0.5, large_weight, large_weight]
    return lf.Model(None, CHAIN_RESPONSE, lf.L1(lf.chain(), weights=weights))


def compute_max_dual(residual, degree):
    """Return max |u| for D'u = residual / n, by exact cumulative sums."""
    x = np.arange(len(residual))
    sums = map(Fraction, residual - np.polynomial.Legendre.fit(x, residual, degree)(x))
    for _ in range(degree + 1):
        sums = accumulate(sums)
    return float(max(map(abs, sums))) / len(residual)


def interpolate_chain_gaps(coef, observed_indices, weights):
    """Return `coef` with each gap's jump shared equally by the lightest edges across that gap."""
    expected = coef.copy()
    expected[: observed_indices[0]] = coef[observed_indices[0]]
    expected[observed_indices[-1] :] = coef[observed_indices[-1]]
    for start, stop in pairwise(observed_indices):
        is_lightest = weights[start:stop] == weights[start:stop].min()
        expected[start + 1 : stop + 1] = (
            coef[start] + (coef[stop] - coef[start]) * is_lightest.cumsum() / is_lightest.sum()
        )
    return expected


def certify_face_minimizer(problem, hyperparameters, signs):
    """Return the certificate of the minimizer with these signs, with duals that cancel its gradient."""
    iterate = Iterate(
        problem.quadratic.y, [hyperparameters.lam[0]], [signs == 0], [signs], [np.zeros(len(signs))]
    )
    while not (face := Face(problem, hyperparameters, iterate)).minimize_objective():
        pass
    iterate.duals = face.stacked_operator.solve_duals(
        -problem.add_adjoints(iterate.compute_scaled_subgradients(), face.loss_gradient)
    )
    return compute_certificate(problem, hyperparameters, iterate, face.basis)


@pytest.mark.parametrize("large_weight", [1e4, 1e16, 1e30, np.inf])
@pytest.mark.parametrize("solver", ["auto", "native", "osqp"])
def test_a_large_weight_on_a_zero_row_changes_nothing(large_weight, solver):
    model = make_weighted_chain(large_weight)
    fit = model.solve(lam=0.1, solver=solver)
    # The first row is zero too, so two runs remain: their means move by 6 * 0.1 * 0.5 / 3.
    assert_allclose(fit.coef, np.repeat([14 / 3 - 0.1, 5 / 3 + 0.1], 3), rtol=1e-13)
    assert fit.terms[0].zero.tolist() == [True, True, False, True, True]
    assert model.solve(radius=fit.norm, solver=solver).lam == pytest.approx(0.1, rel=1e-10)
    assert model.lam_max() == pytest.approx(1.5, rel=1e-12)


def test_the_certificate_rejects_a_wrong_face_beside_large_weights():
    model = make_weighted_chain(1e16)
    hyperparameters = model.canonical.to_canonical(Hyperparameters((0.1,), (None,)))
    problem = model.canonical.problem
    assert certify_face_minimizer(problem, hyperparameters, np.array([0, 0, -1.0, 0, 0])).ok
    assert not certify_face_minimizer(problem, hyperparameters, np.zeros(5)).ok


@pytest.mark.parametrize(
    "term",
    [
        lf.L1(weights=[1, np.inf, 1]),
        lf.SquaredL2(weights={1: np.inf}),
        lf.GroupL2([[0, 2], [1]], weights=[1, np.inf]),
    ],
)
def test_an_infinite_weight_is_a_constraint_at_lam_zero(term):
    fit = lf.Model(None, [1.0, 2.0, 3.0], term).solve(lam=0)
    assert fit.coef.tolist() == [1, 0, 3]


@pytest.mark.parametrize("weight", [-np.inf, np.nan])
def test_other_non_finite_weights_are_rejected(weight):
    with pytest.raises(lf.InputError, match="weights"):
        lf.L1(weights=[1, weight])


@pytest.mark.parametrize("seed", range(12))
def test_lam_max_is_the_threshold_for_weights_over_25_decades(seed):
    rng = np.random.default_rng(seed)
    term = lf.L1(lf.all_pairs(), weights=10 ** rng.uniform(-12, 13, 21))
    model = lf.Model(None, rng.normal(size=7), term)
    assert model.solve(lam=1.0001 * model.lam_max()).norm == 0
    assert model.solve(lam=0.9999 * model.lam_max()).norm > 0


@pytest.mark.parametrize(("point_count", "degree"), [(50_000, 3), (4_000, 5)])
def test_a_long_trend_has_a_knot_below_lam_max(point_count, degree):
    y = make_signal(point_count)
    model = lf.generalized_lasso(None, y, lf.trend(degree=degree))
    assert model.lam_max() == pytest.approx(compute_max_dual(y, degree), rel=1e-9)
    fit = model.solve(lam=0.9 * model.lam_max())
    assert fit.norm > 0
    assert compute_max_dual(y - fit.fitted, degree) == pytest.approx(fit.lam, rel=1e-8)


@pytest.mark.parametrize("cyclic", [False, True])
def test_the_certificate_rejects_the_polynomial_below_lam_max(cyclic):
    model = lf.generalized_lasso(None, make_signal(50_000), lf.trend(degree=3, cyclic=cyclic))
    problem, lam_max = model.canonical.problem, model.lam_max()
    no_knots = np.zeros(problem.penalties[0].operator.shape[0])
    for fraction in 0.9, 0.99999, 1.00001:
        hyperparameters = model.canonical.to_canonical(Hyperparameters((fraction * lam_max,), (None,)))
        assert certify_face_minimizer(problem, hyperparameters, no_knots).ok == (fraction > 1)


def test_the_certificate_rejects_a_knot_that_is_off_by_two_rows():
    model = lf.generalized_lasso(None, make_signal(20_000), lf.trend(degree=3))
    solution = model.solve(lam=0.9 * model.lam_max()).solution
    moved_signs = np.roll(solution.iterate.subgradients[0], 2)
    assert not certify_face_minimizer(solution.problem, solution.hyperparameters, moved_signs).ok


def test_the_certificate_rejects_the_polynomial_for_an_unstructured_matrix():
    model = lf.generalized_lasso(None, make_signal(280), lf.trend(degree=5))
    problem = model.canonical.problem
    (penalty,) = problem.penalties
    problem = replace(problem, penalties=(penalty.with_operator(SparseOperator(penalty.operator.matrix)),))
    hyperparameters = model.canonical.to_canonical(Hyperparameters((0.999 * model.lam_max(),), (None,)))
    assert not certify_face_minimizer(problem, hyperparameters, np.zeros(274)).ok


def test_the_certificate_rejects_an_exceeded_radius_beside_a_large_mean():
    y = make_signal(30_000)
    model = lf.generalized_lasso(None, y, lf.trend(degree=3))
    fit = model.solve(lam=0.3 * model.lam_max())
    problem = replace(fit.solution.problem, quadratic=SignalModel(y + 300))
    iterate = replace(fit.solution.iterate, coef=fit.coef + 300)
    basis = problem.stack_active_rows(iterate.active_masks).basis
    assert compute_certificate(problem, Hyperparameters((None,), (fit.norm,)), iterate, basis).ok
    for radius in fit.norm / 6, fit.norm * (1 - 1e-5):
        assert not compute_certificate(problem, Hyperparameters((None,), (radius,)), iterate, basis).ok


@pytest.mark.parametrize("degree", [0, 1, 3])
@pytest.mark.parametrize("constant", [300, 2**40])
def test_a_null_space_part_only_shifts_the_fit(degree, constant):
    y = make_signal(5_000)
    shift = constant + 16.0 * np.arange(len(y)) * (degree > 0)
    model, shifted = (lf.generalized_lasso(None, y + c, lf.trend(degree=degree)) for c in (0, shift))
    expected = model.solve(lam=0.05 * model.lam_max())
    rounding_error = 1e-8 + 4 * np.spacing(float(constant))
    for fit in shifted.solve(lam=expected.lam), shifted.solve(radius=expected.norm):
        assert_allclose([fit.lam, fit.norm, fit.df], [expected.lam, expected.norm, expected.df], rtol=1e-7)
        for values in fit.coef, fit.fitted, fit.predict(np.arange(len(y))), fit.coef_ranges()[:, 0]:
            assert_allclose(values - shift, expected.coef, rtol=0, atol=rounding_error)


def test_every_interface_restores_the_null_space_part():
    y = make_signal(40)
    model, shifted = (lf.generalized_lasso(None, y + c, lf.chain()) for c in (0, 4096))
    assert_allclose(shifted.path().coef - 4096, model.path().coef, atol=1e-11)
    assert_allclose(
        lf.cross_validate(shifted, grid=4).error, lf.cross_validate(model, grid=4).error, rtol=1e-9
    )
    fit = shifted.solve(lam=0.01)
    assert_allclose(fit.merged()["coef"], np.array(model.solve(lam=0.01).merged()["coef"]) + 4096)
    assert_allclose(fit.refit().coef - 4096, model.solve(lam=0.01).refit().coef, atol=1e-11)
    form = shifted.penalized(0.01)
    form.problem.solve("CLARABEL")
    assert_allclose(form.coef.value, fit.coef, rtol=0, atol=1e-3)
    assert lf.verify(shifted).ok
    assert lf.audit(None, y + 4096, fit.coef, lam=0.01, terms=lf.L1(lf.chain())).ok


class MaxNormExpression:
    def build_expression(self, v):
        return cp.norm(v, "inf")

    def compute_value(self, v):
        return float(np.abs(v).max())


def make_max_norm_model(base):
    class MaxNorm(MaxNormExpression, base):
        pass

    class MaxNormTerm(Term):
        def bind(self, columns):
            return MaxNorm(IdentityOperator(columns.count))

    return lf.Model(None, [1.0, 2.0], MaxNormTerm(), loss="rss/2")


def test_a_new_penalty_is_solved_from_its_own_expression():
    assert_allclose(make_max_norm_model(Penalty).solve(lam=0.5).coef, [1.0, 1.5], rtol=1e-12)


def test_a_new_structured_penalty_inherits_no_geometry():
    with pytest.raises(TypeError, match="abstract"):
        make_max_norm_model(StructuredPenalty)


def test_a_solve_error_lists_each_solver(monkeypatch):
    def raise_solve_error(*arguments):
        raise lf.SolveError("Planted failure.")

    monkeypatch.setattr("l1forms.optimality.pipeline.refine_and_certify", raise_solve_error)
    with pytest.raises(
        lf.SolveError, match=r"(?s)direct: Planted.*interior point: Planted.*clarabel: Planted"
    ):
        lf.generalized_lasso(None, make_signal(3_000), lf.chain()).solve(lam=0.01)


def test_infinite_weights_on_a_long_trend_exclude_those_knots():
    y = make_signal(6_000)
    weights = np.where(np.arange(len(y) - 4) % 7, np.inf, 1.0)
    model = lf.Model(None, y, lf.L1(lf.trend(degree=3), weights=weights))
    finite = lf.Model(None, y, lf.L1(lf.trend(degree=3), weights=np.minimum(weights, 1e9)))
    assert model.lam_max() == pytest.approx(finite.lam_max(), rel=1e-9)
    fit = model.solve(lam=1e-3 * model.lam_max())
    assert fit.terms[0].zero[np.isinf(weights)].all()
    assert_allclose(fit.coef, finite.solve(lam=fit.lam).coef, atol=1e-9)
    assert model.solve(radius=fit.norm).lam == pytest.approx(fit.lam, rel=1e-8)


def test_an_infinite_weight_fuses_each_folds_own_standardized_coefficients():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 4)) * [1, 10, 0.1, 5], rng.normal(size=30)
    errors = [
        lf.cross_validate(
            lf.Model(X, y, lf.L1(lf.chain(), weights=[1, w, 1]), standardize=True), grid=[0.01]
        ).error
        for w in (np.inf, 1e6)
    ]
    assert_allclose(*errors, rtol=1e-10)


@pytest.mark.parametrize("lam", [0, 1e-17, 1e-13, 1e-2])
@pytest.mark.parametrize("seed", range(6))
def test_gaps_follow_the_lightest_edges_at_any_lam(seed, lam):
    rng = np.random.default_rng(seed)
    weights = 10 ** rng.uniform(-9, 16, 11)
    is_observed = np.arange(12) % 4 < 2
    model = lf.Model(None, rng.normal(size=12), lf.L1(lf.chain(), weights=weights), sample_weight=is_observed)
    coef = model.solve(lam=lam).coef
    assert_allclose(coef, interpolate_chain_gaps(coef, np.flatnonzero(is_observed), weights), atol=1e-9)


def test_radius_max_shifts_a_factor_to_its_heaviest_level():
    levels = {"first": list("abcabcabc"), "second": list("uuuvvvwww")}
    y = np.tile([0.0, 1, 5], 3) + np.repeat([0.0, 10, 30], 3)
    model = lf.Model(levels, y, lf.L1(weights=[1, 1, 1e24, 1e12, 1, 1]))
    assert_allclose(model.solve(lam=0).coef, [-5, -4, 0, 0, 10, 30], atol=1e-9)
    assert model.radius_max() == pytest.approx(49)


@pytest.mark.parametrize("degree", [0, 3])
def test_infinite_weights_in_a_squared_trend_are_constraints(degree):
    y = make_signal(60)
    D = np.diff(np.eye(60), degree + 1, axis=0)
    is_fixed = np.arange(len(D)) % 3 == 0
    model = lf.Model(
        None, y, lf.SquaredL2(lf.trend(degree=degree), weights=np.where(is_fixed, np.inf, 1)), loss="rss"
    )
    N = null_space(D[is_fixed])
    for lam in 0, 1000:
        hat_matrix = N @ np.linalg.solve(N.T @ (np.eye(60) + lam * D.T @ D) @ N, N.T)
        fit = model.solve(lam=lam)
        assert_allclose(fit.coef, hat_matrix @ y, atol=1e-9)
        assert fit.df == pytest.approx(np.trace(hat_matrix), rel=1e-7)
    assert model.solve(radius=fit.norm).lam == pytest.approx(1000, rel=1e-8)


def test_a_radius_at_the_threshold_falls_back_on_the_unpenalized_fit(monkeypatch):
    model = lf.lasso(None, [4.0, -2.0])
    refine_and_certify = pipeline.refine_and_certify

    def fail_unless_converged(problem, hyperparameters, candidate, solver_name):
        if hyperparameters.radius[0] and not candidate.is_converged:
            raise lf.SolveError("Planted failure.")
        return refine_and_certify(problem, hyperparameters, candidate, solver_name)

    monkeypatch.setattr(pipeline, "refine_and_certify", fail_unless_converged)
    assert model.solve(radius=6, solver="clarabel").coef.tolist() == [4, -2]
    with pytest.raises(lf.SolveError, match="Planted"):
        model.solve(radius=5, solver="clarabel")


def test_lam_max_of_a_term_ignores_another_with_lam_zero():
    y = make_signal(3_000)
    terms = [lf.L1(lf.chain()), lf.L1(lf.trend())]
    for term_index, term in enumerate(terms):
        expected = lf.Model(None, y, term).lam_max()
        assert lf.Model(None, y, terms).lam_max(term_index) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("solver", ["clarabel", "native"])
@pytest.mark.parametrize("difference", [1e-7, 1e-8, 1e-9])
@pytest.mark.parametrize("term", [lf.L1(), lf.SquaredL2()], ids=["lasso", "ridge"])
def test_a_tiny_multiplier_between_nearly_equal_columns_is_not_rounded_to_zero(term, difference, solver):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 5))
    X[:, 1] = X[:, 0] + difference * rng.normal(size=40)
    model = lf.Model(X, X[:, 2] + rng.normal(size=40), term)
    constrained = model.solve(radius=model.radius_max() / 2, solver=solver)
    assert constrained.lam > 0
    assert model.solve(lam=constrained.lam).norm == pytest.approx(constrained.norm, rel=1e-5)
