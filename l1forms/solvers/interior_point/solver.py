"""From a problem to the `L1Program` of Mehrotra's method, with the solver of its Newton systems."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.basis import Basis
from l1forms.linalg.factorization import estimate_factorization_flops
from l1forms.linalg.nested_differences import NestedDifferences, get_trend_spacings, match_nested_differences
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.problem.constraints import Constraints
from l1forms.problem.least_squares import QuadraticModel, SignalModel
from l1forms.problem.penalties import L1Penalty, SquaredPenalty, StructuredPenalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers.interior_point.kkt import (
    Hessian,
    build_augmented_solver,
    build_bordered_solver,
    build_normal_equations_solver,
)
from l1forms.solvers.interior_point.mehrotra import (
    REGULARIZATION,
    SPLINE_GAP_TOLERANCE,
    L1Program,
    WarmStart,
    build_row_slices,
    solve_program,
)
from l1forms.solvers.interior_point.riccati import build_riccati_solver
from l1forms.utils import limits
from l1forms.utils.typing import Array, Matrix

MAX_DENSE_HESSIAN_COLUMNS = 600  # up to this p, a dense Hessian is fastest for any X
DEFAULT_WARM_START_ERROR = 0.01  # relative error of the duals of a solution at other hyperparameters
ZERO_RADIUS_WEIGHT = 1e8  # of the quadratic penalty that replaces radius = 0, for a row of unit norm
MAX_HESSIAN_STIFFNESS = 1e12  # of a squared term that is added to H, relative to the diagonal of H


class _OneSidedConstraints(NamedTuple):
    """Constraints as `selection` A b <= `limits`, with equality after the first `inequality_count` rows."""

    selection: Matrix  # each row has one entry, 1 or -1
    limits: Array
    inequality_count: int

    @classmethod
    def from_constraints(cls, constraints: Constraints) -> _OneSidedConstraints:
        lower = constraints.lower
        upper = constraints.upper
        upper_rows = np.flatnonzero((lower < upper) & np.isfinite(upper))
        lower_rows = np.flatnonzero((lower < upper) & np.isfinite(lower))
        equality_rows = np.flatnonzero(lower == upper)
        identity = sp.eye_array(len(lower), format="csr")
        selection = sp.vstack([identity[upper_rows], -identity[lower_rows], identity[equality_rows]], "csr")
        row_limits = np.concatenate([upper[upper_rows], -lower[lower_rows], upper[equality_rows]])
        return cls(selection, row_limits, len(upper_rows) + len(lower_rows))

    def split_duals(self, duals: Array) -> Array:
        """Return the one-sided rows' duals, from the signed `duals` of the original rows."""
        row_duals = self.selection @ duals
        row_duals[: self.inequality_count] = row_duals[: self.inequality_count].clip(0)
        return row_duals


