"""From a problem to a certified solution: solver, active-set refinement, tie-breaking, certificate."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import numpy as np

from l1forms.errors import InputError, SolveError
from l1forms.linalg.operators.graph import ChainOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.linalg.spline_face import SplineOperator
from l1forms.optimality.active_set import build_unrefined_face, refine_candidate
from l1forms.optimality.auxiliary import solve_auxiliary_problem
from l1forms.optimality.certificate import Certificate, compute_certificate
from l1forms.optimality.face import Face
from l1forms.optimality.multipliers import compute_lam_interval, select_min_multipliers, solve_fused_graph
from l1forms.optimality.optimum import Optimum
from l1forms.optimality.solution_set import is_provably_unique
from l1forms.optimality.stiff_quadratic import solve_if_stiff
from l1forms.optimality.tie_breaking import (
    has_unresolved_curvature,
    minimize_norms,
    move_to_minimizer,
    select_minimizer,
)
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.penalties import GroupPenalty, StructuredPenalty
from l1forms.problem.problem import Candidate, ConvexProblem, Hyperparameters, Iterate, Problem
from l1forms.problem.tolerances import MAX_RELATIVE_ALLOWANCE, ROW_TOLERANCE, compute_error_ratio
from l1forms.solvers.multiplier_search import NormEvaluation, find_multiplier, interpolate_false_position
from l1forms.solvers.registry import SolverAttempt, iter_candidates, make_zero_candidate
from l1forms.utils.typing import Array

logger = logging.getLogger("l1forms.solvers")

THRESHOLD_TOLERANCE = 1e-12  # relative, in comparing a lam with lam_max or a radius with the minimum radius
MAX_NEGLIGIBLE_JUMP = 1e-10  # of an L1 row, relative to the reference scale of its coefficients
LAM_SEARCH_FACTOR = 100.0  # between trial values of lam, until the multiplier is bracketed
MAX_LAM_SEARCH_STEPS = 60
ZERO_NORM_TOLERANCE = 16 * ROW_TOLERANCE  # of each row of a squared term, which has no exact zeros


@dataclass(frozen=True, eq=False)
class Solution(Optimum):
    """A certified minimizer of a least-squares problem, with its face."""

    problem: Problem
    hyperparameters: Hyperparameters
    iterate: Iterate
    certificate: Certificate
    solver: str
    dual_values: Sequence[float | None] | None  # CVXPY's own duals of the bounds
    is_provably_unique: bool  # if False, other minimizers may or may not exist
    unrefined_coef: Array | None = None  # CVXPY's own coefficients

    @property
    def coef(self) -> Array:
        return self.iterate.coef

    @property
    def center(self) -> float:
        return self.problem.quadratic.y_mean

    def get_lam(self, term_index: int) -> float:
        return self.iterate.lam[term_index]

    def compute_loss(self) -> float:
        quadratic = self.problem.quadratic
        row_losses = self.problem.loss.compute_values(quadratic.y, quadratic.compute_fitted(self.coef))
        return float(quadratic.design.apply_weights(row_losses).sum())

    def compute_norm(self, term_index: int) -> float:
        return self.iterate.compute_norm(self.problem, term_index)

    def find_zero_groups(self, term_index: int) -> Array:
        rows = self.iterate.compute_rows(self.problem, term_index)
        return self.problem.penalties[term_index].to_group_mask(rows == 0)

    def compute_lam_interval(self, term_index: int) -> tuple[float, float]:
        radius = self.hyperparameters.radius[term_index]
        if radius is None:
            radius = self.compute_norm(term_index)
        return compute_lam_interval(
            self.build_face(self.hyperparameters.replace_term(term_index, radius=radius)), term_index
        )

    def get_face_solution(self) -> Solution:
        return self

    def move_to_minimizer(self, hyperparameters: Hyperparameters, coef: Array) -> Solution:
        face = move_to_minimizer(self.build_face(hyperparameters), coef)
        return replace(
            self,
            hyperparameters=hyperparameters,
            iterate=face.iterate,
            certificate=_certify_face(face),
            is_provably_unique=False,
        )

    def refit_on_face(self) -> tuple[Problem, Solution]:
        from l1forms.optimality.refit import refit_on_face  # which imports this module

        solution = refit_on_face(self)
        return solution.problem, solution

    def build_face(self, hyperparameters: Hyperparameters | None = None) -> Face:
        """Rebuild the optimal face. A solution does not keep its factorizations."""
        return Face(self.problem, hyperparameters or self.hyperparameters, self.iterate.copy())


def solve_problem(
    problem: Problem,
    hyperparameters: Hyperparameters,
    solver: str = "auto",
    warm_start: Candidate | None = None,
) -> Solution:
    """Return the certified solution from the first solver that leads to one."""
    attempts = iter_candidates(problem, hyperparameters, solver, warm_start)
    group_terms = [k for k, penalty in enumerate(problem.penalties) if isinstance(penalty, GroupPenalty)]
    attempts = chain(
        islice(attempts, 1),
        _iter_lam_max_attempts(problem, hyperparameters, group_terms),
        attempts,
        _iter_radius_max_attempts(problem, hyperparameters, solver),
        _iter_lam_search_attempts(problem, hyperparameters, group_terms, solver),
    )
    return certify_first_attempt(problem, hyperparameters, attempts)


def _find_negligible_terms(solution: Solution) -> list[int]:
    """Return the penalized terms on dependent rows that are non-zero, but may be zero at the exact optimum.

    At lam_max, an error of eps in complementarity leaves an error of sqrt(eps) in a group. In an L1 term the
    error is eps, times the ratio of the row weights.
    """
    problem = solution.problem
    term_indices = []
    for index, (penalty, lam) in enumerate(zip(problem.penalties, solution.hyperparameters.lam)):
        D = penalty.operator
        if not lam or not _may_have_dependent_rows(penalty):
            continue
        fraction = MAX_RELATIVE_ALLOWANCE if penalty.is_curved else MAX_NEGLIGIBLE_JUMP
        tolerance = fraction * D.abs_matvec(problem.quadratic.reference_scale)
        if 0 < compute_error_ratio(solution.iterate.compute_rows(problem, index), tolerance) <= 1:
            term_indices.append(index)
    return term_indices


def _may_have_dependent_rows(penalty: StructuredPenalty) -> bool:
    if isinstance(penalty, GroupPenalty):
        return penalty.is_coupled
    is_structured = isinstance(penalty.operator, SelectionOperator | ChainOperator | SplineOperator)
    return penalty.has_kink and not is_structured


def _iter_lam_search_attempts(
    problem: Problem, hyperparameters: Hyperparameters, term_indices: Iterable[int], solver: str
) -> Iterator[SolverAttempt]:
    """Yield the penalized solution that meets the radius of each of these group terms, under constraints.

    The active-set method linearizes that radius. If the columns are in mixed units, its steps can oscillate,
    or exceed the radius and activate a constraint that conflicts with it.
    """

    def evaluate_norm(term_index: int, radius: float, lam: float) -> NormEvaluation[Solution]:
        penalized = hyperparameters.replace_term(term_index, lam=lam)
        # Not `solve_problem`, whose attempt at lam_max solves for a radius, and would repeat this search.
        solution = certify_first_attempt(problem, penalized, iter_candidates(problem, penalized, solver))
        excess = solution.compute_norm(term_index) - radius
        proposed_lam = lam * (LAM_SEARCH_FACTOR if excess > 0 else 1 / LAM_SEARCH_FACTOR)
        return NormEvaluation(solution, excess, proposed_lam, abs(excess) <= THRESHOLD_TOLERANCE * radius)

    for term_index in term_indices:
        if (radius := hyperparameters.radius[term_index]) and problem.constraints is not None:
            check_feasibility(problem, hyperparameters)
            with suppress(SolveError):
                _, evaluation = find_multiplier(
                    partial(evaluate_norm, term_index, radius),
                    problem.quadratic.y_norm**2 / radius,
                    safeguard=interpolate_false_position,
                    max_steps=MAX_LAM_SEARCH_STEPS,
                )
                yield _build_attempt(evaluation.result)


def _build_attempt(solution: Solution) -> SolverAttempt:
    """Return the solution of a related problem as a converged candidate."""
    return SolverAttempt(solution.solver, solution.iterate.to_candidate()._replace(is_converged=True))


def _iter_lam_max_attempts(
    problem: Problem, hyperparameters: Hyperparameters, term_indices: Iterable[int]
) -> Iterator[SolverAttempt]:
    """Yield the solution at lam_max of each of these terms, on dependent rows, whose lam is at least lam_max.

    At lam_max such a term has a single set of feasible duals, which only the search for lam_max finds.
    """
    for term_index in term_indices:
        lam = hyperparameters.lam[term_index]
        all_rows = [np.ones(block.operator.shape[0], bool) for block in problem.row_blocks]
        if not lam or problem.stack_active_rows(all_rows).has_independent_rows:
            continue
        with suppress(SolveError):
            solution = solve_at_min_radius(problem, hyperparameters, term_index)
            if solution.iterate.lam[term_index] <= lam * (1 + THRESHOLD_TOLERANCE):
                yield _build_attempt(solution)


def _iter_radius_max_attempts(
    problem: Problem, hyperparameters: Hyperparameters, solver: str
) -> Iterator[SolverAttempt]:
    """Yield the solution without each radius in turn, if it is within that radius.

    At radius_max a multiplier of the size of rounding error can make the active-set method cycle.
    """
    for term_index, radius in enumerate(hyperparameters.radius):
        if radius:
            with suppress(SolveError):
                solution = solve_problem(problem, hyperparameters.replace_term(term_index, lam=0.0), solver)
                if solution.iterate.compute_norm(problem, term_index) <= radius * (1 + THRESHOLD_TOLERANCE):
                    yield _build_attempt(solution)


def certify_first_attempt(
    problem: Problem, hyperparameters: Hyperparameters, attempts: Iterable[SolverAttempt]
) -> Solution:
    """Return the first attempt that can be certified. Otherwise raise an error that lists every failure."""
    failures: dict[str, str | None] = {}
    for attempt in attempts:
        name = attempt.solver_name
        if attempt.candidate is None:
            failures[name] = attempt.failure
            continue
        if attempt.requires_feasibility_check:
            check_feasibility(problem, hyperparameters)
        try:
            solution = refine_and_certify(problem, hyperparameters, attempt.candidate, name)
        except SolveError as error:
            logger.debug("The candidate from %s was not certified: %s", name, error)
            failures[name] = str(error)
        else:
            logger.debug("The candidate from %s was certified.", name)
            return solution
    check_feasibility(problem, hyperparameters)
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in failures.items())
    raise SolveError(
        f"No solution could be certified. Try another solver, or rescale the columns. Tried:{reasons}"
    )


def refine_and_certify(
    problem: Problem, hyperparameters: Hyperparameters, candidate: Candidate, solver_name: str
) -> Solution:
    """Run every step that follows a solver, or raise SolveError."""
    solution = _build_certified_solution(problem, hyperparameters, candidate, solver_name)
    for attempt in _iter_lam_max_attempts(problem, hyperparameters, _find_negligible_terms(solution)):
        assert attempt.candidate is not None
        with suppress(SolveError):  # lam is just below lam_max
            return _build_certified_solution(problem, hyperparameters, attempt.candidate, solver_name)
    return solution


def _build_certified_solution(
    problem: Problem, hyperparameters: Hyperparameters, candidate: Candidate, solver_name: str
) -> Solution:
    result = solve_if_stiff(problem, hyperparameters, candidate.lam)
    iterate, certificate, is_unique = result or _refine_on_faces(problem, hyperparameters, candidate)
    if not certificate.ok:
        raise SolveError(
            f"The KKT residual is {certificate.residual:.1e}, above the tolerance {certificate.tolerance:g}."
        )
    return Solution(
        problem,
        hyperparameters,
        iterate,
        certificate,
        str(solver_name),
        candidate.dual_values,
        is_unique,
        candidate.unrefined_coef,
    )


def _refine_on_faces(
    problem: Problem, hyperparameters: Hyperparameters, candidate: Candidate
) -> tuple[Iterate, Certificate, bool]:
    """Return the selected minimizer, its certificate, and whether it is provably unique."""
    face = fused_face = solve_fused_graph(problem, hyperparameters, candidate.coef)
    if face is None and candidate.is_converged:
        face = build_unrefined_face(problem, hyperparameters, candidate)
    certificate = None if face is None else _certify_face(face)
    if face is None or certificate is None or not certificate.ok:
        face = refine_candidate(problem, hyperparameters, candidate, candidate.is_converged)
        certificate = None
    certified_lam = face.iterate.lam[:]
    if face is not fused_face:
        select_min_multipliers(face)
    is_unique = problem.breaks_ties and is_provably_unique(face)
    is_moved = problem.breaks_ties and (not is_unique or has_unresolved_curvature(face))
    if is_moved:
        face = select_minimizer(face)
    if certificate is None or is_moved or face.iterate.lam != certified_lam:
        certificate = _certify_face(face)
    return face.iterate, certificate, is_unique


def _certify_face(face: Face) -> Certificate:
    null_basis = face.compute_quadratic_null_basis()
    return compute_certificate(face.problem, face.hyperparameters, face.iterate, face.basis, null_basis)


def compute_min_radius(problem: Problem, hyperparameters: Hyperparameters, term_index: int) -> float:
    """Return the minimum norm of a term that the constraints and the other terms' radii allow."""
    if problem.constraints is None or problem.constraints.contains_zero:
        return 0.0
    return get_min_radius(minimize_term(problem, hyperparameters, term_index), term_index)


