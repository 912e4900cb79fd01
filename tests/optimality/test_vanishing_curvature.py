"""Nearly separated tables, in which some levels have almost no curvature at the minimizer."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import lsq_linear

import l1forms as lf


def draw_table(seed):
    """Return a table whose numeric column nearly separates y, its loss, and two small values of lam."""
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([15, 25, 60]))
    x = rng.normal(size=row_count)
    ages = pd.Categorical(rng.geometric(0.4, row_count).clip(1, 8), ordered=True)
    X = pd.DataFrame({"age": ages, "zone": pd.Categorical(rng.geometric(0.5, row_count).clip(1, 5)), "x": x})
    loss = "poisson" if seed % 3 == 2 else "logistic"
    y = (
        rng.poisson(np.exp(2 * x - 2))
        if loss == "poisson"
        else rng.random(row_count) < 1 / (1 + np.exp(-4 * x))
    )
    return X, y.astype(float), loss, 10 ** rng.uniform(-8, -3, 2)


@pytest.mark.parametrize("seed", [30, 31, 49, 127])
def test_the_gradient_is_cancelled_by_duals_with_the_signs_of_the_differences(seed):
    X, y, loss, lams = draw_table(seed)
    builder = lf.stack(lf.chain("age"), lf.all_pairs("zone"))
    D = builder.over(X).matrix.toarray()
    columns = np.column_stack([pd.get_dummies(X.age), pd.get_dummies(X.zone), X.x])
    for lam in lams:
        fit = lf.generalized_lasso(X, y, builder, loss=loss).solve(lam=lam)
        differences = D @ fit.coef
        is_fused = differences == 0
        residual = columns.T @ (fit.fitted - y) / (len(y) * lam) + D.T @ np.sign(differences)
        duals = lsq_linear(D[is_fused].T, -residual, (-1, 1), method="bvls").x
        np.testing.assert_allclose(residual + D[is_fused].T @ duals, 0, atol=1e-5)