def solve(
    problem: Problem,
    hyperparameters: Hyperparameters,
    warm_start: Candidate | None = None,
    warm_start_error: float = DEFAULT_WARM_START_ERROR,
) -> Candidate:
    quadratic = problem.quadratic
    penalties = problem.penalties
    lam = [value or 0.0 for value in hyperparameters.lam]
    active_masks = [np.zeros(block.operator.shape[0], bool) for block in problem.row_blocks]
    duals = [np.zeros(len(mask)) for mask in active_masks]
    l1_terms = [
        k
        for k, penalty in enumerate(penalties)
        if isinstance(penalty, L1Penalty) and (lam[k] or hyperparameters.radius[k]) and len(active_masks[k])
    ]
    is_nested = _has_nested_blocks(problem)
    # These become equalities. Otherwise a radius of 0 is a quadratic penalty.
    zero_terms = [k for k, radius in enumerate(hyperparameters.radius) if radius == 0 and is_nested]
    constraints = _drop_implied_constraints(problem, zero_terms)
    one_sided = None if constraints is None else _OneSidedConstraints.from_constraints(constraints)
    is_linear_system = not l1_terms and not (one_sided and one_sided.inequality_count)
    is_zero_feasible = constraints is None or not np.clip(0.0, constraints.lower, constraints.upper).any()
    if isinstance(quadratic, SignalModel) and constraints is None and set(hyperparameters.lam) == {0}:
        return Candidate(quadratic.y, lam, is_converged=True)
    if is_linear_system or (quadratic.y_norm == 0 and is_zero_feasible):
        return Candidate(np.zeros(problem.design.p), lam)

    H = _build_loss_hessian(quadratic)
    stiff_terms = [k for k, penalty in enumerate(penalties) if _is_stiff(quadratic, H, penalty, lam[k])]
    for k, (penalty, term_lam, radius) in enumerate(zip(penalties, lam, hyperparameters.radius)):
        if k in zero_terms:
            continue
        if radius == 0:
            row_weights = ZERO_RADIUS_WEIGHT / H.compute_squared_row_norms(penalty.operator.matrix)
        elif isinstance(penalty, SquaredPenalty) and k not in stiff_terms:
            row_weights = np.full(penalty.operator.shape[0], 2 * term_lam)
        else:
            continue
        H = H._replace(base=H.base + Basis(penalty.operator.matrix).compute_gram(row_weights))

    operators = [penalties[k].operator for k in l1_terms]
    matrices = [operator.matrix for operator in operators]
    row_counts = [operator.shape[0] for operator in operators]
    if constraints and one_sided:
        operators.append(constraints.operator)
        matrices.append(one_sided.selection @ constraints.operator.matrix)
    constraint_rows = slice(sum(row_counts), sum(matrix.shape[0] for matrix in matrices))
    matrices += [penalties[k].operator.matrix for k in zero_terms + stiff_terms]
    D = sp.vstack(matrices, "csr").sorted_indices()
    l1_hyperparameters = Hyperparameters(
        tuple(hyperparameters.lam[k] for k in l1_terms), tuple(hyperparameters.radius[k] for k in l1_terms)
    )
    c = problem.design.rmatvec(quadratic.y)
    program = L1Program(H, c, quadratic.y_norm**2, D, row_counts, l1_hyperparameters)
    if constraints and one_sided:
        # The constraints can force the fitted values to be far larger than y.
        violations = np.clip(0.0, constraints.lower, constraints.upper)
        forced_sum_squares = np.sum(violations**2 / H.compute_squared_row_norms(constraints.operator.matrix))
        program = program._replace(
            response_sum_squares=max(program.response_sum_squares, forced_sum_squares),
            limits=one_sided.limits,
            inequality_count=one_sided.inequality_count,
        )
    equality_zeros = np.zeros(D.shape[0] - constraint_rows.stop)
    program = program._replace(limits=np.append(program.limits, equality_zeros))
    if stiff_terms:
        inverse_stiffness = np.concatenate([np.full(len(duals[k]), 0.5 / lam[k]) for k in stiff_terms])
        program = program._replace(inverse_stiffness=inverse_stiffness)
    start = None
    if warm_start is not None and warm_start.duals is not None:
        start_duals = [warm_start.duals[k] for k in l1_terms]
        if one_sided:
            start_duals.append(one_sided.split_duals(warm_start.duals[-1]))
        start_duals.append(equality_zeros)
        start_lam = [warm_start.lam[k] for k in l1_terms]
        start = WarmStart(D @ warm_start.coef, np.concatenate(start_duals), start_lam, warm_start_error)
    is_graph = all(isinstance(operator, GraphOperator | SelectionOperator) for operator in operators)
    if is_graph and not (len(equality_zeros) or (is_nested and constraints)):
        kkt_solver = build_normal_equations_solver(H, D, REGULARIZATION)
    elif is_nested and not sp.triu(H.base, 1).nnz:
        differences = match_signal_differences(problem, D)
        assert differences is not None
        program = program._replace(differences=differences, gap_tolerance=SPLINE_GAP_TOLERANCE)
        kkt_solver = build_riccati_solver(H, differences)
    else:
        kkt_solver = build_bordered_solver(H, D, build_augmented_solver)

    solution = solve_program(program, kkt_solver, start)
    for k, term_lam, rows in zip(l1_terms, solution.lam, build_row_slices(row_counts)):
        lam[k] = term_lam
        active_masks[k] = solution.active_mask[rows]
        duals[k] = solution.duals[rows]
    if one_sided:
        rows = constraint_rows
        active_masks[-1] = solution.active_mask[rows] @ abs(one_sided.selection) > 0
        duals[-1] = solution.duals[rows] @ one_sided.selection
    return Candidate(solution.coef, lam, active_masks, duals)


