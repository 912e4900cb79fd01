import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import Bounds

import l1forms as lf
from l1forms.paths import lars
from l1forms.paths.base import FastPathError
from l1forms.paths.homotopy.trace import trace_homotopy


def make_data(n, p, density=1.0):
    rng = np.random.default_rng(n)
    X = rng.normal(1, 1, (n, p)) * (rng.random((n, p)) < density)
    X[:, 1:] += X[:, :-1] * (density == 1)
    return X if density == 1 else sp.csr_array(X), X[:, :4].sum(axis=1) + rng.normal(size=n)


MODELS = {
    "tall": lambda: lf.lasso(*make_data(40, 15)),
    "wide": lambda: lf.lasso(*make_data(30, 700)),
    "sparse": lambda: lf.lasso(*make_data(40, 400, 0.4), sample_weight=np.arange(40) % 3),
    "unpenalized columns": lambda: lf.Model(
        *make_data(25, 300), [lf.L1(weights=np.arange(300) % 100)], intercept=False
    ),
    "signed": lambda: lf.generalized_lasso(*make_data(20, 6), np.diag([1, -2, 3, -1, 1, 2])[::-1]),
    "chain": lambda: lf.generalized_lasso(*make_data(40, 20), lf.chain(20)),
    "wide chain": lambda: lf.Model(
        *make_data(15, 300), [lf.L1(lf.chain(300), weights=1 + np.arange(299) / 99)]
    ),
}


def trace_model(model):
    problem = model.canonical.problem
    return lars.trace_lars(problem.quadratic, problem.penalties[0].operator, 0, 0.0)


@pytest.mark.parametrize("name", MODELS)
def test_lars_agrees_with_the_general_homotopy(name):
    model = MODELS[name]()
    canonical = model.canonical
    actual = trace_model(model)
    expected = trace_homotopy(canonical.problem, canonical.select_varying_term(0, None)[1], 0, 0.0)
    for attribute in "lam", "radius", "loss", "df":
        assert getattr(actual, attribute) == pytest.approx(getattr(expected, attribute), rel=1e-7, abs=1e-9)
    assert np.allclose(list(actual.iter_coefs()), list(expected.iter_coefs()), rtol=1e-7, atol=1e-9)
    row_count = canonical.problem.penalties[0].operator.shape[0]
    knot_index = len(actual.lam) // 2
    assert np.array_equal(
        actual.sign_changes.compute_signs(knot_index, row_count),
        expected.sign_changes.compute_signs(knot_index, row_count),
    )


def test_columns_that_the_screen_misses_are_found(monkeypatch):
    model = MODELS["wide"]()
    expected = trace_model(model)
    monkeypatch.setattr(lars, "MIN_SCREENED_COLUMNS", 3)
    monkeypatch.setattr(lars, "MAX_STORED_COEFFICIENTS", 0)
    actual = trace_model(model)
    assert actual.lam == pytest.approx(expected.lam)
    assert np.allclose(list(actual.iter_coefs()), list(expected.iter_coefs()))


def test_a_duplicate_column_is_left_to_the_general_homotopy():
    X, y = make_data(30, 400)
    X[:, -1] = X[:, 2]
    with pytest.raises(FastPathError):
        trace_model(lf.lasso(X, y))
    coef = lf.lasso(X, y).path(0.5).coef
    assert coef[-1, 2] > 0
    assert coef[:, -1] == pytest.approx(coef[:, 2])


def test_a_wrong_knot_fails_the_check(monkeypatch):
    compute_knot_batch = lars.compute_knot_batch

    def compute_perturbed_batch(*arguments):
        batch = compute_knot_batch(*arguments)
        batch.coefs[3] *= 1 + 1e-8
        return batch

    monkeypatch.setattr(lars, "compute_knot_batch", compute_perturbed_batch)
    with pytest.raises(FastPathError):
        trace_model(MODELS["tall"]())


def test_no_path_of_an_l1_term_loads_the_compiler():
    code = (
        "import sys, l1forms as lf\n"
        "for X in None, [[1, 2, 0], [3, 1, 1], [0, 2, 5]]:\n"
        "    for D in None, lf.chain(3), lf.trend(3):\n"
        "        lf.Model(X, [1, 5, 2], [lf.L1(D)]).path().at(lam=0.1)\n"
        "sys.exit('numba' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("shape", [(40, 8), (15, 30), (25, 300)])
@pytest.mark.parametrize("has_mixed_signs", [False, True])
def test_path_with_sign_constraints_is_exact(shape, has_mixed_signs):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape) + rng.standard_normal((shape[0], 1))
    y = X[:, :6] @ np.resize([2.0, -1.0], 6) + rng.standard_normal(shape[0])
    bounds = Bounds(0, np.inf)
    if has_mixed_signs:
        lower, upper = ([0, -np.inf, -np.inf], [np.inf, 0, np.inf])
        bounds = Bounds(np.resize(lower, shape[1]), np.resize(upper, shape[1]))
    model = lf.lasso(X, y, constraints=bounds)
    path = model.path()
    assert path.exact
    assert path.lam[0] == pytest.approx(model.lam_max())
    assert path.radius[-1] == pytest.approx(model.radius_max())
    for index in range(0, len(path.lam) - 1, 3):
        fit = model.solve(lam=path.lam[index : index + 2].mean())
        assert path.coef[index : index + 2].mean(axis=0) == pytest.approx(fit.coef, abs=1e-9)
        assert path.df[index + 1] == fit.df
        assert path.at(radius=fit.norm).coef == pytest.approx(fit.coef, abs=1e-9)


def test_path_is_one_knot_if_the_signs_exclude_every_column():
    X = np.random.default_rng(0).uniform(1, 2, (10, 3))
    path = lf.lasso(X, -X[:, 0], intercept=False, constraints=Bounds(0, np.inf)).path()
    assert path.lam.tolist() == [0.0]
    assert not path.coef.any()
