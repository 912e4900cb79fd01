import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.optimize import Bounds, LinearConstraint
from sklearn.model_selection import ShuffleSplit

import l1forms as lf
from l1forms.analysis.selection.folds import Fold
from l1forms.optimality import pipeline

rng = np.random.default_rng(0)
TRAIN, TEST = np.flatnonzero(np.arange(40) % 4), np.arange(0, 40, 4)
X = rng.normal(size=(40, 4)) * [1, 10, 0.1, 1] + [0, 1e3, 0, 0]
X[TRAIN, 3] = 2.0
Y, W, OFFSET = X[:, 0] + rng.normal(size=40), rng.integers(0, 4, 40), rng.normal(size=40)
FRAME = pd.DataFrame({"g": pd.Categorical(np.arange(40) % 3, ordered=True), "a": X[:, 0], "b": X[:, 1]})


def solve_fold(fold, lam):
    canonical = fold.canonical
    user_parameters = canonical.validate_parameters(lam, None)
    return lf.Fit(
        canonical,
        pipeline.solve_problem(canonical.problem, canonical.to_canonical(user_parameters)),
        user_parameters,
    )


@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"constraints": Bounds(-0.2, 0.2)}])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("kind", ["dense", "sparse", "frame"])
def test_a_fold_is_the_model_built_on_its_rows(kind, standardize, options):
    def select_rows(rows):
        return {"dense": X[rows], "sparse": sp.csr_array(X[rows]), "frame": FRAME.iloc[rows]}[kind]

    def build_model(rows):
        D = lf.stack(lf.chain("g"), ["a", "b"]) if kind == "frame" else lf.chain()
        return lf.generalized_lasso(
            select_rows(rows),
            Y[rows],
            D,
            sample_weight=W[rows],
            offset=OFFSET[rows],
            standardize=standardize,
            **options,
        )

    fold = Fold(build_model(np.arange(40)).canonical, TRAIN, TEST)
    fit = solve_fold(fold, 0.03)
    expected = build_model(TRAIN).solve(lam=0.03)
    level_shift = fold.baseline * np.array([name.startswith("g=") for name in fit.names])
    assert np.allclose(fit.coef + level_shift, expected.coef)
    assert np.allclose(fit.fitted + fold.baseline, expected.fitted)
    assert fit.intercept == pytest.approx(expected.intercept)
    b = fit.solution.iterate.coef
    predicted = expected.predict(select_rows(TEST), offset=0)
    assert np.allclose(fold.predict(b), predicted)
    error = np.average((Y[TEST] - OFFSET[TEST] - predicted) ** 2, weights=W[TEST])
    assert np.allclose(fold.compute_errors(np.column_stack([b, b])), [error, error])


@pytest.mark.parametrize("positions", [None, rng.permutation(40), rng.integers(0, 15, 40)])
def test_a_signal_holds_points_out_by_weight(positions):
    def build_model(y, weights):
        return lf.generalized_lasso(None, y, lf.trend(positions=positions), sample_weight=weights)

    corrupted_y = Y.copy()
    corrupted_y[TEST] = 1e9
    training_weights = W.copy()
    training_weights[TEST] = 0
    fold = Fold(build_model(corrupted_y, W).canonical, TRAIN, TEST)
    fit = solve_fold(fold, 0.1)
    expected = build_model(Y, training_weights).solve(lam=0.1)
    assert np.allclose(fold.predict(fit.solution.iterate.coef), expected.coef[TEST])
    assert fit.loss == pytest.approx(expected.loss)
    assert np.array_equal(fold.y, corrupted_y[TEST]) and np.array_equal(fold.weights, W[TEST])


