"""Linear programs of long signals, which start from the Riccati interior-point method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import LinearConstraint

import l1forms as lf
from l1forms.optimality.conic import signal, solver

POINT_COUNT = signal.MIN_POINT_COUNT
RNG = np.random.default_rng(0)
Y = np.sin(np.linspace(0, 9, POINT_COUNT)) + 0.3 * RNG.normal(size=POINT_COUNT)
OPTIONS = {
    "plain": {},
    "weights with gaps": {
        "sample_weight": RNG.uniform(0.5, 2, POINT_COUNT) * (RNG.random(POINT_COUNT) > 0.1)
    },
    "monotone": {"constraints": LinearConstraint(lf.chain(POINT_COUNT).matrix, ub=0)},
}


def build_model(degree, **options):
    return lf.generalized_lasso(None, Y, lf.trend(degree=degree), loss=lf.Quantile(0.7), **options)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(("degree", "lam"), [(0, 0.00321), (1, 0.0321)])
def test_both_forms_agree_with_clarabel_without_running_it(degree, lam, options, monkeypatch):
    model = build_model(degree, **options)
    expected = model.solve(lam=lam, solver="clarabel")
    assert expected.solver == "clarabel"
    monkeypatch.delattr(solver, "solve_with_clarabel")
    assert_allclose(model.solve(lam=lam).coef, expected.coef, atol=1e-9)
    fit = model.solve(radius=expected.norm)
    assert_allclose(fit.coef, expected.coef, atol=1e-9)
    assert fit.lam_interval[0] <= lam * (1 + 1e-9) and lam * (1 - 1e-9) <= fit.lam_interval[1]


@pytest.mark.parametrize("degree", [1, 2])
def test_lam_max_is_the_threshold_of_a_zero_norm(degree):
    model = build_model(degree)
    lam_max = model.lam_max()
    assert model.solve(lam=1.0001 * lam_max).norm == 0
    assert model.solve(lam=0.9999 * lam_max).norm > 0
