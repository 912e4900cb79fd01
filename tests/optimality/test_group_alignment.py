"""Ties between equal groups are found at any lam, although the error of a direction grows as 1 / lam."""

import numpy as np
import pytest
from scipy.optimize import Bounds

import l1forms as lf

GROUP_SIZE = 3
GROUP_COUNT = 12
LABELS = np.arange(GROUP_SIZE * GROUP_COUNT) // GROUP_SIZE


def make_data(row_count, seed, *, has_duplicate=True):
    """Return X and y. The last group of X is a copy of the first."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, len(LABELS)))
    if has_duplicate:
        X[:, -GROUP_SIZE:] = X[:, :GROUP_SIZE]
    return X, X[:, :6] @ rng.uniform(1, 3, 6) + rng.normal(size=row_count)


def build_model(kind, X, y):
    if kind == "sparse group":
        return lf.Model(X, y, [lf.GroupL2(LABELS), lf.L1()])
    if kind == "overlapping":
        return lf.Model(
            X, y, [lf.GroupL2([*np.arange(len(LABELS)).reshape(-1, GROUP_SIZE).tolist(), [3, 6]])]
        )
    return lf.group_lasso(X, y, LABELS, constraints=Bounds(0, np.inf) if kind == "non-negative" else None)


@pytest.mark.parametrize("kind", ["plain", "sparse group", "overlapping", "non-negative"])
@pytest.mark.parametrize("row_count", [20, 80])
@pytest.mark.parametrize("lam", [1e-4, 1e-7, 1e-10])
def test_duplicated_groups_share_their_coefficients(kind, row_count, lam):
    model = build_model(kind, *make_data(row_count, 0))
    solver = "auto" if kind == "overlapping" else "native"
    fit = model.solve(lam=[lam, lam] if kind == "sparse group" else lam, solver=solver)
    assert not fit.unique
    assert fit.coef[:GROUP_SIZE].any()
    np.testing.assert_allclose(fit.coef[-GROUP_SIZE:], fit.coef[:GROUP_SIZE], atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_rotated_copy_of_a_group_is_a_tie(seed):
    X, y = make_data(80, seed)
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(GROUP_SIZE, GROUP_SIZE)))[0]
    X[:, -GROUP_SIZE:] = X[:, :GROUP_SIZE] @ rotation
    fit = lf.group_lasso(X, y, LABELS).solve(lam=1e-6, solver="native")
    assert not fit.unique
    np.testing.assert_allclose(rotation @ fit.coef[-GROUP_SIZE:], fit.coef[:GROUP_SIZE], atol=1e-6)


@pytest.mark.parametrize("row_count", [20, 80])
@pytest.mark.parametrize("lam", [1e-7, 1e-11])
def test_distinct_groups_are_unique_at_a_tiny_lam(row_count, lam):
    X, y = make_data(row_count, 0, has_duplicate=False)
    assert lf.group_lasso(X, y, LABELS).solve(lam=lam, solver="native").unique


@pytest.mark.parametrize("lam", [1e-13, 1e-20])
def test_lam_below_rounding_error_gives_the_end_of_the_path(lam):
    rng = np.random.default_rng(0)
    model = lf.group_lasso(rng.normal(size=(40, 200)), rng.normal(size=40), np.arange(200) // 10)
    expected = model.solve(lam=1e-8, solver="native").coef
    np.testing.assert_allclose(model.solve(lam=lam, solver="native").coef, expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("lam_fraction", [1e-2, 1e-6])
def test_duplicated_groups_with_mixed_units_are_tied(seed, lam_fraction):
    X, y = make_data(80, seed)
    model = lf.group_lasso(X * np.tile([1.0, 3e-3, 1e-3], GROUP_COUNT), y, LABELS)
    fit = model.solve(lam=lam_fraction * model.lam_max(), solver="native")
    assert not fit.unique
    np.testing.assert_allclose(fit.coef[-GROUP_SIZE:], fit.coef[:GROUP_SIZE], rtol=1e-5)
