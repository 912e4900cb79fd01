"""Logistic and Poisson models with an intercept: the lasso, the group lasso, and rating tables of factors."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from case import TOLERANCES, Case, Data, DataFactory, Peer, draw_design, make_suboptimality_metric

MAX_ITERATIONS = 100_000  # A limit that no peer reaches.
LEVEL_COUNTS = (40, 30, 25, 20, 15, 10, 6, 4)
FOLD_COUNT = 5
GRID_SIZE = 50

Solution = tuple[float, np.ndarray]  # The intercept and the coefficients.


def make_data(loss: str, n: int, p: int, lam_divisor: int, group_size: int = 1, density: float = 1.0) -> Data:
    """Return data at lam = lam_max / `lam_divisor`, with a linear predictor of standard deviation 2 or 1."""
    rng = np.random.default_rng(0)
    if density < 1:
        X = sp.random_array((n, p), density=density, format="csc", rng=rng, data_sampler=rng.standard_normal)
    else:
        X = draw_design(rng, n, p)
    support_size = 5 if group_size > 1 else min(p // 4, n // 25, 500)
    coef = np.zeros((p // group_size, group_size))
    coef[rng.choice(len(coef), support_size, replace=False)] = rng.standard_normal((support_size, group_size))
    eta = X @ coef.ravel()
    eta /= eta.std()
    y = (
        rng.random(n) < 1 / (1 + np.exp(-2 * eta))
        if loss == "logistic"
        else rng.poisson(np.exp(eta.clip(-4, 4)))
    )
    data = Data(X=X, y=y.astype(float), loss=loss, group_size=group_size, lam_divisor=lam_divisor)
    model = build_model(data)
    data.lam = model.lam_max() / lam_divisor
    data.radius = model.solve(lam=data.lam).norm
    return data


def build_model(data: Data) -> Any:
    import l1forms as lf

    if data.group_size == 1:
        return lf.lasso(data.X, data.y, loss=data.loss)
    return lf.group_lasso(data.X, data.y, np.arange(data.X.shape[1]) // data.group_size, loss=data.loss)


def solve_penalized(data: Data) -> Solution:
    fit = build_model(data).solve(lam=data.lam)
    return fit.intercept, fit.coef


def solve_constrained(data: Data) -> Solution:
    fit = build_model(data).solve(radius=data.radius)
    return fit.intercept, fit.coef


def compute_mean_loss(loss: str, y: np.ndarray, eta: np.ndarray) -> float:
    """Return half the mean deviance."""
    if loss == "logistic":
        return float(np.mean(np.logaddexp(0, eta) - y * eta))
    return float(np.mean(np.exp(eta) - y + y * (np.log(np.maximum(y, 1)) - eta)))


def compute_objective(data: Data, solution: Solution) -> float:
    intercept, coef = solution
    penalty = np.sqrt(data.group_size) * np.linalg.norm(coef.reshape(-1, data.group_size), axis=1).sum()
    return compute_mean_loss(data.loss, data.y, intercept + data.X @ coef) + data.lam * float(penalty)


def solve_with_skglm(data: Data, tolerance: float) -> Solution:
    from skglm.datafits import Logistic, Poisson
    from skglm.penalties import L1
    from skglm.solvers import ProxNewton

    X = sp.csc_matrix(data.X) if sp.issparse(data.X) else np.asfortranarray(data.X)
    datafit, y = (Logistic(), 2 * data.y - 1) if data.loss == "logistic" else (Poisson(), data.y)
    solver = ProxNewton(tol=tolerance, max_iter=1000, fit_intercept=True)
    parameters = solver.solve(X, y, datafit, L1(data.lam))[0]
    return parameters[-1], parameters[:-1]


def solve_with_adelie(data: Data, tolerance: float) -> Solution:
    import adelie as ad

    is_sparse = sp.issparse(data.X)
    X = ad.matrix.sparse(sp.csc_matrix(data.X)) if is_sparse else np.asfortranarray(data.X)
    # A short path is faster on a wide dense X, and a sparse Poisson fit diverges without one.
    is_wide = X.shape[1] > X.shape[0] and (not is_sparse or data.loss == "poisson")
    state = ad.grpnet(
        X,
        ad.glm.binomial(data.y) if data.loss == "logistic" else ad.glm.poisson(data.y),
        groups=np.arange(0, data.X.shape[1], data.group_size),
        lmda_path=data.lam * (np.geomspace(data.lam_divisor, 1, 6)[1:] if is_wide else np.ones(1)),
        tol=tolerance**1.5,  # adelie's tolerances bound a squared change.
        irls_tol=tolerance**1.5,
        early_exit=False,
        progress_bar=False,
    )
    if not len(state.intercepts):  # adelie reached its iteration limit.
        return 0.0, np.zeros(X.shape[1])
    return state.intercepts[-1], state.betas[-1].toarray().ravel()


def solve_with_glum(data: Data, tolerance: float) -> Solution:
    from glum import GeneralizedLinearRegressor

    family = "binomial" if data.loss == "logistic" else "poisson"
    X = sp.csc_matrix(data.X) if sp.issparse(data.X) else data.X
    estimator = GeneralizedLinearRegressor(family=family, alpha=data.lam, l1_ratio=1, gradient_tol=tolerance)
    estimator.fit(X, data.y)
    return estimator.intercept_, estimator.coef_


# Rating tables.


def make_table(n: int) -> Data:
    """Return claim counts for ordered factors, whose true effects are step functions of the level."""
    rng = np.random.default_rng(0)
    codes = np.empty((len(LEVEL_COUNTS), n), np.int8)
    offset = np.log(rng.uniform(0.1, 1, n))
    eta = offset - 1.5
    for level_codes, level_count in zip(codes, LEVEL_COUNTS):
        level_codes[:] = rng.choice(level_count, n, p=rng.dirichlet(np.full(level_count, 3.0)))
        effects = np.cumsum(0.3 * rng.standard_normal(level_count) * (rng.random(level_count) < 0.25))
        eta += (effects - effects.mean())[level_codes]
    data = Data(codes=codes, y=rng.poisson(np.exp(eta)).astype(float), offset=offset)
    model = build_fused_model(data)
    data.lam = model.lam_max() / 300
    data.radius = model.solve(lam=data.lam).norm
    data.lasso_lam = build_lasso_model(data).lam_max() / 300
    data.lasso_objective = build_lasso_model(data).solve(lam=data.lasso_lam).objective
    return data


def build_frame(data: Data) -> Any:
    import pandas as pd

    columns = {
        f"factor{index}": pd.Categorical.from_codes(level_codes, range(level_count), ordered=True)
        for index, (level_codes, level_count) in enumerate(zip(data.codes, LEVEL_COUNTS))
    }
    return pd.DataFrame(columns, copy=False)


def build_fused_model(data: Data) -> Any:
    import l1forms as lf

    frame = build_frame(data)
    D = lf.stack(*(lf.chain(on=name) for name in frame.columns))
    return lf.generalized_lasso(frame, data.y, D, loss="poisson", offset=data.offset)


def build_lasso_model(data: Data) -> Any:
    import l1forms as lf

    return lf.lasso(build_frame(data), data.y, loss="poisson", offset=data.offset)


def solve_table(data: Data, parameter: str) -> tuple[str, Solution]:
    fit = build_fused_model(data).solve(**{parameter: getattr(data, parameter)})
    return "fused", (fit.intercept, fit.coef)


def build_indicators(data: Data) -> Any:
    return sp.hstack(
        [sp.identity(count, format="csr")[codes] for codes, count in zip(data.codes, LEVEL_COUNTS)]
    )


def build_differences() -> Any:
    return sp.block_diag([np.diff(np.eye(count), axis=0) for count in LEVEL_COUNTS], "csr")


def compute_table_error(data: Data, solution: tuple[str, Solution], reference: tuple[str, Solution]) -> float:
    """Return the relative suboptimality of a fused fit, or of a plain lasso, in its own objective."""
    X = build_indicators(data)

    def compute_table_objective(kind: str, fit: Solution) -> float:
        intercept, coef = fit
        penalty = data.lam * build_differences() @ coef if kind == "fused" else data.lasso_lam * coef
        return (
            compute_mean_loss("poisson", data.y, data.offset + intercept + X @ coef) + np.abs(penalty).sum()
        )

    minimum = compute_table_objective(*reference) if solution[0] == "fused" else data.lasso_objective
    return compute_table_objective(*solution) / minimum - 1


def solve_table_with_glum(data: Data, tolerance: float) -> tuple[str, Solution]:
    from glum import GeneralizedLinearRegressor

    estimator = GeneralizedLinearRegressor(
        family="poisson", alpha=data.lasso_lam, l1_ratio=1, gradient_tol=tolerance
    )
    estimator.fit(build_frame(data), data.y, offset=data.offset)
    return "lasso", (estimator.intercept_, estimator.coef_)


def solve_table_with_cvxpy(data: Data, parameter: str) -> tuple[str, Solution]:
    import cvxpy as cp

    coef = cp.Variable(sum(LEVEL_COUNTS))
    intercept = cp.Variable()
    eta = data.offset + intercept + build_indicators(data) @ coef
    loss = (cp.sum(cp.exp(eta)) - data.y @ eta) / len(data.y)
    penalty = cp.norm1(build_differences() @ coef)
    if parameter == "lam":
        cp.Problem(cp.Minimize(loss + data.lam * penalty)).solve("CLARABEL")
    else:
        cp.Problem(cp.Minimize(loss), [penalty <= data.radius]).solve("CLARABEL")
    return "fused", (float(intercept.value), coef.value)


def make_cross_validation_data(n: int) -> Data:
    data = make_table(n)
    data.grid = 300 * data.lasso_lam * np.geomspace(1, 1e-3, GRID_SIZE)
    return data


def split_rows(data: Data) -> list[tuple[np.ndarray, np.ndarray]]:
    fold_indices = np.arange(len(data.y)) % FOLD_COUNT
    return [(np.flatnonzero(fold_indices != k), np.flatnonzero(fold_indices == k)) for k in range(FOLD_COUNT)]


def cross_validate_table(data: Data) -> float:
    """Return the minimum mean held-out deviance."""
    import l1forms as lf

    result = lf.cross_validate(build_lasso_model(data), split_rows(data), data.grid)
    return float(result.error.min())


def cross_validate_table_with_glum(data: Data) -> float:
    from glum import GeneralizedLinearRegressorCV

    estimator = GeneralizedLinearRegressorCV(
        family="poisson", alphas=data.grid, l1_ratio=1, cv=split_rows(data), gradient_tol=1e-7
    )
    estimator.fit(build_frame(data), data.y, offset=data.offset)
    return float(estimator.deviance_path_.mean(axis=0).min())


def make_dense_grid_data(loss: str, n: int, p: int) -> Data:
    data = make_data(loss, n, p, 1)
    data.grid = data.lam * np.geomspace(1, 1e-3, GRID_SIZE)
    return data


def cross_validate_dense(data: Data) -> np.ndarray:
    """Return the mean held-out deviance at each penalty."""
    import l1forms as lf

    return lf.cross_validate(build_model(data), split_rows(data), data.grid).error


def cross_validate_dense_with_adelie(data: Data, tolerance: float) -> np.ndarray:
    import adelie as ad

    family = ad.glm.binomial if data.loss == "logistic" else ad.glm.poisson
    deviances = np.zeros(GRID_SIZE)
    for train, test in split_rows(data):
        state = ad.grpnet(
            np.asfortranarray(data.X[train]),
            family(data.y[train]),
            lmda_path=data.grid,
            tol=tolerance**1.5,
            irls_tol=tolerance**1.5,
            early_exit=False,
            progress_bar=False,
        )
        predictors = state.intercepts[:, None] + state.betas @ data.X[test].T
        deviances[: len(predictors)] += [
            2 * compute_mean_loss(data.loss, data.y[test], eta) for eta in predictors
        ]
    return deviances / FOLD_COUNT


def compute_deviance_error(_: Data, deviances: Any, reference: Any) -> float:
    return float(np.max(np.abs(deviances / reference - 1)))


LASSO_PEERS = {
    "skglm": Peer(solve_with_skglm, 2, TOLERANCES),
    "adelie": Peer(solve_with_adelie, 2, TOLERANCES, environment="adelie"),
}
GLUM_PEERS = {"glum": Peer(solve_with_glum, 2, TOLERANCES)}  # Its p x p Hessian rules out the sparse cases.
FORMS = {"by penalty": "lam", "by radius": "radius"}


def make_cases(name: str, data_factory: DataFactory, peers: dict[str, Peer]) -> list[Case]:
    """Return the penalized and the constrained case. In both, `peers` solve the penalized form."""
    metric = make_suboptimality_metric(compute_objective)
    solvers = {"by penalty": solve_penalized, "by radius": solve_constrained}
    return [Case(f"{name}, {form}", data_factory, solve, peers, metric) for form, solve in solvers.items()]


def make_lasso_cases(loss: str, label: str) -> list[Case]:
    dense_peers = LASSO_PEERS | GLUM_PEERS
    return [
        *make_cases(
            f"{label} lasso 500 x 5000, lam_max/10", partial(make_data, loss, 500, 5000, 10), dense_peers
        ),
        *make_cases(
            f"{label} lasso 20000 x 300, lam_max/100", partial(make_data, loss, 20_000, 300, 100), dense_peers
        ),
        *make_cases(
            f"{label} lasso 20000 x 50000, sparse, lam_max/10",
            partial(make_data, loss, 20_000, 50_000, 10, density=1e-3),
            LASSO_PEERS,
        ),
    ]


def make_table_case(n: int, form: str, peers: dict[str, Peer]) -> Case:
    name = f"fused Poisson table, {n} rows, {sum(LEVEL_COUNTS)} levels, {form}"
    return Case(
        name, partial(make_table, n), partial(solve_table, parameter=FORMS[form]), peers, compute_table_error
    )


CASES = [
    *make_lasso_cases("logistic", "logistic"),
    *make_lasso_cases("poisson", "Poisson"),
    *make_cases(
        "logistic group lasso 500 x 3000, lam_max/10",
        partial(make_data, "logistic", 500, 3000, 10, group_size=10),
        {"adelie": LASSO_PEERS["adelie"]},
    ),
    *(
        make_table_case(600_000, form, {"glum's plain lasso": Peer(solve_table_with_glum, 2, TOLERANCES)})
        for form in FORMS
    ),
    *(
        make_table_case(
            20_000, form, {"plain CVXPY": Peer(partial(solve_table_with_cvxpy, parameter=parameter), 50)}
        )
        for form, parameter in FORMS.items()
    ),
    Case(
        "cross-validated Poisson lasso, table of 600000 rows",
        partial(make_cross_validation_data, 600_000),
        cross_validate_table,
        {"glum": Peer(cross_validate_table_with_glum, 2)},
        compute_deviance_error,
    ),
    *(
        Case(
            f"cross-validated {label} lasso {n} x {p}",
            partial(make_dense_grid_data, label.lower(), n, p),
            cross_validate_dense,
            {"adelie": Peer(cross_validate_dense_with_adelie, None, TOLERANCES, environment="adelie")},
            compute_deviance_error,
        )
        for label, n, p in (("logistic", 200, 20), ("Poisson", 2000, 100))
    ),
]
