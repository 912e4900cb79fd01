"""The proximal Newton route: agreement with other tools, separation, Huber's ties, and the large paths."""

import pickle
import tracemalloc
from dataclasses import replace
from unittest.mock import Mock

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds, linprog
from scipy.special import expit

import l1forms as lf
from benchmarks.fuzz import glm
from benchmarks.fuzz.outcomes import WrongAnswerError
from l1forms.optimality.newton import compression
from l1forms.optimality.newton.column_subset import ColumnSubset, multiply_columns
from l1forms.optimality.newton.independence import verify_independence
from l1forms.optimality.newton.iteration import NewtonIteration
from l1forms.optimality.newton.objective import SmoothObjective
from l1forms.optimality.newton.quadratic import LocalModel
from l1forms.optimality.newton.violations import measure_violations
from l1forms.optimality.newton.working_set import WorkingSetSearch
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.row_table import RowTable
from l1forms.solvers.working_set.solver import compute_violations
from l1forms.utils.arrays import to_dense

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FAMILIES = {
    "logistic": ("logistic", sm.families.Binomial()),
    "poisson": ("poisson", sm.families.Poisson()),
    "gamma": ("gamma", sm.families.Gamma(sm.families.links.Log())),
    "tweedie": (lf.Tweedie(1.5), sm.families.Tweedie(var_power=1.5)),
}
REGRESSION_SEEDS = [51, 224, 317, 330]


def draw_response(rng, name, eta):
    if name == "logistic":
        return (rng.random(len(eta)) < expit(eta)).astype(float)
    if name == "huber":
        return eta + rng.standard_t(2, len(eta))
    counts = np.exp(eta) if name == "gamma" else rng.poisson(np.exp(eta))
    return counts * (1.0 if name == "poisson" else rng.gamma(3, 1 / 3, len(eta)))


