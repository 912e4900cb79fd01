"""Ties among the repeated columns of a large support, as among the rare words of a document-term matrix."""

from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import l1forms as lf
from l1forms.linalg import factorization
from l1forms.linalg.basis import SubsetBasis
from l1forms.optimality.active_set import refine_candidate
from l1forms.problem import row_space
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.problem import Candidate, Hyperparameters


@pytest.mark.parametrize("loss", ["rss/2n", "logistic"])
@pytest.mark.parametrize(("row_count", "support_sizes"), [(600, range(100, 1000)), (3000, range(1001, 3000))])
def test_repeated_sparse_columns_share_their_coefficient(loss, row_count, support_sizes, monkeypatch):
    rng = np.random.default_rng(0)
    p = 3 * row_count // 2
    X = sp.random_array(
        (row_count, p), density=20 / row_count, rng=rng, data_sampler=rng.standard_normal
    ).tocsc()
    y = (X[:, :60] @ rng.normal(0, 3, 60) + rng.logistic(size=row_count) > 0).astype(float)
    model = lf.lasso(X, y, loss=loss)
    lam = model.lam_max() / 10
    expected = model.solve(lam=lam).coef.copy()
    expected[:30] /= 2
    select_rows = Mock(wraps=row_space._select_data_rows)
    monkeypatch.setattr(row_space, "_select_data_rows", select_rows)
    fit = lf.lasso(sp.hstack([X, X[:, :30]]), y, loss=loss).solve(lam=lam)
    assert np.count_nonzero(fit.coef) in support_sizes
    assert_allclose(fit.coef, np.r_[expected, expected[:30]], atol=1e-9)
    assert len(select_rows.call_args.args[1]) == 2 * np.count_nonzero(expected[:30]) > 0


def test_integer_dependencies_give_the_solver_of_the_svd(monkeypatch):
    rng = np.random.default_rng(1)
    X = rng.integers(0, 5, (200, 60)) * 10.0 ** rng.integers(0, 4, 60)
    X = np.c_[X[:, 7], np.zeros(200), X, X[:, 1] + X[:, 2] - 2 * X[:, 3]]
    weights, basis = rng.uniform(1, 2, 200), SubsetBasis(np.arange(63), 63)
    with monkeypatch.context() as patch:
        patch.setattr(factorization, "compute_svd", Mock(side_effect=AssertionError))
        actual = QuadraticModel(X, np.zeros(200), weights, True).factorize_hessian(basis)
    monkeypatch.setattr("l1forms.problem.least_squares.MIN_REDUCED_FACE_DIMENSION", np.inf)
    quadratic = QuadraticModel(X, np.zeros(200), weights, True)
    expected = quadratic.factorize_hessian(basis)
    scales = factorization.replace_zeros(quadratic.design.column_norms)
    v = scales * rng.normal(size=63)
    assert actual.is_singular()
    assert_allclose(
        actual.project_null_space(v) / scales, expected.project_null_space(v) / scales, atol=1e-10
    )
    v = quadratic.gram @ (v / scales**2)
    assert_allclose(quadratic.gram @ actual.solve(v) / scales, v / scales, atol=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_newton_steps_on_nearly_equal_columns_end_at_the_minimizer_from_any_start(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 6))
    difference = 3e-8 * rng.normal(size=60)
    X[:, 1] = X[:, 0] + difference
    y = X[:, 2] + rng.normal(size=60)
    model = lf.group_lasso(X, y, [0, 0, 1, 1, 2, 2], loss="rss/2", intercept=False)
    lam = 1e-9
    # In the variables b0 + b1 and b1 - b0, the first group's norm is |b1 - b0| to 14 digits.
    Z = np.c_[(X[:, 0] + X[:, 1]) / 2, (X[:, 1] - X[:, 0]) / 2, X[:, 2:]]
    Q, R = np.linalg.qr(Z)
    sign = np.sign(np.linalg.solve(R, Q.T @ y)[1])
    expected = np.linalg.solve(R, Q.T @ y - np.linalg.solve(R.T, lam * sign * np.eye(6)[1]))[1]
    for start in rng.normal(size=(10, 6)):
        candidate = Candidate(start, [lam])
        coef = refine_candidate(
            model.canonical.problem, Hyperparameters((lam,), (None,)), candidate
        ).iterate.coef
        assert coef[1] - coef[0] == pytest.approx(expected, rel=1e-5)
