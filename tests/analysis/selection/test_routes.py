"""Cross-validation of every kind of loss and term, against models that are built from the training rows."""

import json
import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import Bounds
from sklearn import metrics
from sklearn.model_selection import StratifiedKFold

import l1forms as lf
from l1forms.analysis.selection.folds import Fold
from l1forms.optimality.newton.route import NewtonRoute
from l1forms.problem.row_table import RowTable

ROW_COUNT = 90
rng = np.random.default_rng(0)
X = rng.normal(size=(ROW_COUNT, 3))
FRAME = pd.DataFrame(
    {"band": pd.Categorical(np.arange(ROW_COUNT) % 4, ordered=True), "a": X[:, 0], "b": 1e3 + 50 * X[:, 1]}
)
WEIGHTS = rng.integers(0, 4, ROW_COUNT)
OFFSET = 0.3 * rng.normal(size=ROW_COUNT)
ETA = 0.7 * X[:, 0] + OFFSET
REALS = ETA + rng.normal(size=ROW_COUNT)
COUNTS = rng.poisson(np.exp(ETA))
AMOUNTS = rng.gamma(2, np.exp(ETA))
CLASSES = (REALS > 0.5).astype(int)
TRAIN = np.arange(60)
TEST = np.arange(60, ROW_COUNT)
D = lf.stack(lf.chain("band"), ["a", "b"])


def compute_huber_loss(y, prediction, sample_weight):
    return np.average(cp.huber(y - prediction, 1).value / 2, weights=sample_weight)


def compute_pinball_loss(y, prediction, sample_weight):
    return metrics.mean_pinball_loss(y, prediction, sample_weight=sample_weight, alpha=0.7)


def compute_binomial_deviance(y, prediction, sample_weight):
    return 2 * metrics.log_loss(y, prediction, sample_weight=sample_weight)


def compute_tweedie_deviance(y, prediction, sample_weight):
    return metrics.mean_tweedie_deviance(y, prediction, sample_weight=sample_weight, power=1.5)


CASES = {
    "squared": ("rss/2n", REALS, lf.L1(D), metrics.mean_squared_error),
    "sum": ("rss/2n", REALS, lf.L1(D) + 0.3 * lf.SquaredL2(D), metrics.mean_squared_error),
    "logistic": ("logistic", CLASSES, lf.L1(D), compute_binomial_deviance),
    "poisson": ("poisson", COUNTS, lf.L1(D), metrics.mean_poisson_deviance),
    "gamma": ("gamma", AMOUNTS, lf.GroupL2(), metrics.mean_gamma_deviance),
    "tweedie": (lf.Tweedie(1.5), COUNTS * AMOUNTS, lf.L1() + lf.SquaredL2(), compute_tweedie_deviance),
    "huber": (lf.Huber(1), REALS, lf.L1(D), compute_huber_loss),
    "quantile": (lf.Quantile(0.7), REALS, lf.L1(D) + 0.1 * lf.SquaredL2(), compute_pinball_loss),
    "convex": ("rss/2n", REALS, lf.Convex(lambda v: cp.norm(v, "inf"), D), metrics.mean_squared_error),
}


@pytest.mark.parametrize(
    ("name", "over", "is_adaptive"),
    [
        *((name, over, False) for name in CASES for over in ("lam", "radius")),
        *((name, "lam", True) for name in ("squared", "sum", "poisson", "gamma", "huber")),
    ],
)
def test_a_fold_is_the_model_of_its_training_rows(name, over, is_adaptive):
    loss, y, term, metric = CASES[name]

    def build_model(rows):
        options = {"sample_weight": WEIGHTS[rows], "offset": OFFSET[rows], "standardize": True}
        constraints = Bounds(-np.inf, [*[np.inf] * 5, 1e-3])
        model = lf.Model(FRAME.iloc[rows], y[rows], term, loss=loss, constraints=constraints, **options)
        return model.with_adaptive_weights() if is_adaptive else model

    result = lf.cross_validate(build_model(np.arange(ROW_COUNT)), [(TRAIN, TEST)], [0.2, 0.01], over=over)
    training_model = build_model(TRAIN)
    for value, error in zip(result.grid, result.error):
        prediction = training_model.solve(**{over: value}).predict(FRAME.iloc[TEST], OFFSET[TEST])
        assert error == pytest.approx(metric(y[TEST], prediction, sample_weight=WEIGHTS[TEST]), rel=1e-8)


