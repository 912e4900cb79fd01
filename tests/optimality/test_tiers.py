"""Wide designs with row weights over 25 decades, against Gauss-Jordan elimination in 200 digits."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose

import l1forms as lf

to_decimal = np.vectorize(lambda value: Decimal(float(value)), otypes=[object])


def pivot_table(table, row, column):
    pivot_row = table[row] / table[row, column]
    table -= np.outer(table[:, column], pivot_row)
    table[row] = pivot_row


def solve_squared_precisely(X, y, D, weights, lam):
    with localcontext(prec=200):
        X, y, D, weights = map(to_decimal, (X, y, D, weights))
        table = np.column_stack([X.T @ X + Decimal(lam) * D.T @ (weights[:, None] * D), X.T @ y])
        for index in range(len(table)):
            pivot_table(table, index, index)
        return table[:, -1].astype(float)


def solve_basis_pursuit(X, y, weights):
    """Return the b of least weighted L1 norm with X b = y, by the simplex method."""
    with localcontext(prec=200):
        table = to_decimal(np.column_stack([X, y]))
        weights = to_decimal(weights)
        basis = np.arange(len(y))
        for index in basis:
            pivot_table(table, index, index)
        while True:
            signs = np.sign(table[:, -1])
            dual_ratios = (weights[basis] * signs) @ table[:, :-1] / weights
            column = np.abs(dual_ratios).argmax()
            if abs(dual_ratios[column]) < 1 + Decimal("1e-50"):
                break
            direction = table[:, column] * np.sign(dual_ratios[column])
            rows = np.flatnonzero(direction * signs > 0)
            row = rows[(table[rows, -1] / direction[rows]).argmin()]
            pivot_table(table, row, column)
            basis[row] = column
    coef = np.zeros(X.shape[1])
    coef[basis] = table[:, -1].astype(float)
    return coef


def draw_problem(seed, row_count, column_count, weight_count):
    rng = np.random.default_rng(seed)
    weights = 10 ** rng.uniform(-3, 22, weight_count)
    return rng.normal(size=(row_count, column_count)), rng.normal(size=row_count), weights


@pytest.mark.parametrize("lam", [0, 1e-15, 1e-9])
@pytest.mark.parametrize("builder", [None, lf.chain(24), lf.grid((4, 6))], ids=["ridge", "chain", "grid"])
@pytest.mark.parametrize("seed", range(3))
def test_squared_term_matches_extended_precision(seed, builder, lam):
    D = np.eye(24) if builder is None else builder.matrix.toarray()
    X, y, weights = draw_problem(seed, 9, 24, len(D))
    model = lf.Model(X, y, lf.SquaredL2(builder, weights=weights), intercept=False, loss="rss")
    expected = solve_squared_precisely(X, y, D, weights, lam or 1e-70)
    assert_allclose(model.solve(lam=lam).coef, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("seed, shape", [*((seed, (12, 30)) for seed in range(25)), (0, (15, 200))])
def test_lasso_at_lam_zero_has_the_least_weighted_norm(seed, shape):
    X, y, weights = draw_problem(seed, *shape, shape[1])
    model = lf.Model(X, y, lf.L1(weights=weights), intercept=False)
    expected = solve_basis_pursuit(X, y, weights)
    assert_allclose(model.solve(lam=0).coef, expected, atol=1e-8)
    assert model.radius_max() == pytest.approx(weights @ np.abs(expected), rel=1e-8)
