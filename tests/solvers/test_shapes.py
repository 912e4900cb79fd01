"""The solvers for terms with a D, compared with CVXPY before any refinement."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog

import l1forms as lf
from l1forms.linalg.operators.cyclic import CyclicOperator
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.linalg.structure_detection import detect_operator, to_canonical_csr
from l1forms.optimality import pipeline
from l1forms.solvers import augmented_lagrangian
from l1forms.solvers.interior_point import solver as interior_point
from l1forms.solvers.interior_point import trend_filter
from l1forms.solvers.total_variation import lam_max, max_flow
from l1forms.solvers.total_variation import solver as total_variation

P = 36


def build_differences(order, p=P):
    return np.diff(np.eye(p), order, axis=0)


def build_grid_differences(order):
    D = build_differences(order, 6)
    eye = np.eye(6)
    return np.vstack([np.kron(D, eye), np.kron(eye, D)])


CYCLIC_DIFFERENCES = np.roll(np.eye(P), 1, axis=1) - np.eye(P)
ROW_WEIGHTS = np.random.default_rng(0).uniform(0.3, 3, (200, 1))
GRAPHS = {
    "chain": [build_differences(1)],
    "weighted chain": [ROW_WEIGHTS[: P - 1] * build_differences(1)],
    "ring": [CYCLIC_DIFFERENCES],
    "weighted grid": [ROW_WEIGHTS[:60] * build_grid_differences(1)],
    "repeated edges and a ground": [np.vstack([CYCLIC_DIFFERENCES, -CYCLIC_DIFFERENCES[:9], np.eye(P)[::7]])],
    "sparse chain": [np.eye(P), build_differences(1)],
    "shuffled sparse chain": [-2 * np.eye(P)[::-1], build_differences(1)],
    "weighted sparse grid": [ROW_WEIGHTS[:P] * np.eye(P), build_grid_differences(1)],
}
TRENDS = {
    "linear": [build_differences(2)],
    "weighted quadratic": [ROW_WEIGHTS[: P - 3] * build_differences(3)],
    "cubic": [build_differences(4)],
    "cyclic": [CYCLIC_DIFFERENCES.T @ CYCLIC_DIFFERENCES],
    "weighted cyclic": [ROW_WEIGHTS[:P] * (CYCLIC_DIFFERENCES @ CYCLIC_DIFFERENCES @ CYCLIC_DIFFERENCES)],
}
OTHERS = {
    "surface": [build_grid_differences(2)],
    "stacked": [np.vstack([build_differences(1), build_differences(2)])],
    "two orders": [build_differences(1), build_differences(3)],
    "dense": [np.random.default_rng(1).normal(size=(50, P))],
}
SHAPES = GRAPHS | TRENDS | OTHERS
SIGNALS = ["signal", "weights", "missing", "ties"]
WIDE_DESIGNS = ["wide", "sparse"]
CASES = [
    *((total_variation, shape, data_kind) for shape in GRAPHS for data_kind in SIGNALS),
    *((trend_filter, shape, data_kind) for shape in TRENDS for data_kind in [*SIGNALS, "tall"]),
    *(
        (augmented_lagrangian, shape, data_kind)
        for shape in ["ring", "weighted grid", "sparse chain"]
        for data_kind in WIDE_DESIGNS
    ),
    *(
        (interior_point, shape, data_kind)
        for shape in [*OTHERS, "weighted grid"]
        for data_kind in ["missing", "tall", "wide"]
    ),
    *((interior_point, "sparse chain", data_kind) for data_kind in ["ties", "sparse"]),
]


def make_data(data_kind):
    rng = np.random.default_rng(2)
    true_coef = np.repeat(rng.integers(-2, 3, 6), 6)
    n = {"tall": 60, "wide": 24, "sparse": 30}.get(data_kind, P)
    X = None if data_kind in SIGNALS else rng.normal(size=(n, P))
    if data_kind == "sparse":
        X = sp.csr_array(X * (rng.random((n, P)) < 0.3))
    y = (true_coef if X is None else X @ true_coef) + rng.normal(size=n)
    weights = None if data_kind in ("signal", "ties") else rng.uniform(0.5, 2, n)
    if data_kind in ("missing", "wide"):
        weights[[0, 7, 8, 9]] = 0
    return X, y.round() if data_kind == "ties" else y, weights


def solve_with_cvxpy(X, y, weights, matrices, lam):
    """Return the objective as a function of b, its minimum, and the norms there."""
    b = cp.Variable(P)
    w = np.ones(len(y)) if weights is None else weights
    intercept = cp.Variable()
    residual = y - b if X is None else y - X @ b - intercept
    norms = [cp.norm1(D @ b) for D in matrices]
    total = cp.sum_squares(cp.multiply(np.sqrt(w), residual)[w > 0]) / 2 + sum(
        term_lam * norm for term_lam, norm in zip(lam, norms)
    )
    minimum = cp.Problem(cp.Minimize(total)).solve("CLARABEL", tol_gap_abs=1e-9, tol_gap_rel=1e-9)

    def compute_objective(coef):
        b.value = coef
        intercept.value = 0.0 if X is None else np.average(y - X @ coef, weights=w)
        return total.value

    return compute_objective, minimum, [float(norm.value) for norm in norms]


@pytest.mark.parametrize(
    ("solver", "shape", "data_kind"),
    CASES,
    ids=lambda value: getattr(value, "__name__", value).split(".")[-1],
)
def test_both_forms_attain_the_minimum(solver, shape, data_kind, monkeypatch):
    monkeypatch.setattr(augmented_lagrangian._AugmentedLagrangian, "exceeds_budget", lambda _: False)
    X, y, weights = make_data(data_kind)
    matrices = SHAPES[shape]
    canonical = lf.Model(X, y, list(map(lf.L1, matrices)), sample_weight=weights, loss="rss/2").canonical
    for term_lam in (2.0,) if solver is augmented_lagrangian else (0.05, 0.9):
        lam = [0.3, term_lam][-len(matrices) :]
        compute_objective, minimum, radii = solve_with_cvxpy(X, y, weights, matrices, lam)
        forms = [(lam, None), ([*lam[:-1], None], [None] * (len(lam) - 1) + radii[-1:])]
        if len(lam) > 1 and solver is not total_variation:
            forms.append((None, radii))
        for form in forms if min(radii) > 1e-6 else forms[:1]:
            hyperparameters = canonical.validate_parameters(*form)
            candidate = solver.solve(canonical.problem, hyperparameters)
            assert compute_objective(candidate.coef) == pytest.approx(minimum, rel=1e-7)
            assert candidate.lam == pytest.approx(lam, rel=1e-3)
            solution = pipeline.refine_and_certify(canonical.problem, hyperparameters, candidate, "")
            assert compute_objective(solution.iterate.coef) <= minimum * (1 + 1e-9)


@pytest.mark.parametrize(
    ("solver", "shape"), [(total_variation, "ring"), (trend_filter, "cubic"), (interior_point, "surface")]
)
def test_inactive_radius_has_multiplier_zero(solver, shape):
    y = make_data("signal")[1]
    (D,) = SHAPES[shape]
    canonical = lf.generalized_lasso(None, y, D).canonical
    candidate = solver.solve(canonical.problem, canonical.validate_parameters(None, 1.01 * abs(D @ y).sum()))
    assert candidate.lam[0] == 0
    np.testing.assert_allclose(candidate.coef, y, atol=1e-6)


@pytest.mark.parametrize("rounds", [0, max_flow.MAX_REPAIR_ROUNDS])
def test_flows_do_not_depend_on_previous_solves(rounds, monkeypatch):
    monkeypatch.setattr(max_flow, "MAX_REPAIR_ROUNDS", rounds)
    rng = np.random.default_rng(3)
    D = detect_operator(to_canonical_csr(build_grid_differences(1)))
    weights = rng.integers(0, 3, P) * 1.0
    denoiser = max_flow.MaxFlowDenoiser(weights, D.tails, D.heads)
    for _ in range(40):
        y = rng.integers(-3, 4, P) * 1.0
        capacities = rng.integers(0, 4, 60) * rng.choice([0.1, 0.5, 3])
        values, flows = denoiser.denoise_signal(y, capacities)
        np.testing.assert_allclose(weights * (values - y) + D.rmatvec(flows), 0, atol=1e-12)
        assert (abs(flows) <= capacities + 1e-12).all()
        assert flows @ D.matvec(values) == pytest.approx(capacities @ abs(D.matvec(values)), abs=1e-11)


@pytest.mark.parametrize(
    "D",
    [
        detect_operator(to_canonical_csr(ROW_WEIGHTS[:60] * build_grid_differences(1))),
        detect_operator(to_canonical_csr(GRAPHS["repeated edges and a ground"][0])),
        GraphOperator(P, np.array([0, 1, 2, 5, 6, 7]), np.array([1, 2, 0, 6, 7, 5]), 1.0),
        SelectionOperator(P, np.array([0, 0, 3]), np.array([1.0, -2.0, 1.0])),
        CyclicOperator(P, [np.ones(P)], ROW_WEIGHTS[:P, 0]),
    ],
)
def test_minimax_duals_solve_their_linear_program(D):
    q = D.shape[0]
    u = np.random.default_rng(4).normal(size=q)
    eye = np.eye(q)
    ones = np.ones((q, 1))
    program = linprog(
        np.append(np.zeros(q), 1),
        np.block([[eye, -ones], [-eye, -ones]]),
        np.zeros(2 * q),
        np.column_stack([D.matrix.toarray().T, np.zeros(P)]),
        D.rmatvec(u),
        (None, None),
    )
    duals = lam_max.minimize_max_dual(D, u, D.rmatvec(u))
    np.testing.assert_allclose(D.rmatvec(duals), D.rmatvec(u), atol=1e-12)
    assert abs(duals).max() == pytest.approx(program.fun, rel=1e-9)


@pytest.mark.parametrize("weight_exponent", [0, 8])
@pytest.mark.parametrize("mean", [0.0, 1e4])
def test_lam_max_by_minimum_cuts_equals_that_of_the_linear_program(monkeypatch, mean, weight_exponent):
    rng = np.random.default_rng(0)
    y = mean + rng.normal(size=(15, 15))
    term = lf.L1(lf.grid(), weights=10 ** rng.uniform(0, weight_exponent, 2 * 15 * 14))
    expected = lf.Model(None, y, term).lam_max()
    monkeypatch.setattr("l1forms.optimality.multiplier_set.MAX_SIMPLEX_ROWS", 0)
    assert lf.Model(None, y, term).lam_max() == pytest.approx(expected, rel=1e-9)
