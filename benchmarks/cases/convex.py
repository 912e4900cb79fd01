"""Users' own penalties on the general route, against plain CVXPY with Clarabel, which certifies nothing."""

from functools import partial

import numpy as np
from case import Case, Data, Peer, add_noise, draw_design, make_suboptimality_metric

QUANTILE_LEVEL = 0.3


def build_penalty(name: str, b):
    import cvxpy as cp

    if name == "L-infinity":
        return cp.norm_inf(b)
    return cp.dotsort(cp.abs(b), np.linspace(2, 1, b.size))


def build_loss(data: Data, residuals):
    import cvxpy as cp

    if data.is_quantile:
        return (
            cp.sum(cp.maximum(QUANTILE_LEVEL * residuals, (QUANTILE_LEVEL - 1) * residuals)) / residuals.size
        )
    return cp.sum_squares(residuals) / (2 * residuals.size)


def build_model(data: Data):
    import l1forms as lf

    loss = lf.Quantile(QUANTILE_LEVEL) if data.is_quantile else "rss/2n"
    return lf.Model(data.X, data.y, lf.Convex(partial(build_penalty, data.penalty)), loss=loss)


def make_data(n: int, p: int, penalty: str, is_quantile: bool = False) -> Data:
    rng = np.random.default_rng(0)
    X = draw_design(rng, n, p)
    y = 1 + add_noise(rng, X @ rng.standard_normal(p))
    data = Data(X=X, y=y, penalty=penalty, is_quantile=is_quantile)
    fit = build_model(data).solve(fraction=0.5)
    data.radius = fit.radius
    data.lam = fit.lam
    return data


def compute_objective(data: Data, solution: np.ndarray) -> float:
    """Return the Lagrangian at the intercept and coefficients in `solution`."""
    import cvxpy as cp

    b = cp.Constant(solution[1:])
    loss = build_loss(data, data.y - solution[0] - data.X @ b)
    return float((loss + data.lam * build_penalty(data.penalty, b)).value)


def solve_constrained(data: Data) -> np.ndarray:
    fit = build_model(data).solve(radius=data.radius)
    return np.append(fit.intercept, fit.coef)


def solve_with_cvxpy(data: Data) -> np.ndarray:
    import cvxpy as cp

    b = cp.Variable(data.X.shape[1])
    intercept = cp.Variable()
    loss = build_loss(data, data.y - intercept - data.X @ b)
    penalty = build_penalty(data.penalty, b)
    cp.Problem(cp.Minimize(loss), [penalty <= data.radius]).solve("CLARABEL")
    return np.append(intercept.value, b.value)


CASES = [
    Case(
        f"{penalty}{', quantile loss' if is_quantile else ''} {n} x {p}, by radius",
        partial(make_data, n, p, penalty, is_quantile),
        solve_constrained,
        {"CVXPY": Peer(solve_with_cvxpy, target_speedup)},
        make_suboptimality_metric(compute_objective),
    )
    for n, p, penalty, is_quantile, target_speedup in [
        (100, 20, "L-infinity", False, 0.5),
        (100, 20, "SLOPE", False, 0.5),
        (100, 20, "L-infinity", True, 0.5),
        (5000, 100, "L-infinity", False, 5),
    ]
]
