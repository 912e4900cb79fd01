"""A lasso on a wide sparse X, far below lam_max, where the support has nearly n columns."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog

import l1forms as lf
from l1forms.optimality import tie_breaking
from l1forms.problem import least_squares
from l1forms.solvers.working_set.newton import NewtonSystem

RNG = np.random.default_rng(0)
X = sp.random_array((80, 3000), density=0.05, format="csc", rng=RNG, data_sampler=RNG.standard_normal)
Y = RNG.standard_normal(80)


def test_saturated_support_is_factorized_above_the_usual_dimension(monkeypatch):
    monkeypatch.setattr(least_squares, "MAX_DENSE_FACE_DIMENSION", 72)
    monkeypatch.setattr(NewtonSystem, "_build_iterative_solver", lambda _: pytest.fail("conjugate gradients"))
    expected = lf.lasso(X.toarray(), Y)
    lam = expected.lam_max() / 1e4
    fit = lf.lasso(X, Y).solve(lam=lam, solver="native")
    assert np.count_nonzero(fit.coef) > 72
    np.testing.assert_allclose(fit.coef, expected.solve(lam=lam, solver="native").coef, atol=1e-9)


def test_radius_max_is_found_where_a_tiny_lam_cannot_prove_uniqueness(monkeypatch):
    monkeypatch.setattr(tie_breaking, "LAST_SEGMENT_FRACTIONS", (1e-9,))
    monkeypatch.setattr(tie_breaking, "minimize_norms", lambda *_: pytest.fail("the linear program"))
    expected = linprog(np.ones(6000), A_eq=sp.hstack([X, -X]), b_eq=Y).fun
    assert lf.lasso(X, Y, intercept=False).radius_max() == pytest.approx(expected, rel=1e-9)
