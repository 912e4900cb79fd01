"""The general-purpose solver: the equilibrated CVXPY form, solved by Clarabel or OSQP.

The active set is estimated by complementarity. For each row, either |D b| or the slack 1 - |u| / lam of its
dual tends to zero, and the row is active if the former is the smaller.

References: Goulart and Chen (2024), "Clarabel: an interior-point solver for conic programs with quadratic
objectives"; Stellato, Banjac, Goulart, Bemporad and Boyd (2020), "OSQP: an operator splitting solver for
quadratic programs", Mathematical Programming Computation 12(4).
"""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.operators.selection import IdentityOperator
from l1forms.problem import cvxpy_form
from l1forms.problem.constraints import Constraints
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.penalties import L1Penalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers import backends
from l1forms.solvers.scaling import ScaledProblem, scale_problem
from l1forms.utils import limits
from l1forms.utils.typing import Array, Matrix

MAX_SHORT_ROW_ENTRIES = 8  # a fill-reducing ordering eliminates such rows first
MAX_SCALED_COEF = 1e14  # a larger coefficient of the scaled problem means that the solver diverged
ZERO_THRESHOLDS = (1e-7, 1e-4, 1e-10)  # relative size of an active row; each gives one candidate
MIN_NONZERO_ROW = 1e-11  # a smaller row of the scaled problem is always active
# Clarabel's iterative refinement only removes the error of its regularization, at twice the cost.
DEFINITE_KKT_OPTIONS = {
    "static_regularization_constant": 1e-12,
    "iterative_refinement_enable": False,
    "equilibrate_enable": False,  # `scale_problem` has done that
}


def estimate_bytes(problem: Problem) -> int:
    """Estimate the peak memory of a solve. Above `limits.FORM_BYTES` the fill-in is not counted in full."""
    design = problem.design
    dense_row_count = min(design.n, design.p)
    counts = cvxpy_form.count_nonzeros_and_rows(problem, dense_row_count)
    available_bytes = limits.FORM_BYTES - limits.estimate_form_bytes(*counts)
    max_factor_entries = available_bytes // limits.estimate_form_bytes(0, 0, 1)
    factor_entry_count = design.p**2 // 2 if available_bytes >= 0 else 0
    if factor_entry_count > max(max_factor_entries, 0):
        X = design.matrix if sp.issparse(design.matrix) else np.ones((dense_row_count, design.p), bool)
        matrices = [sp.csr_array(X), *(block.operator.matrix for block in problem.row_blocks)]
        factor_entry_count = _estimate_fill(sp.vstack(matrices, "csr", dtype=bool), max_factor_entries)
    return limits.estimate_form_bytes(*counts, factor_entry_count)


def _estimate_fill(rows: Matrix, maximum: int) -> int:
    """Estimate the fill-in of a KKT matrix that has one node for each coefficient and each of `rows`."""
    row_lengths = np.diff(rows.indptr)
    clique_entry_count = int(np.count_nonzero(row_lengths > 1)) ** 2 // 2
    if clique_entry_count <= maximum:  # eliminating the coefficients first can only link these rows
        return clique_entry_count
    from l1forms.linalg.fill_in import count_factor_entries

    short_rows = rows[row_lengths <= MAX_SHORT_ROW_ENTRIES]
    long_rows = rows[row_lengths > MAX_SHORT_ROW_ENTRIES]
    pattern = sp.block_array([[short_rows.T @ short_rows, long_rows.T], [long_rows, None]], format="csr")
    return count_factor_entries(pattern, maximum)


def iter_cvxpy_candidates(
    problem: Problem, hyperparameters: Hyperparameters, solver: str
) -> Iterator[Candidate]:
    """Solve once, and yield a candidate for each of `ZERO_THRESHOLDS`. Yield nothing if the solver fails."""
    design = problem.design
    blocks = problem.row_blocks
    scaled = scale_problem(problem, hyperparameters)
    needs_row_duals = len(blocks) > 1 or not all(
        isinstance(block.operator, IdentityOperator) for block in blocks
    )
    if needs_row_duals:
        form, row_constraints = cvxpy_form.build_split_form(scaled.problem, scaled.hyperparameters)
    else:
        form = cvxpy_form.build_form(scaled.problem, scaled.hyperparameters)
    options: dict[str, object] = {}
    if solver == "clarabel" and (sp.issparse(design.matrix) or design.p > 2 * design.n):
        options["direct_solve_method"] = "qdldl"  # the default is much slower on sparse or wide data
    if solver == "clarabel" and needs_row_duals and _has_definite_kkt_matrix(problem):
        options |= DEFINITE_KKT_OPTIONS
    if not backends.run_backend(form.problem, solver, **options):
        return
    coef = form.coef.value
    if coef is None or not np.abs(coef).max(initial=0) < MAX_SCALED_COEF:
        return

    lam = [
        (term_lam or 0.0) if bound is None else float(np.sum(bound.dual_value or 0.0))
        for term_lam, bound in zip(scaled.hyperparameters.lam, form.bounds)
    ]
    duals = None
    if needs_row_duals:
        duals = [np.zeros(block.operator.shape[0]) for block in blocks]
        for u, block_constraints in zip(duals, row_constraints):
            for rows, sign, constraint in block_constraints:
                u[rows] += sign * constraint.dual_value
    candidate = Candidate(coef, lam, duals=duals)
    for threshold in ZERO_THRESHOLDS:
        active_masks = [_estimate_active_mask(scaled, candidate, k, threshold) for k in range(len(blocks))]
        yield scaled.invert(candidate._replace(active_masks=active_masks))


def _has_definite_kkt_matrix(problem: Problem) -> bool:
    """Return whether the KKT matrix of the split form is quasidefinite with no regularization."""
    is_signal = isinstance(problem.quadratic, SignalModel) and problem.design.has_full_column_rank
    has_only_l1_terms = all(isinstance(penalty, L1Penalty) for penalty in problem.penalties)
    return is_signal and has_only_l1_terms and problem.constraints is None


def is_infeasible(constraints: Constraints) -> bool:
    """Return whether Clarabel proves that no coefficients satisfy `constraints`. A failure is no proof."""
    if (constraints.lower <= 0).all() and (constraints.upper >= 0).all():
        return False
    p = constraints.operator.shape[1]
    no_terms = Hyperparameters((), ())
    projection = scale_problem(Problem(SignalModel(np.zeros(p)), (), constraints), no_terms).problem
    program = cvxpy_form.build_form(projection, no_terms).problem
    return not backends.run_backend(program, "clarabel") and str(program.status).startswith("infeasible")


def _estimate_active_mask(
    scaled: ScaledProblem, candidate: Candidate, block_index: int, threshold: float
) -> Array:
    """Return the mask of the block's rows whose primal slack is smaller than their dual slack."""
    block = scaled.problem.row_blocks[block_index]
    rows = block.operator.matvec(candidate.coef)
    duals = None if candidate.duals is None else candidate.duals[block_index]
    if isinstance(block, Constraints):
        assert duals is not None
        slack = block.compute_slack(rows, block.get_bound_side(rows))
        return slack < np.minimum(np.abs(duals), 10 * threshold)
    magnitudes = block.compute_group_norms(rows) / block.compute_group_norms(scaled.row_norms[block_index])
    lam = candidate.lam[block_index]
    dual_slack: Array | float = threshold
    if duals is not None and lam > 0:
        dual_slack = np.clip(1 - block.compute_group_norms(duals) / lam, threshold / 100, threshold * 100)
    return magnitudes < np.maximum(dual_slack * magnitudes.max(initial=0), MIN_NONZERO_ROW)