@pytest.mark.parametrize("is_adaptive", [False, True])
@pytest.mark.parametrize("positions", [None, np.arange(30) // 2], ids=["points", "repeated positions"])
@pytest.mark.parametrize("name", ["squared", "poisson"])
def test_a_signal_holds_points_out_by_weight(name, positions, is_adaptive):
    loss, y, _, metric = CASES[name]
    is_test = np.arange(30) % 3 == 1

    def build_model(weights):
        model = lf.generalized_lasso(
            None, y[:30], lf.chain(positions=positions), loss=loss, sample_weight=weights, offset=OFFSET[:30]
        )
        return model.with_adaptive_weights() if is_adaptive else model

    result = lf.cross_validate(build_model(None), [(~is_test, is_test)], [0.02])
    prediction = build_model(1.0 - is_test).solve(lam=0.02).fitted[is_test]
    assert result.error[0] == pytest.approx(metric(y[:30][is_test], prediction), rel=1e-8)


@pytest.mark.parametrize(
    ("loss", "y", "term"),
    [
        ("poisson", COUNTS, lf.SquaredL2()),
        ("logistic", X[:, 0] > 0, lf.SquaredL2()),
        ("logistic", X[:, 0] > 0, lf.L1(np.triu(np.ones((3, 3))))),
        (lf.Quantile(0.5), 1e4 * REALS, lf.SquaredL2()),
        ("rss/2n", REALS, lf.Convex(cp.sum_squares)),
    ],
    ids=["no lam_max", "neither limit", "no radius_max", "quantile", "convex"],
)
def test_the_default_grid_spans_the_fits(loss, y, term):
    model = lf.Model(1e3 * X, y, term, loss=loss)
    result = lf.cross_validate(model, 2, 4)
    null_loss = model.solve(radius=0).loss
    first_loss = model.solve(lam=result.grid[0]).loss
    last_loss = model.solve(lam=result.grid[-1]).loss
    min_loss = 0 if loss == "logistic" else model.solve(lam=0).loss
    assert np.isfinite(result.error).all() and result.grid[0] < 1e11 * result.grid[-1]
    assert first_loss - last_loss > 0.9 * (null_loss - min_loss)


def test_two_classes_get_stratified_folds():
    result = lf.cross_validate(lf.lasso(X, CLASSES, loss="logistic"), 4, [0.1], seed=3)
    expected = StratifiedKFold(4, shuffle=True, random_state=3).split(X, CLASSES)
    assert [test.tolist() for _, test in result.splits] == [test.tolist() for _, test in expected]


def build_rare_claim_model(penalized_columns):
    """Return a model in which band 3 has one claim, in row 3."""
    counts = np.where(FRAME.band == 3, np.arange(ROW_COUNT) == 3, COUNTS)
    return lf.Model(FRAME[["band", "a"]], counts, lf.L1(penalized_columns), loss="poisson")


def test_a_point_with_no_fit_in_one_fold_has_an_infinite_error():
    result = lf.cross_validate(build_rare_claim_model(lf.chain("band")), 3, [0.1, 0.01, 0.0])
    assert np.isinf(result.fold_errors).sum(axis=0).tolist() == [0, 0, 1]
    assert result.fit("1se-paired").lam >= result.best.lam > 0
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["error"][2] is None


def test_a_fold_that_is_separated_at_every_point_is_regularized():
    result = lf.cross_validate(build_rare_claim_model(["a"]), 3, 3)
    assert np.isfinite(result.fold_errors).all()
    assert result.regularized_fold_count == 1 and "weak ridge" in repr(result)


def test_a_fold_that_trains_on_one_class_is_omitted():
    result = lf.cross_validate(lf.lasso(X, np.arange(ROW_COUNT) == 7, loss="logistic"), 3, 2)
    assert (result.omitted_fold_count, len(result.splits)) == (1, 2) and "omitted" in repr(result)


def test_a_point_with_no_fit_on_all_rows_is_not_selected():
    result = lf.cross_validate(lf.lasso(X, X[:, 0] > 0, loss="logistic"), 2, [0.05, 0.0])
    assert result.fit("aic").lam == result.best.lam == 0.05


def test_aic_and_bic_differ_between_points_as_those_of_statsmodels():
    result = lf.cross_validate(lf.lasso(X, COUNTS, loss="poisson"), 2, [9.0, 0.0])
    null, full = (
        sm.GLM(COUNTS, sm.add_constant(X)[:, :count], sm.families.Poisson()).fit() for count in (1, 4)
    )
    assert ROW_COUNT * np.diff(result.aic)[0] == pytest.approx(full.aic - null.aic)
    assert ROW_COUNT * np.diff(result.bic)[0] == pytest.approx(full.bic_llf - null.bic_llf)


def test_the_dispersion_of_amounts_is_that_of_statsmodels():
    family = sm.families.Gamma(sm.families.links.Log())
    expected = sm.GLM(AMOUNTS, sm.add_constant(X), family, offset=OFFSET).fit(tol=1e-13)
    result = lf.cross_validate(lf.lasso(X, AMOUNTS, loss="gamma", offset=OFFSET), 2, [0.1])
    assert result.noise == pytest.approx(expected.scale)


def test_a_loss_with_no_likelihood_prints_and_exports_without_criteria():
    result = lf.cross_validate(lf.fused_lasso(X, REALS, loss=lf.Quantile(0.5)), 2, 2)
    assert "1se-paired" in repr(pickle.loads(pickle.dumps(result)))
    assert list(result.to_dict()["chosen"]) == ["min", "1se", "1se-paired"]
    with pytest.raises(lf.InputError, match="bic requires a likelihood"):
        result.fit("bic")


def test_different_losses_are_compared_by_one_scoring():
    models = {"poisson": lf.lasso(X, COUNTS, loss="poisson"), "squared": lf.lasso(X, COUNTS)}
    with pytest.raises(lf.InputError, match="different losses"):
        lf.compare(models)
    ranking = lf.compare(models, 2, 3, scoring="mae")
    expected = lf.cross_validate(models["poisson"], 2, 3, scoring="mae")
    np.testing.assert_allclose(ranking["poisson"].error, expected.error)
    assert "Mean absolute error" in repr(ranking)


def test_a_fold_of_a_large_table_stays_in_level_codes():
    row_count = 30_000
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({name: pd.Categorical(generator.integers(4, size=row_count)) for name in "ab"})
    counts = generator.poisson(1 + frame.a.cat.codes)
    is_test = np.arange(row_count) < 1000
    model = lf.lasso(frame, counts, loss="poisson")
    result = lf.cross_validate(model, [(~is_test, is_test)], [0.01])
    assert "matrix" not in vars(model.canonical.convex_problem.design)
    fit = lf.lasso(frame[~is_test], counts[~is_test], loss="poisson").solve(lam=0.01)
    assert result.error[0] == pytest.approx(
        metrics.mean_poisson_deviance(counts[is_test], fit.predict(frame[is_test]))
    )


@pytest.mark.parametrize("failing_index", [1, 3])
def test_an_uncertified_point_is_tolerated_only_beyond_the_minimum_error(failing_index, monkeypatch):
    noise = np.random.default_rng(1).normal(size=(ROW_COUNT, 30))
    model = lf.lasso(np.hstack([X, noise]), COUNTS, loss="poisson")
    grid = [5.0, 0.3, 0.01, 0.005]
    solve_problem = NewtonRoute.solve_problem

    def fail_at_one_point(route, hyperparameters, *arguments):
        if hyperparameters.lam[0] == pytest.approx(grid[failing_index] * len(TRAIN)):
            raise lf.SolveError("planted")
        return solve_problem(route, hyperparameters, *arguments)

    monkeypatch.setattr(NewtonRoute, "solve_problem", fail_at_one_point)
    if failing_index == 1:
        with pytest.raises(lf.SolveError, match="planted"):
            lf.cross_validate(model, [(TRAIN, TEST)], grid)
    else:
        result = lf.cross_validate(model, [(TRAIN, TEST)], grid)
        assert np.isinf(result.error).tolist() == [False, False, False, True]
        assert "no certified fit" in repr(result)


def test_losses_of_one_function_are_comparable():
    def compute_row_losses(y, eta):
        return cp.abs(y - eta)

    models = {name: lf.lasso(X, REALS, loss=lf.ConvexLoss(compute_row_losses)) for name in "ab"}
    expected = lf.cross_validate(lf.lasso(X, REALS, loss=lf.Quantile(0.5)), 2, [0.0503])
    assert lf.compare(models, 2, [0.1006])["b"].error == pytest.approx(2 * expected.error)


def test_the_folds_of_a_poisson_table_have_the_same_errors_without_the_tie_rule(monkeypatch):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({name: pd.Categorical(rng.integers(12, size=30_000)) for name in "abc"})
    model = lf.lasso(frame, rng.poisson(1 + frame["a"].cat.codes / 6), loss="poisson")
    grid = model.lam_max() * np.geomspace(0.5, 1e-3, 4)
    with monkeypatch.context() as patch:
        patch.setattr("l1forms.optimality.pipeline.select_minimizer", None)
        patch.setattr(RowTable, "to_sparse", None)
        errors = lf.cross_validate(model, 2, grid).error
    monkeypatch.setattr(Fold, "can_skip_tie_rule", lambda _: False)
    np.testing.assert_allclose(errors, lf.cross_validate(model, 2, grid).error, rtol=1e-10)