def minimize_term(problem: Problem, hyperparameters: Hyperparameters, term_index: int) -> Face:
    """Return the face of a minimizer of one term alone, within the constraints and the other radii."""
    zero_loss = QuadraticModel(np.zeros((1, problem.design.p)), np.zeros(1))
    zero_lam = tuple(None if lam is None else 0.0 for lam in hyperparameters.lam)
    norm_objective = Hyperparameters(zero_lam, hyperparameters.radius).replace_term(term_index, lam=1.0)
    return solve_auxiliary_problem(replace(problem, quadratic=zero_loss), norm_objective)


def get_min_radius(face: Face, term_index: int) -> float:
    """Return the norm on a face from `minimize_term`, or 0 if every row is rounding error."""
    rows = face.iterate.compute_rows(face.problem, term_index)
    if (np.abs(rows) <= ZERO_NORM_TOLERANCE * face.error_bounds.row_scales[term_index]).all():
        return 0.0
    return face.iterate.compute_norm(face.problem, term_index)


def check_feasibility(
    problem: ConvexProblem,
    hyperparameters: Hyperparameters,
    find_min_radius: Callable[[Hyperparameters, int], float] | None = None,
) -> None:
    """Raise InputError if no coefficients satisfy the constraints and the radii.

    `find_min_radius` replaces `compute_min_radius` for a problem that is not a `Problem`.
    """
    if problem.constraints is None or problem.constraints.contains_zero:
        return
    from l1forms.solvers.cvxpy_solver import is_infeasible

    if is_infeasible(problem.constraints):
        raise InputError(
            "The constraints are infeasible: no coefficients satisfy them all. Relax or drop one."
        )
    if find_min_radius is None:
        assert isinstance(problem, Problem)
        find_min_radius = partial(compute_min_radius, problem)
    term_count = len(hyperparameters.lam)
    earlier_radii = Hyperparameters.make_unpenalized(term_count)
    for term_index, radius in enumerate(hyperparameters.radius):
        if radius is None:
            continue
        min_radius = find_min_radius(earlier_radii, term_index)
        if radius < min_radius * (1 - THRESHOLD_TOLERANCE):
            subject = f"The radius of term {term_index}" if term_count > 1 else "The radius"
            raise InputError(
                f"{subject} is {radius:.12g}, but the least feasible radius under the "
                f"constraints is {min_radius:.12g}. Give at least that."
            )
        earlier_radii = earlier_radii.replace_term(term_index, radius=radius)