@pytest.mark.parametrize(
    "cv",
    [
        3,
        ShuffleSplit(4, test_size=0.25, random_state=0),  # as many held-out rows as a partition, with repeats
        ShuffleSplit(2, test_size=0.1, train_size=0.8, random_state=0),
    ],
)
@pytest.mark.parametrize("outlier", [0.0, 1e9])
@pytest.mark.parametrize(
    "options", [{}, {"intercept": False}, {"standardize": True}, {"standardize": True, "intercept": False}]
)
def test_downdated_folds_have_the_errors_of_rebuilt_models(options, outlier, cv):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((1100, 20))
    response = features[:, :4].sum(axis=1) + rng.standard_normal(1100)
    features = features * np.logspace(-2, 2, 20) + np.where(np.arange(20) == 5, 100.0, 0.0)
    features[:, 6] = 3.0
    features[0, 7] += outlier
    weights = rng.uniform(0.5, 2, 1100)
    constraints = LinearConstraint(np.eye(20)[:4], ub=[5, 5, 5, 5])

    def build_model(rows):
        return lf.lasso(
            features[rows], response[rows], sample_weight=weights[rows], constraints=constraints, **options
        )

    result = lf.cross_validate(build_model(slice(None)), cv, [0.3, 0.01])
    for (train, test), actual in zip(result.splits, result.fold_errors):
        predictions = [build_model(train).solve(lam=lam).predict(features[test]) for lam in result.grid]
        expected = np.average((response[test] - predictions) ** 2, weights=weights[test], axis=1)
        np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("bounds", [(0, np.inf), (-np.inf, 0), (-1, 1), (0.1, 1)])
def test_the_grid_of_a_bounded_lasso_starts_at_lam_max(bounds):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((30, 5))
    term = lf.L1(weights=[1, 2, 3, 4, 5])
    model = lf.Model(features, features @ [1, -3, 2, 0, 1], term, constraints=Bounds(*bounds))
    assert lf.cross_validate(model, 2, 2).grid[0] == pytest.approx(model.lam_max(), rel=1e-12)


@pytest.mark.parametrize(
    ("shape", "digit_count", "build_model"),
    [
        ((100, 20), 5, lf.lasso),
        ((100, 20), 7, lf.lasso),
        ((400, 80), 6, lf.lasso),
        ((50, 10), 5, lf.elastic_net),
        ((100, 20), 6, lambda X, y: lf.generalized_lasso(X, y, lf.chain())),
    ],
)
def test_fold_errors_with_nearly_equal_columns_are_those_of_a_rebuilt_model(shape, digit_count, build_model):
    generator = np.random.default_rng(digit_count)
    X = generator.normal(size=shape)
    X[:, 5:8] = X[:, :3] + 10.0**-digit_count * generator.normal(size=(len(X), 3))
    y = X[:, :10] @ generator.normal(size=10) + generator.normal(size=len(X))
    test, train = np.split(np.arange(len(X)), [len(X) // 5])
    grid = np.geomspace(1, 1e-20, 11)
    rebuilt = build_model(X[train], y[train])
    expected = [np.mean((y[test] - rebuilt.solve(lam=lam).predict(X[test])) ** 2) for lam in grid]
    actual = lf.cross_validate(build_model(X, y), [(train, test)], grid).fold_errors[0]
    np.testing.assert_allclose(actual, expected, rtol=2e-8)


def test_fold_errors_of_a_wide_chain_on_correlated_columns_are_those_of_a_rebuilt_model():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(60, 120)) + 5 * generator.normal(size=(60, 1))
    y = X[:, :10] @ generator.normal(size=10) + generator.normal(size=60)
    test, train = np.split(np.arange(60), [12])
    result = lf.cross_validate(lf.generalized_lasso(X, y, lf.chain()), [(train, test)], 10)
    rebuilt = lf.generalized_lasso(X[train], y[train], lf.chain())
    expected = [np.mean((y[test] - rebuilt.solve(lam=lam).predict(X[test])) ** 2) for lam in result.grid]
    np.testing.assert_allclose(result.fold_errors[0], expected, rtol=1e-10)
