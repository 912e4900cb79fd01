"""The interior-point warm start of the working set, for fits that nearly interpolate y."""

import numpy as np
import pytest
import scipy.sparse as sp

import l1forms as lf
from l1forms.solvers.working_set import solver as working_set
from l1forms.solvers.working_set.central_path import follow_central_path

ROW_COUNT = 40
COLUMN_COUNT = 240
LABELS = {
    "lasso": np.arange(COLUMN_COUNT),
    "groups": np.arange(COLUMN_COUNT) % 60,
    "mixed": np.minimum(np.arange(COLUMN_COUNT), 90 + np.arange(COLUMN_COUNT) // 6),
}


def build_model(labels, layout=np.asarray, **options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, COLUMN_COUNT)) + rng.normal(size=(ROW_COUNT, 1))
    X *= (rng.random(X.shape) < 0.5) * 10 ** rng.uniform(2, 3, COLUMN_COUNT)
    return lf.group_lasso(
        layout(X), 5 + X[:, :8].sum(axis=1) + 300 * rng.normal(size=ROW_COUNT), labels, **options
    )


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("layout", [np.asarray, sp.csc_array])
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"sample_weight": np.arange(ROW_COUNT) % 4}])
def test_both_forms_approximate_the_minimizer(labels, layout, options):
    model = build_model(LABELS[labels], layout, **options)
    solution = model.solve(lam=1e-4 * model.lam_max(), solver="clarabel").optimum
    problem = solution.problem
    order, starts, term_weights = working_set.build_column_blocks(problem.penalties, COLUMN_COUNT)
    weights = term_weights[0].sum(axis=0)
    for radius in None, solution.compute_norm(0):
        coef, lam = follow_central_path(
            problem.quadratic, order, starts, weights, solution.get_lam(0), radius
        )
        np.testing.assert_allclose(coef, solution.coef, atol=1e-3 * np.abs(solution.coef).max())
        assert lam == pytest.approx(solution.get_lam(0), rel=1e-2)


@pytest.mark.parametrize("form", ["lam", "radius"])
def test_rounds_restart_from_the_central_path(form, monkeypatch):
    calls = []

    def record_call(*args):
        calls.append(args)
        return follow_central_path(*args)

    model = build_model(LABELS["groups"], weights=np.arange(60) % 30)
    lam = 1e-5 * model.lam_max()
    expected = model.solve(lam=lam, solver="clarabel")
    monkeypatch.setattr(working_set, "follow_central_path", record_call)
    monkeypatch.setattr(working_set, "CENTRAL_PATH_BUDGET", 1e-6)
    fit = model.solve(**{form: lam if form == "lam" else expected.norm}, solver="native")
    assert len(calls) == 1
    assert fit.solver == "working set"
    np.testing.assert_allclose(fit.coef, expected.coef, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_few_columns_in_mixed_units_near_interpolation(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(15, 60)) * 10 ** rng.uniform(-2.5, 2.5, 60)
    model = lf.group_lasso(X, rng.normal(size=15), np.arange(60) // 3)
    lam = 1e-10 * model.lam_max()
    expected = model.solve(lam=lam, solver="clarabel").coef
    np.testing.assert_allclose(model.solve(lam=lam, solver="native").coef, expected, atol=1e-6)