def solve_at_min_radius(problem: Problem, hyperparameters: Hyperparameters, term_index: int) -> Solution:
    """Return the solution at a term's minimum feasible radius. Its multiplier is lam_max."""
    if problem.constraints is not None and problem.constraints.user_row_count:
        check_feasibility(problem, hyperparameters)
        min_radius = compute_min_radius(problem, hyperparameters, term_index)
        return solve_problem(problem, hyperparameters.replace_term(term_index, radius=min_radius))
    hyperparameters = hyperparameters.replace_term(term_index, radius=0.0)
    attempts: Iterable[SolverAttempt] = iter_candidates(problem, hyperparameters, "auto")
    if not any(hyperparameters.lam):
        attempts = chain([SolverAttempt("active set", make_zero_candidate(problem))], attempts)
    return certify_first_attempt(problem, hyperparameters, attempts)


def compute_radius_max(problem: Problem, hyperparameters: Hyperparameters, term_index: int) -> float:
    """Return the minimum norm of a term over the minimizers at which its lam is 0."""
    solution = solve_problem(problem, hyperparameters.replace_term(term_index, lam=0.0))
    return compute_min_norm(solution, term_index)


def compute_min_norm(solution: Solution, term_index: int) -> float:
    """Return the minimum norm of a term whose lam is 0, over the minimizers of the solution's problem."""
    if solution.is_provably_unique or len(solution.problem.penalties) == 1:
        return solution.compute_norm(term_index)
    face = minimize_norms(solution.build_face(), [term_index])
    return face.iterate.compute_norm(face.problem, len(face.problem.penalties) - 1)