def _build_loss_hessian(quadratic: QuadraticModel) -> Hessian:
    """Return X'W X for the centered X, in the representation that is fastest to factorize."""
    design = quadratic.design
    X = design.matrix
    p = design.p
    if sp.issparse(X):
        gram = Basis(X).compute_gram(design.weights)
        mean_row = np.sqrt(design.weight_sum) * design.column_means[None] if design.has_intercept else None
        fills_in = p * p <= limits.DENSE_ENTRIES / 2 and estimate_factorization_flops(gram) > p**3 / 100
        if isinstance(quadratic, SignalModel) or (p > MAX_DENSE_HESSIAN_COLUMNS and not fills_in):
            return Hessian(gram, mean_row, -1.0)
        return Hessian(gram.toarray() - (0 if mean_row is None else mean_row.T @ mean_row))
    if p > max(3 * design.n, MAX_DENSE_HESSIAN_COLUMNS):
        return Hessian(sp.csr_array((p, p)), design.whiten_columns(X))
    limits.check_size_limit(limits.DENSE_ENTRIES, p * p, "The Hessian", "Use fewer columns.")
    return Hessian(quadratic.gram)


def match_signal_differences(problem: Problem, D: Matrix) -> NestedDifferences | None:
    """Return D as differences on the positions of a signal's trend of highest order, or None."""
    if not isinstance(problem.quadratic, SignalModel):
        return None
    return match_nested_differences(D, get_trend_spacings(problem.operators))


def _has_nested_blocks(problem: Problem) -> bool:
    """Return whether a signal has several blocks, all of differences on the same positions."""
    if len(problem.operators) < 2 or not isinstance(problem.quadratic, SignalModel):
        return False
    D = sp.vstack([operator.matrix for operator in problem.operators], "csr").sorted_indices()
    return D.shape[0] > 0 and match_signal_differences(problem, D) is not None


def _drop_implied_constraints(problem: Problem, zero_terms: list[int]) -> Constraints | None:
    """Return the constraints without the limits of the rows that `zero_terms` fix at a feasible 0.

    Those would leave the feasible set without an interior.
    """
    constraints = problem.constraints
    if constraints is None or not zero_terms:
        return constraints
    D = sp.vstack([*(problem.operators[k].matrix for k in zero_terms), constraints.operator.matrix], "csr")
    differences = match_signal_differences(problem, D.sorted_indices())
    assert differences is not None
    row_count = len(constraints.lower)
    is_implied = differences.find_implied_zeros(np.arange(D.shape[0]) < D.shape[0] - row_count)[-row_count:]
    is_implied &= (constraints.lower <= 0) & (constraints.upper >= 0)
    lower = np.where(is_implied, -np.inf, constraints.lower)
    return replace(constraints, lower=lower, upper=np.where(is_implied, np.inf, constraints.upper))


def _is_stiff(quadratic: QuadraticModel, H: Hessian, penalty: StructuredPenalty, lam: float) -> bool:
    """Return whether `penalty` is a squared term of a signal that the normal equations cannot resolve."""
    if not (isinstance(penalty, SquaredPenalty) and isinstance(quadratic, SignalModel)):
        return False
    D = penalty.operator.matrix
    return D.nnz > 0 and 2 * lam * H.compute_squared_row_norms(D).max() > MAX_HESSIAN_STIFFNESS