def make_problem(name, n=150, p=6):
    """Return an oracle problem of the lasso, with weights and an offset."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) + 1
    offset = 0.3 * rng.normal(size=n)
    y = draw_response(rng, name, offset + X[:, :3] @ [0.6, -0.5, 0.2])
    terms = [glm.Term("l1", np.eye(p))]
    weights = rng.uniform(0.5, 2, n)
    return glm.Problem(
        name, 1.5, "plain", "", X, y, weights, offset, True, terms, (-np.inf, np.inf), "auto", 0
    )


def make_table(n=20_000, level_counts=(12, 8, 4)):
    rng = np.random.default_rng(0)
    codes = [rng.integers(count, size=n) for count in level_counts]
    frame = pd.DataFrame({f"f{k}": pd.Categorical(values, ordered=True) for k, values in enumerate(codes)})
    offset = np.log(rng.uniform(0.2, 1, n))
    y = rng.poisson(np.exp(offset - 1 + 0.5 * (codes[0] > 5) + 0.1 * codes[1])).astype(float)
    return frame, pd.get_dummies(frame).to_numpy(float), y, offset


def assert_lasso_kkt(X, y, fit, inverse_link):
    """Test the conditions of an unweighted lasso with a canonical link, from the definition."""
    residuals = y - inverse_link(fit.linear_predictor)
    correlations = X.T @ residuals / len(y)
    support = fit.coef != 0
    assert abs(residuals.mean()) < 1e-12
    assert_allclose(correlations[support], fit.lam * np.sign(fit.coef[support]), rtol=1e-9)
    assert np.abs(correlations).max() <= fit.lam * (1 + 1e-9)


@pytest.mark.parametrize("name", glm.LOSSES)
def test_both_forms_agree_with_plain_cvxpy(name):
    problem = make_problem(name)
    model = problem.build_model()
    lam = model.lam_max() / 5
    fit = model.solve(lam=lam)
    coef = cp.Variable(6)
    intercept = cp.Variable()
    loss = problem.build_loss(problem.offset + intercept + problem.X @ coef)
    tolerances = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-11)
    cp.Problem(cp.Minimize(loss + lam * cp.norm1(coef))).solve("CLARABEL", **tolerances)
    assert_allclose([fit.intercept, *fit.coef], [intercept.value, *coef.value], atol=2e-6)
    assert_array_equal(fit.coef == 0, np.abs(coef.value) < 1e-6)
    assert model.solve(radius=fit.norm).lam == pytest.approx(lam, rel=1e-11)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_lasso_agrees_with_glum(name):
    glum = pytest.importorskip("glum")
    problem = make_problem(name)
    family = {"logistic": "binomial", "tweedie": glum.TweedieDistribution(1.5)}.get(name, name)
    estimator = glum.GeneralizedLinearRegressor(family=family, alpha=0.02, l1_ratio=1, gradient_tol=1e-12)
    estimator.fit(problem.X, problem.y, sample_weight=problem.weights, offset=problem.offset)
    fit = problem.build_model().solve(lam=0.02)
    assert_allclose([fit.intercept, *fit.coef], [estimator.intercept_, *estimator.coef_], atol=1e-9)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_refit_and_its_deviance_agree_with_statsmodels(name):
    problem = make_problem(name)
    model = problem.build_model()
    fit = model.solve(lam=model.lam_max() / 3)
    refit = fit.refit()
    support = fit.coef != 0
    X = sm.add_constant(problem.X[:, support])
    reference = sm.GLM(problem.y, X, FAMILIES[name][1], problem.offset, freq_weights=problem.weights)
    expected = reference.fit(tol=1e-13, tol_criterion="params")
    assert 0 < fit.df == support.sum() < 6
    assert_allclose([refit.intercept, *refit.coef[support]], expected.params, atol=1e-10)
    assert not refit.coef[~support].any()
    assert refit.deviance == pytest.approx(expected.deviance, rel=1e-11)
    assert_allclose(refit.fitted, expected.fittedvalues, rtol=1e-9)


def test_predictions_on_both_scales_survive_pickling():
    problem = make_problem("logistic")
    labels = np.where(problem.y == 1, "yes", "no")
    fit = pickle.loads(pickle.dumps(lf.lasso(problem.X, labels, loss="logistic").solve(radius=0.5)))
    eta = fit.intercept + problem.X @ fit.coef
    assert fit.classes == ("no", "yes")
    assert_allclose(fit.predict(problem.X, scale="link"), eta)
    assert_allclose(fit.predict(problem.X), expit(eta))
    assert_allclose(fit.fitted, expit(fit.linear_predictor))
    with pytest.raises(lf.InputError, match="scale is 'log'"):
        fit.predict(problem.X, scale="log")


@pytest.mark.parametrize("n, p", [(150, 6), (12_000, 20)])
def test_the_df_of_ridge_uses_the_hessian_at_the_minimizer(n, p):
    problem = make_problem("poisson", n, p)
    fit = lf.ridge(problem.X, problem.y, loss="poisson").solve(lam=0.5)
    centered = problem.X - np.average(problem.X, 0, fit.fitted)
    eigenvalues = np.linalg.eigvalsh(centered.T * fit.fitted @ centered / n)
    assert fit.df == pytest.approx(np.sum(eigenvalues / (eigenvalues + 1.0)), rel=1e-7)


@pytest.mark.parametrize("shift", [(0.0, 1e-9), (1e-9, 0.0)])
def test_the_certificate_rejects_a_minimizer_of_the_model_alone(shift, monkeypatch):
    """Corrupt every step, in the intercept or in a coefficient, while each model is solved correctly."""
    problem = make_problem("poisson")
    solve_model = NewtonIteration.solve_model

    build_step = LocalModel.build_step

    def solve_and_move(self, model_problem, coef):
        solution = solve_model(self, model_problem, coef)
        return replace(solution, iterate=replace(solution.iterate, coef=solution.coef * (1 + shift[0])))

    def build_wrong_step(self, point, coef):
        step = build_step(self, point, coef)
        return step._replace(center=step.center + shift[1])

    monkeypatch.setattr(NewtonIteration, "solve_model", solve_and_move)
    monkeypatch.setattr(LocalModel, "build_step", build_wrong_step)
    with pytest.raises(lf.SolveError, match="KKT residual"):
        problem.build_model().solve(lam=0.02)


# Separation.

SEPARATED_X = pd.DataFrame({"noise": [0.3, -1, 2, 0.1, 1, -2], "dose": [1.0, 2, 3, 4, 5, 6]})
SEPARATED_Y = [0, 0, 0, 1, 1, 1]


def test_separated_classes_have_no_radius_max_and_every_radius_binds():
    model = lf.lasso(SEPARATED_X, SEPARATED_Y, loss="logistic")
    assert model.radius_max() == np.inf
    for radius in 1, 10, 100:
        fit = model.solve(radius=radius)
        assert fit.terms[0].binding and fit.norm == pytest.approx(radius)
    with pytest.raises(lf.InputError, match=r"separated by .*'dose'.*Pass lam > 0"):
        model.solve(lam=0)


def test_an_unpenalized_separating_column_fails_at_every_lam():
    model = lf.Model(SEPARATED_X, SEPARATED_Y, lf.L1(weights=[1, 0]), loss="logistic")
    for solve in (lambda: model.solve(lam=1), lambda: model.solve(radius=1), model.lam_max, model.radius_max):
        with pytest.raises(lf.InputError, match="separated by 'dose', whose"):
            solve()


@pytest.mark.parametrize("level", ["a", "c"])
@pytest.mark.parametrize("repeat_count", [2, 10_000])
def test_a_level_with_no_claims_is_named(level, repeat_count):
    frame = pd.DataFrame({"zone": list("abcd") * repeat_count, "age": list("xxxxyyyy") * (repeat_count // 2)})
    claims = (1.0 + np.arange(len(frame)) % 3) * (frame["zone"] != level)
    with pytest.raises(lf.InputError, match=f"by 'zone={level}', whose"):
        lf.ols(frame, claims, loss="poisson").solve()
    fit = lf.lasso(frame, claims, loss="poisson").solve(lam=0.01)
    assert fit.fitted[frame["zone"] == level].sum() / len(frame) == pytest.approx(0.01, rel=1e-9)


def test_a_radius_whose_multiplier_underflows_is_not_called_optimal():
    X = np.array([[1.0], [1], [0], [0], [0]])
    with pytest.raises(lf.InputError, match=r"y = 0 are separated.*'b\[0\]'.*smaller radius"):
        lf.lasso(X, [0, 0, 1, 2, 4], loss="poisson").solve(radius=500)


@pytest.mark.parametrize("n, p", [(40, 3), (60, 1200)])
def test_a_radius_at_which_every_slope_underflows_is_an_input_error(n, p):
    X = np.random.default_rng(0).normal(size=(n, p))
    with pytest.raises(lf.InputError, match=r"classes are separated.*smaller radius"):
        lf.lasso(X, X[:, 0] > X[:, 1], loss="logistic").solve(radius=1e7)


def test_a_bound_can_restore_the_minimizer():

    fit = lf.ols(SEPARATED_X[["dose"]], SEPARATED_Y, loss="logistic", constraints=Bounds(-np.inf, 3)).solve()
    assert_allclose([fit.intercept, *fit.coef], [-10.5, 3])


def test_a_response_without_events_is_an_input_error():
    with pytest.raises(lf.InputError, match="y is 0 in every row"):
        lf.lasso(SEPARATED_X, np.zeros(6), loss="poisson").solve(lam=1)


def test_an_exposure_passed_as_the_offset_is_named():
    with pytest.raises(lf.InputError, match=r"offset\[2\] is 5000.*logarithm"):
        lf.lasso(np.eye(3), [1, 2, 3], loss="gamma", offset=[1, 2, 5000]).solve(lam=1)


# Huber's loss.


def test_huber_ignores_a_large_mean_and_the_size_of_an_outlier():
    problem = make_problem("huber")
    y = problem.y.round(3)
    y[0] = 100
    fit = lf.lasso(problem.X, y, loss=lf.Huber(1)).solve(radius=0.7)
    y[0] = 1e12
    moved = lf.lasso(problem.X, y + 2**30, loss=lf.Huber(1)).solve(radius=0.7)
    assert_allclose(moved.coef, fit.coef, atol=1e-7)
    with pytest.raises(lf.InputError, match="no deviance"):
        _ = fit.deviance


def test_a_huber_signal_ignores_a_large_mean():
    y = (np.repeat([0.0, 2.0], 100) + np.random.default_rng(0).standard_t(2, 200)).round(3)
    fit, moved = (
        lf.generalized_lasso(None, values, lf.chain(), loss=lf.Huber(1)).solve(radius=3)
        for values in (y, y + 1e9)
    )
    assert_allclose(moved.fitted - 1e9, fit.fitted, atol=1e-5)
    assert moved.loss == pytest.approx(fit.loss, rel=1e-6)


def test_a_wide_ridge_has_the_gradient_of_its_penalty():
    problem = make_problem("logistic", 100, 800)
    fit = lf.ridge(problem.X, problem.y, loss="logistic").solve(lam=0.01)
    assert_allclose(problem.X.T @ (problem.y - fit.fitted) / 100, 0.02 * fit.coef, atol=1e-13)


def test_huber_reports_its_range_of_minimizers_and_selects_the_smallest():
    """At lam = delta / n, the loss and the penalty cancel while |y - b| >= delta."""
    fit = lf.lasso(None, [5.0, 0.5], loss=lf.Huber(1)).solve(lam=0.5)
    assert_array_equal(fit.coef, [0, 0])
    assert not fit.unique
    assert_allclose(fit.coef_ranges(), [[0, 4], [0, 0]], atol=1e-8)
    assert_allclose(fit.radius_interval, [0, 4], atol=1e-8)


def test_a_huber_refit_reports_the_range_of_two_fused_outliers():
    y = [10, 0, 100, 200, 300, 400]
    refit = lf.generalized_lasso(None, y, lf.chain(), loss=lf.Huber(1.0)).solve(lam=0.1).refit()
    assert_allclose(refit.coef[2:], y[2:])
    assert_allclose(refit.coef_ranges()[:2], [[1, 9], [1, 9]])


def test_huber_breaks_a_tie_without_moving_an_outlier_inside():
    fit = lf.ols([[1.0], [1.0]], [3, 10], loss=lf.Huber(1), intercept=False).solve()
    assert_allclose(fit.coef, [4])
    assert_allclose(fit.coef_ranges(), [[4, 9]])


# The large paths.


@pytest.mark.parametrize("name, inverse_link", [("logistic", expit), ("poisson", np.exp)])
@pytest.mark.parametrize("n, p, density", [(100, 700, 1), (7000, 200, 1), (1500, 3000, 0.01)])
def test_the_working_set_meets_the_kkt_conditions(name, inverse_link, n, p, density):
    rng = np.random.default_rng(1)
    X = sp.random_array((n, p), density=density, rng=rng).tocsr() if density < 1 else rng.normal(size=(n, p))
    y = draw_response(rng, name, X @ (0.4 * (np.arange(p) < 6)))
    model = lf.lasso(X, y, loss=name)
    fit = model.solve(lam=model.lam_max() / (20 if n > p else 3))
    constrained = model.solve(radius=fit.norm)
    assert fit.solver == "working set" and fit.unique
    assert_lasso_kkt(X, y, fit, inverse_link)
    assert_allclose(constrained.coef, fit.coef, atol=1e-10)
    assert constrained.lam == pytest.approx(fit.lam, rel=1e-10)


@pytest.mark.parametrize("dependence", [None, "correlated", "duplicate", "indicators"])
def test_the_sparse_rank_test_accepts_only_independent_columns(dependence):
    rng = np.random.default_rng(3)
    X = sp.random_array((900, 300), density=0.02, rng=rng, data_sampler=rng.standard_normal).toarray()
    X[:, -1] = X[:, 0]  # outside the mask
    if dependence == "duplicate":
        X[:, 1] = 3 * X[:, 2]
    elif dependence == "correlated":  # too slow for over-relaxation
        X[:, 1] = X[:, 2] + 0.05 * X[:, 1]
    elif dependence == "indicators":  # they sum to the intercept's column
        X[:, :30] = np.eye(30)[np.arange(900) % 30]
    X *= 10.0 ** rng.integers(-6, 6, 300)
    design = QuadraticModel(sp.csc_array(X), np.zeros(900), rng.integers(0, 9, 900) / 4, True).design
    subset = ColumnSubset.from_design(design, np.arange(300))
    assert verify_independence(subset, np.arange(300) < 299) == (dependence in (None, "correlated"))


@pytest.mark.parametrize("to_matrix", [np.asarray, sp.csc_array])
def test_a_column_subset_has_the_products_of_its_copy(to_matrix):
    rng = np.random.default_rng(4)
    X = rng.normal(1, 1, (50, 30)) * (rng.random((50, 30)) < np.linspace(0, 1, 30))
    design = QuadraticModel(to_matrix(X), np.zeros(50), rng.random(50), True).design
    columns = rng.permutation(30)[:11]
    subset, expected = ColumnSubset.from_design(design, columns), design.select_columns(columns)
    b, values = rng.normal(size=11) * (np.arange(11) != 2), rng.random(50)
    assert_allclose(subset.matvec(b), expected.matvec(b), atol=1e-13)
    assert_allclose(subset.multiply_transposed(values), expected.multiply_transposed(values))
    assert_allclose(multiply_columns(design, columns, values), expected.multiply_transposed(values))
    assert_array_equal(to_dense(subset.matrix), to_dense(expected.matrix))
    _, moments = subset.scale_rows(np.sqrt(values))
    assert_allclose(moments, expected.compute_column_moments(values, values)[::2])
    if not design.is_sparse:
        assert_allclose(subset.compute_moments(values)[1], expected.compute_moments(values)[1])


@pytest.mark.parametrize("to_matrix", [np.asarray, sp.csc_array])
def test_the_compiled_column_moments_are_those_of_numpy(to_matrix):
    rng = np.random.default_rng(7)
    X, (weights, values) = rng.normal(size=(16_000, 11)), rng.random((2, 16_000))
    moments = QuadraticModel(to_matrix(X), values).design.compute_column_moments(weights, values)
    assert_allclose(moments, [weights @ X, values @ X, weights @ X**2], atol=1e-9)


def test_a_column_that_the_screening_skips_still_enters_the_fit(monkeypatch):
    rng = np.random.default_rng(5)
    X = rng.normal(size=(120, 1500))
    y = draw_response(rng, "logistic", X[:, :8].sum(axis=1))
    monkeypatch.setattr(WorkingSetSearch, "_estimate_gradient_change", lambda *_: 1e-300)
    model = lf.lasso(X, y, loss="logistic")
    assert_lasso_kkt(X, y, model.solve(lam=model.lam_max() / 10), expit)


def test_equal_columns_of_a_large_design_share_equally():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(4000, 200))
    X[:, 1] = X[:, 0]
    fit = lf.lasso(X, draw_response(rng, "logistic", X[:, 0]), loss="logistic").solve(lam=0.02)
    assert fit.coef[0] == pytest.approx(fit.coef[1], rel=1e-9) and not fit.unique


@pytest.mark.parametrize("lam", [1e-2, 1e-5, 0])
def test_a_table_of_codes_gives_the_fit_of_its_indicators(lam, monkeypatch):
    frame, indicators, y, offset = make_table()
    fit = lf.lasso(frame, y, loss="poisson", offset=offset).solve(lam=lam)
    from_sparse = lf.lasso(sp.csr_array(indicators), y, loss="poisson", offset=offset).solve(lam=lam)
    monkeypatch.setattr("l1forms.optimality.newton.compression.MIN_DENSE_ENTRIES", np.inf)
    expected = lf.lasso(indicators, y, loss="poisson", offset=offset).solve(lam=lam)
    for actual in fit, from_sparse:
        assert_allclose(actual.coef, expected.coef, atol=1e-10)
        assert (actual.df, actual.unique) == (expected.df, expected.unique)


@pytest.mark.parametrize("name", ["poisson", "logistic"])
def test_sampled_hessians_do_not_change_the_fit_of_a_table(name, monkeypatch):
    rng = np.random.default_rng(6)
    codes = [np.arange(40_000) % 4, rng.integers(9, size=40_000)]  # the first has the period of the sample
    frame = pd.DataFrame({"zone": pd.Categorical(codes[0]), "band": pd.Categorical(codes[1])})
    y = draw_response(rng, name, 0.5 * codes[0] - 0.3 * codes[1])
    sample_hessian = Mock(wraps=compression._sample_hessian)
    monkeypatch.setattr(compression, "_sample_hessian", sample_hessian)
    fit = lf.lasso(frame, y, loss=name).solve(lam=1e-3)
    assert sample_hessian.called
    monkeypatch.setattr(compression, "MIN_SAMPLED_LEVEL_COUNT", np.inf)
    assert_allclose(fit.coef, lf.lasso(frame, y, loss=name).solve(lam=1e-3).coef, atol=1e-10)


def test_a_fused_table_merges_levels_in_little_memory():
    frame, _, y, offset = make_table(400_000, (12, 8, 4, 30, 30, 30, 5, 5))
    D = lf.stack(*(lf.chain(name) for name in frame))
    lf.generalized_lasso(frame[:20_000], y[:20_000], D, loss="poisson").solve(
        lam=0.01
    )  # compiles the kernels
    tracemalloc.start()
    fit = lf.generalized_lasso(frame, y, D, loss="poisson", offset=offset).solve(lam=0.003)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.merged()["members"][:2] == (tuple(range(6)), tuple(range(6, 12)))
    input_bytes = frame.memory_usage().sum() + y.nbytes + offset.nbytes
    assert input_bytes + peak_bytes < 3 * input_bytes


def test_a_signal_with_repeated_unsorted_positions_keeps_its_solver():
    rng = np.random.default_rng(3)
    positions = rng.integers(4000, size=12_000)
    y = rng.poisson(1 + 3 * (positions > 2000))
    fit = lf.generalized_lasso(None, y, lf.chain(positions=positions), loss="poisson").solve(lam=0.01)
    _, indices = np.unique(positions, return_inverse=True)
    duals = np.bincount(indices, fit.fitted - y).cumsum() / len(y)
    jumps = np.diff(fit.predict(np.unique(positions), scale="link"))
    assert fit.solver == "direct" and jumps.any()
    assert_allclose(duals[:-1][jumps != 0], 0.01 * np.sign(jumps[jumps != 0]), rtol=1e-9)
    assert np.abs(duals).max() <= 0.01 * (1 + 1e-9)


@pytest.mark.parametrize("is_table", [False, True])
def test_warm_starts_give_the_fits_of_cold_starts(is_table):
    if is_table:
        X, _, y, _ = make_table()
    else:
        problem = make_problem("poisson", 200, 400)
        X, y = problem.X, problem.y
    model = lf.lasso(X, y, loss="poisson")
    canonical = model.canonical
    lams = model.lam_max() * np.geomspace(1, 0.1, 4)
    grid = [canonical.to_canonical(canonical.validate_parameters(lam, None)) for lam in lams]
    for lam, optimum in zip(lams, canonical.route.iter_optima(grid)):
        assert_allclose(optimum.coef, model.solve(lam=lam).coef, atol=1e-10)


# The sweep.


@pytest.mark.parametrize("seed", [*range(25), *REGRESSION_SEEDS])
def test_a_random_model_passes_the_oracle(seed):
    glm.run_checks(seed)


@pytest.mark.parametrize("seed", [9, 44, 53, 55])
def test_a_tiny_lam_survives_the_round_trip(seed):
    problem = glm.draw_problem(seed)
    model = problem.build_model()
    lam = 1e-6 * model.lam_max()
    fit = model.solve(lam=lam, solver=problem.solver)
    lower, upper = model.solve(radius=fit.norm, solver=problem.solver).lam_interval
    assert np.clip(lam, lower, upper) == pytest.approx(lam, rel=1e-9, abs=0)


def test_the_oracle_detects_a_fit_at_another_lam():
    problem = make_problem("gamma")
    fit = problem.build_model().solve(lam=0.02)
    wrong = replace(fit, optimum=problem.build_model().solve(lam=0.021).optimum)
    with pytest.raises(WrongAnswerError, match="too high"):
        glm.check_fit(problem, wrong, problem.minimize_objective([0.02]))


@pytest.mark.parametrize("pair_count", [2, 300])
def test_huber_without_inliers_has_the_radius_interval_of_a_linear_program(pair_count):
    rng = np.random.default_rng(0)
    sides = np.repeat([1.0, -1.0], pair_count)
    x = rng.normal(size=2 * pair_count) + sides
    y = sides * rng.uniform(1, 3, 2 * pair_count)
    model = lf.lasso(x[:, None], y, loss=lf.Huber(0.25))
    signed_rows = sides[:, None] * np.column_stack([x, np.ones(len(x))])
    max_slope = -linprog([-1, 0], signed_rows, sides * y - 0.25, bounds=(None, None)).fun
    for fit in model.solve(lam=model.lam_max()), model.solve(radius=max_slope / 2):
        assert fit.lam == pytest.approx(0.25 * np.mean(sides * x), rel=1e-12)
        assert_allclose(fit.radius_interval, (0, max_slope), atol=1e-9)


def test_huber_without_inliers_reports_that_its_intercept_is_not_unique():
    fit = lf.lasso([[1], [2], [1], [2]], [0, 1, 5, 19], loss=lf.Huber(0.1)).solve(lam=100)
    assert fit.intercept == pytest.approx(3)
    assert not fit.unique


@pytest.mark.parametrize("radius", [20, 25, 28, 30, 35])
def test_a_level_with_no_claims_gets_the_whole_radius_or_an_error(radius):
    claims = np.repeat([1.6, 2, 0], 20)
    model = lf.lasso({"zone": np.repeat(list("abc"), 20)}, claims, loss="poisson")
    try:
        fit = model.solve(radius=radius)
    except lf.SolveError:
        assert radius > 25
    else:
        assert_allclose(fit.coef, [0, np.log(1.25), np.log(1.25) - radius], atol=1e-6)


@pytest.mark.parametrize("name", ["logistic", "poisson"])
@pytest.mark.parametrize(("degree", "lam_fraction"), [(1, 1e-6), (2, 1e-4), (2, 1e-8)])
def test_a_trend_whose_fitted_values_vanish_meets_the_kkt_conditions(name, degree, lam_fraction):
    y = draw_response(np.random.default_rng(1), name, 2 * np.sin(np.arange(80) / 13) - 1)
    model = lf.generalized_lasso(None, y, lf.trend(degree=degree), loss=name)
    fit = model.solve(lam=lam_fraction * model.lam_max())
    D = np.diff(np.eye(80), degree + 1, axis=0)
    duals = np.linalg.lstsq(D.T, (y - fit.fitted) / 80)[0] / fit.lam
    knots = np.abs(D @ fit.coef) > 1e-9
    assert_allclose(D.T @ duals, (y - fit.fitted) / 80 / fit.lam, atol=1e-7)
    assert_allclose(duals[knots], np.sign(D @ fit.coef)[knots], rtol=1e-6)
    assert np.abs(duals).max() <= 1 + 1e-6
    assert model.solve(radius=fit.norm).lam == pytest.approx(fit.lam, rel=1e-7)


def test_huber_with_a_sum_of_terms_reports_its_radius_interval():
    model = lf.Model(
        [[1, 0], [0, 1]],
        [3, 0],
        lf.L1() + lf.GroupL2([[0, 1]], weights=[1]),
        loss=lf.Huber(1),
        intercept=False,
    )
    fit = model.solve(radius=1)
    assert fit.lam == pytest.approx(0.25)
    assert_allclose(fit.radius_interval, (0, 4), atol=1e-8)


@pytest.mark.parametrize(("seed", "fraction"), [(0, 0.1), (1, 0.1), (2, 0.5), (3, 0.5), (4, 0.01)])
def test_a_fused_huber_fit_with_few_inliers_is_in_its_radius_interval(seed, fraction):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 3, (12, 4))
    model = lf.generalized_lasso(X, X[:, 0] + 3 * rng.normal(size=12), lf.chain(), loss=lf.Huber(0.01))
    fit = model.solve(fraction=fraction)
    lower, upper = model.solve(lam=fit.lam).radius_interval
    assert lower - 1e-8 <= fit.norm <= upper + 1e-8


def make_mixed_frame(n):
    frame, _, y, offset = make_table(n)
    rng = np.random.default_rng(1)
    frame.insert(1, "date", 1e9 + 1e4 * (rng.normal(size=n) + y))
    frame["sum_insured"] = rng.lognormal(12, 1, n)
    frame["constant"] = 7.0
    return frame, y, offset


@pytest.mark.parametrize(
    "options", [{}, {"standardize": True}, {"standardize": True, "interactions": [("f2", "f1")]}]
)
def test_a_table_with_numeric_columns_gives_the_fit_of_its_matrix(options, monkeypatch):
    frame, y, offset = make_mixed_frame(10_000)
    weights = np.arange(len(y)) % 3
    results = []
    for min_entries in 0, np.inf:
        monkeypatch.setattr("l1forms.problem.row_table.MIN_TABLE_ENTRIES", min_entries)
        model = lf.lasso(frame, y, loss="poisson", offset=offset, sample_weight=weights, **options)
        fit = model.solve(lam=2e-3)
        errors = lf.cross_validate(model, 2, [1e-2, 2e-3]).error
        results.append([fit.coef, fit.intercept, fit.fitted, errors])
    for actual, expected in zip(*results):
        assert_allclose(actual, expected, rtol=1e-7)


def test_a_table_with_a_numeric_column_needs_little_memory():
    frame, y, offset = make_mixed_frame(200_000)
    options = {"loss": "poisson", "offset": offset, "standardize": True, "interactions": [("f0", "f2")]}
    lf.lasso(frame, y, **options).solve(lam=1e-3)  # compiles
    tracemalloc.start()
    lf.lasso(frame, y, **options).solve(lam=1e-3)
    peak_size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_size <= 3 * (frame.memory_usage().sum() + y.nbytes + offset.nbytes)


@pytest.mark.parametrize("indicator_count", [0, 1, 3])
def test_the_gram_matrix_of_a_table_is_that_of_its_columns(indicator_count):
    rng = np.random.default_rng(0)
    indices = np.array([rng.integers(3, size=50) + 3 * slot for slot in range(indicator_count + 1)], np.uint8)
    indices[-1] = 3 * indicator_count
    table = RowTable(indices, rng.normal(size=(1, 50)), 3 * indicator_count + 1)
    table = table.select_columns(np.arange(min(indicator_count, 1), table.column_count))
    X = table.to_sparse().toarray()
    weights = rng.random(50)
    assert_allclose(table.compute_gram(weights), X.T @ (weights[:, None] * X), atol=1e-12)


@pytest.mark.parametrize("weight", [1, 0.7, 1.3])
def test_huber_sees_a_tie_in_a_column_that_is_constant_on_the_inliers(weight):
    x = np.array([[0.3], [0.3], [0.3], [1.3], [1.3], [-0.7], [-0.7]])
    weights = [weight, 1, 1, 1, 1, 1, 1]
    fit = lf.lasso(x, [0, 0, 0, 2, 6, -9, 9], loss=lf.Huber(1), sample_weight=weights).solve(lam=0.0)
    assert_allclose(fit.coef_ranges(), [[3, 5]], atol=1e-8)
    assert fit.coef == pytest.approx([3])


@pytest.mark.parametrize("fill_value", [0.0, 9.96921e36])
def test_line_search_backtracks_despite_a_huge_row_of_zero_weight(fill_value):
    X = np.array([[-1.0], [0.0], [1.0], [fill_value]])
    model = lf.lasso(X, [1, 2, 4, 0], loss="poisson", sample_weight=[1, 1, 1, 0])
    objective = SmoothObjective.from_problem(model.canonical.convex_problem)
    point = objective.evaluate_point(np.zeros(1), 0.0)
    overshoot = Mock(coef=np.array([-30.0]), center=0.0, compute_curvature=lambda: 1800.0)
    assert objective.search_line(point, overshoot).step_length < 0.5


def test_the_compiled_violations_are_those_of_numpy():
    rng = np.random.default_rng(8)
    starts = np.array([0, 3, 6, 9, 10, 11, 12])
    gradient, norms = rng.normal(size=12), rng.uniform(1, 2, 12)
    gradient[6:9] *= 1e-3  # below the L1 weights
    coef = np.zeros(12)
    coef[[0, 1, 9]] = 3.0, -4.0, -1.0
    lam, term_weights = np.array([0.5, 2.0]), np.zeros((2, 3, 12))
    term_weights[0, :2, :11] = rng.uniform(0.1, 1, (2, 11))  # the last column is unpenalized
    term_weights[1, 2, :9] = 0.3
    weights = np.tensordot(lam, term_weights, 1)
    expected = compute_violations(gradient, weights, starts) / np.maximum.reduceat(norms, starts[:-1])
    expected[[0, 3, 5]] = -np.inf
    residuals = gradient + weights[0] * np.sign(coef) + (2 * weights[1] + weights[2] / 5) * coef
    violations = np.empty(6)
    residual = measure_violations(gradient, coef, norms, starts, lam, term_weights, violations)
    assert_allclose(violations, expected)
    assert residual == pytest.approx(np.abs(residuals / norms)[[0, 1, 9, 11]].max())


def test_a_failed_warm_start_is_followed_by_a_cold_one(monkeypatch):
    def fail_warm_start(self, result):
        raise lf.SolveError("planted")

    rng = np.random.default_rng(0)
    model = lf.lasso(rng.standard_normal((40, 4)), rng.standard_normal(40), loss=lf.Huber(1))
    expected = lf.cross_validate(model, 2, [0.1, 0.03]).fold_errors
    monkeypatch.setattr(NewtonIteration, "run_from_result", fail_warm_start)
    np.testing.assert_allclose(lf.cross_validate(model, 2, [0.1, 0.03]).fold_errors, expected, rtol=1e-10)
