"""Cross-validation with five folds on the default grid, followed by a refit at the best penalty."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from case import TOLERANCES, Case, Data, DataFactory, Peer, add_noise, draw_design

FOLD_COUNT = 5
GRID_SIZE = 50

PENALTIES = {  # Functions of the cvxpy module and of D b.
    "L1": lambda cp, v: cp.norm1(v),
    "L-infinity": lambda cp, v: cp.norm(v, "inf"),
    "sum of 5 largest": lambda cp, v: cp.sum_largest(cp.abs(v), 5),
}

Solution = tuple[np.ndarray, np.ndarray]  # Held-out errors by fold and penalty, and the refit coefficients.


def make_data(n: int, p: int, use_chain: bool = False, penalty: str = "L1") -> Data:
    """Return data with the default folds and grid of l1forms. `penalty` is a key of PENALTIES."""
    rng = np.random.default_rng(0)
    X = draw_design(rng, n, p)
    if use_chain:
        coef = np.repeat(rng.standard_normal(10), p // 10)
        D = np.diff(np.eye(p), axis=0)
    else:
        support_size = min(p // 4, n // 10)
        coef = rng.standard_normal(p) * (rng.permutation(p) < support_size)
        D = None
    return add_folds_and_grid(Data(X=X, y=1 + add_noise(rng, X @ coef), D=D, penalty=penalty, groups=None))


def make_group_data(n: int, p: int, group_size: int, stride: int) -> Data:
    """Return data for groups that start every `stride` columns. The first three have nonzero coefficients."""
    rng = np.random.default_rng(0)
    X = draw_design(rng, n, p)
    groups = [list(range(start, start + group_size)) for start in range(0, p - group_size + 1, stride)]
    coef = rng.standard_normal(p) * (np.arange(p) <= groups[2][-1])
    return add_folds_and_grid(Data(X=X, y=1 + add_noise(rng, X @ coef), groups=groups))


def add_folds_and_grid(data: Data) -> Data:
    """Return `data` with the default folds and grid of l1forms."""
    import l1forms as lf

    result = lf.cross_validate(build_model(data), FOLD_COUNT, GRID_SIZE)
    data.folds = [tuple(fold) for fold in result.splits]
    data.grid = result.grid
    return data


def make_named_data(objective: str, n: int, p: int = 0) -> Data:
    """Return data for a key of `build_named_model`, with its default folds and grid. A trend has no X."""
    import l1forms as lf

    rng = np.random.default_rng(0)
    X = draw_design(rng, n, p) if p else None
    if X is None:
        mean = np.interp(np.linspace(0, 1, n), np.linspace(0, 1, 8), rng.standard_normal(8))
    else:
        mean = X @ np.repeat(rng.standard_normal(20) * (np.arange(20) % 4 == 0), p // 20)
    data = Data(X=X, y=1 + add_noise(rng, mean), objective=objective)
    result = lf.cross_validate(build_named_model(data), FOLD_COUNT)
    data.folds = [tuple(fold) for fold in result.splits]
    data.axes = list(result.axes)
    data.grid = result.grid
    return data


def build_named_model(data: Data) -> Any:
    from scipy.optimize import Bounds

    import l1forms as lf

    constructors = {
        "non-negative lasso": partial(lf.lasso, constraints=Bounds(0, np.inf)),
        "ridge": lf.ridge,
        "fused lasso": lf.fused_lasso,
        "trend": partial(lf.generalized_lasso, D=lf.trend()),
    }
    return constructors[data.objective](data.X, data.y)


def solve_named_with_l1forms(data: Data) -> Solution:
    import l1forms as lf

    result = lf.cross_validate(build_named_model(data), data.folds, data.axes)
    return result.fold_errors, result.best.coef


def solve_with_ridge_svd(data: Data) -> Solution:
    """Repeat y as one target for each lam, so that scikit-learn needs one SVD for each fold."""
    from sklearn.linear_model import Ridge

    fold_errors = []
    for train, test in data.folds:
        targets = np.repeat(data.y[train, None], len(data.grid), axis=1)
        predictions = (
            Ridge(np.array(data.grid), solver="svd").fit(data.X[train], targets).predict(data.X[test])
        )
        fold_errors.append(np.mean((data.y[test, None] - predictions) ** 2, axis=0))
    best_lam = data.grid[np.mean(fold_errors, axis=0).argmin()]
    return np.array(fold_errors), Ridge(best_lam).fit(data.X, data.y).coef_


def iter_named_cvxpy_fits(data: Data, rows: Any, grid: Any) -> Iterator[tuple[Any, Any]]:
    """Yield (coef, the predictions for all rows) at each point of `grid`, for a fused lasso or a trend."""
    import cvxpy as cp

    if data.X is None:
        predictions = coef = cp.Variable(len(data.y))
        norms = [cp.norm1(cp.diff(coef, 2))]
    else:
        coef = cp.Variable(data.X.shape[1])
        predictions = cp.Variable() + data.X @ coef
        norms = [cp.norm1(coef), cp.norm1(cp.diff(coef))]
    lam = cp.Parameter(len(norms), nonneg=True)
    residuals = data.y[rows] - predictions[rows]
    problem = cp.Problem(
        cp.Minimize(cp.sum_squares(residuals) / (2 * residuals.size) + lam @ cp.hstack(norms))
    )
    for point in grid:
        lam.value = np.atleast_1d(point)
        problem.solve(solver="CLARABEL")
        yield coef.value, predictions.value


def solve_named_with_cvxpy(data: Data) -> Solution:
    fold_errors = np.empty((len(data.folds), len(data.grid)))
    for fold_index, (train, test) in enumerate(data.folds):
        for grid_index, (_, predictions) in enumerate(iter_named_cvxpy_fits(data, train, data.grid)):
            fold_errors[fold_index, grid_index] = np.mean((data.y - predictions)[test] ** 2)
    best_point = data.grid[fold_errors.mean(axis=0).argmin()]
    coef, _ = next(iter_named_cvxpy_fits(data, slice(None), [best_point]))
    return fold_errors, coef


def build_model(data: Data) -> Any:
    import l1forms as lf

    if data.groups is not None:
        return lf.Model(data.X, data.y, lf.GroupL2(data.groups))
    if data.penalty != "L1":
        import cvxpy as cp

        return lf.Model(data.X, data.y, lf.Convex(partial(PENALTIES[data.penalty], cp), data.D))
    return lf.lasso(data.X, data.y) if data.D is None else lf.generalized_lasso(data.X, data.y, data.D)


def solve_with_l1forms(data: Data) -> Solution:
    import l1forms as lf

    result = lf.cross_validate(build_model(data), data.folds, data.grid)
    return result.fold_errors, result.best.coef


def solve_with_lasso_cv(data: Data, tolerance: float, positive: bool = False) -> Solution:
    from sklearn.linear_model import LassoCV

    estimator = LassoCV(alphas=data.grid, cv=data.folds, tol=tolerance, max_iter=100_000, positive=positive)
    estimator.fit(data.X, data.y)
    return estimator.mse_path_.T, estimator.coef_


def iter_adelie_fits(data: Data, rows: Any, grid: Any, tolerance: float) -> Iterator[tuple[Any, Any]]:
    """Yield (coef, intercept) at each lam in `grid`, from one path. `cv_grpnet` takes no folds or grid."""
    import adelie as ad

    state = ad.grpnet(
        np.asfortranarray(data.X[rows]),
        ad.glm.gaussian(data.y[rows]),
        groups=np.array([group[0] for group in data.groups]),
        lmda_path=np.array(grid),
        tol=tolerance**1.5,  # adelie's tol bounds a squared change.
        early_exit=False,
        progress_bar=False,
    )
    return zip(state.betas.toarray(), state.intercepts, strict=True)


def solve_with_adelie(data: Data, tolerance: float) -> Solution:
    return cross_validate_fits(data, partial(iter_adelie_fits, tolerance=tolerance))


def iter_cvxpy_fits(data: Data, rows: Any, grid: Any) -> Iterator[tuple[Any, Any]]:
    """Yield (coef, intercept) at each lam in `grid`. The problem compiles once, with lam as a parameter."""
    import cvxpy as cp

    X = data.X[rows]
    y = data.y[rows]
    coef = cp.Variable(X.shape[1])
    intercept = cp.Variable()
    lam = cp.Parameter(nonneg=True)
    loss = cp.sum_squares(y - intercept - X @ coef) / (2 * len(y))
    if data.groups is None:
        penalty = PENALTIES[data.penalty](cp, coef if data.D is None else data.D @ coef)
    else:
        penalty = sum(np.sqrt(len(group)) * cp.norm(coef[group]) for group in data.groups)
    problem = cp.Problem(cp.Minimize(loss + lam * penalty))
    for value in grid:
        lam.value = value
        problem.solve()
        yield coef.value, intercept.value


def solve_with_cvxpy(data: Data) -> Solution:
    return cross_validate_fits(data, iter_cvxpy_fits)


def cross_validate_fits(data: Data, iter_fits: Callable[..., Iterator[tuple[Any, Any]]]) -> Solution:
    fold_errors = np.empty((len(data.folds), len(data.grid)))
    for fold_index, (train, test) in enumerate(data.folds):
        fits = iter_fits(data, train, data.grid)
        for grid_index, (coef, intercept) in enumerate(fits):
            residual = data.y[test] - intercept - data.X[test] @ coef
            fold_errors[fold_index, grid_index] = np.mean(residual**2)
    best_lam = data.grid[fold_errors.mean(axis=0).argmin()]
    coef, _ = next(iter_fits(data, slice(None), [best_lam]))
    return fold_errors, coef


def compute_fold_discrepancy(_: Data, solution: Solution, reference: Solution) -> float:
    """Return the square of the maximum relative difference in a held-out error.

    An objective error of eps causes an error of about sqrt(eps) in the coefficients and held-out errors.
    """
    return float(np.abs(solution[0] / reference[0] - 1).max() ** 2)


def compute_minimum_discrepancy(_: Data, solution: Solution, reference: Solution) -> float:
    """Return the squared relative difference in the minimum error, for a peer that has no tie rule."""
    return float((solution[0].mean(axis=0).min() / reference[0].mean(axis=0).min() - 1) ** 2)


def make_named_case(objective: str, n: int, p: int, peers: dict[str, Peer]) -> Case:
    name = f"{FOLD_COUNT} folds, default grid, {objective} " + (f"{n} x {p}" if p else f"of {n} points")
    metric = compute_fold_discrepancy if p else compute_minimum_discrepancy
    return Case(name, partial(make_named_data, objective, n, p), solve_named_with_l1forms, peers, metric)


def make_case(name: str, data_factory: DataFactory, peers: dict[str, Peer]) -> Case:
    full_name = f"{FOLD_COUNT} folds, {GRID_SIZE} penalties, {name}"
    return Case(full_name, data_factory, solve_with_l1forms, peers, compute_fold_discrepancy)


LASSO_PEERS = {"LassoCV": Peer(solve_with_lasso_cv, 2, TOLERANCES)}
NONNEGATIVE_PEERS = {"LassoCV": Peer(partial(solve_with_lasso_cv, positive=True), 2, TOLERANCES)}
RIDGE_PEERS = {"Ridge, one SVD a fold": Peer(solve_with_ridge_svd, 2)}
NAMED_PEERS = {"CVXPY loop": Peer(solve_named_with_cvxpy, 20)}
CHAIN_PEERS = {"CVXPY loop": Peer(solve_with_cvxpy, 20)}
CONVEX_PEERS = {"CVXPY loop": Peer(solve_with_cvxpy, 5)}
GROUP_PEERS = {"adelie": Peer(solve_with_adelie, 2, TOLERANCES, environment="adelie")}
CASES = [
    make_case("lasso 2000 x 100", partial(make_data, 2000, 100), LASSO_PEERS),
    make_case("lasso 100 x 20", partial(make_data, 100, 20), LASSO_PEERS),
    make_case("lasso 200 x 1000", partial(make_data, 200, 1000), LASSO_PEERS),
    make_named_case("non-negative lasso", 2000, 200, NONNEGATIVE_PEERS),
    make_named_case("ridge", 2000, 200, RIDGE_PEERS),
    make_named_case("ridge", 300, 3000, RIDGE_PEERS),
    make_named_case("fused lasso", 60, 100, NAMED_PEERS),
    make_named_case("fused lasso", 100, 400, NAMED_PEERS),
    make_named_case("trend", 2000, 0, NAMED_PEERS),
    make_case("chain D, X 2000 x 100", partial(make_data, 2000, 100, use_chain=True), CHAIN_PEERS),
    make_case("group lasso 300 x 3000", partial(make_group_data, 300, 3000, 10, 10), GROUP_PEERS),
    make_case("group lasso 2000 x 300", partial(make_group_data, 2000, 300, 10, 10), GROUP_PEERS),
    make_case("overlapping groups 400 x 40", partial(make_group_data, 400, 40, 8, 4), CHAIN_PEERS),
    *(
        make_case(f"{penalty} {n} x {p}", partial(make_data, n, p, penalty=penalty), CONVEX_PEERS)
        for penalty in ("L-infinity", "sum of 5 largest")
        for n, p in ((100, 20), (2000, 100))
    ),
]
