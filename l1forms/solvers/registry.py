"""The solvers, what each accepts, and the order in which they are tried.

To add a structured solver, write a module with `solve(problem, hyperparameters, warm_start)`, and list it in
`STRUCTURED_SOLVERS`. A module is imported when its solver first runs, so a small fit never loads numba.

Each attempt has a work budget: the working set that of `budget`, the other solvers their own iteration
limits, and the refinement a number of rounds. If every solver fails, the working set and the refinements are
repeated with no budget.

The logger "l1forms.solvers" records at level DEBUG which solvers ran, declined or failed.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, partial
from importlib import import_module
from types import ModuleType
from typing import NamedTuple, NoReturn

import numpy as np

from l1forms.errors import InputError, SolveError
from l1forms.linalg.spline_face import SplineOperator
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers import requirements
from l1forms.solvers.budget import BudgetExceededError, WorkBudget
from l1forms.solvers.requirements import Requirement
from l1forms.solvers.weight_capping import cap_row_weights
from l1forms.utils import limits

logger = logging.getLogger("l1forms.solvers")

NO_STRUCTURED_SOLVER = (
    "No structured solver accepts groups that overlap or act on a D, groups with constraints other than "
    "signs, or a radius on a squared L2 together with a D and another radius, or with equalities alone."
)
MAX_CVXPY_CONDITION = 1e8  # of a difference operator; above it Clarabel does not resolve the knots
MAX_CONSTRAINED_CVXPY_CONDITION = 1e5  # with constraints, whose dependent rows need accurate duals
MAX_SHORT_TREND_LENGTH = 50
# The working set's budget before each next solver, in multiples of the interior-point method's work.
INTERIOR_POINT_BUDGET = 0.4
CVXPY_BUDGET = 10
MAX_REFINEMENT_ROUNDS = 500  # of a structured solver's candidate, before the next solver is tried
MAX_CVXPY_ENTRIES = 30_000  # of a small problem's CVXPY form, after tall dense data are compressed


class SolverOption(StrEnum):
    """The values of the `solver` argument."""

    AUTO = "auto"
    NATIVE = "native"
    CLARABEL = "clarabel"
    OSQP = "osqp"


SOLVER_NAMES = tuple(option.value for option in SolverOption)


class SolverName(StrEnum):
    """The solver that produced a candidate, as `fit.solver` reports it."""

    TOTAL_VARIATION = "direct"
    NORMAL_EQUATIONS = "normal equations"
    WORKING_SET = "working set"
    TREND_FILTER = "knots"
    AUGMENTED_LAGRANGIAN = "augmented Lagrangian"
    INTERIOR_POINT = "interior point"
    CLARABEL = "clarabel"
    OSQP = "osqp"
    ACTIVE_SET = "active set"  # the refinement alone, from b = 0

    def __repr__(self) -> str:
        """Display as the plain string that the manual documents."""
        return repr(self.value)


class SolverAttempt(NamedTuple):
    """One solver's candidate, or None and the reason in `failure`."""

    solver_name: str
    candidate: Candidate | None
    failure: str | None = None
    requires_feasibility_check: bool = False  # a zero start, where no solver has found a feasible point


@dataclass(frozen=True)
class Solver:
    """A solver, and the requirements that a problem must meet. They are tested in order."""

    name: SolverName
    requirements: tuple[Requirement, ...]

    def get_decline_reason(self, problem: Problem, hyperparameters: Hyperparameters) -> str | None:
        """Return the first requirement that is not met, or None if the solver accepts the problem."""
        for is_met, description in self.requirements:
            if not is_met(problem, hyperparameters):
                return f"it requires {description}"
        return None

    def accepts_problem(self, problem: Problem, hyperparameters: Hyperparameters) -> bool:
        return self.get_decline_reason(problem, hyperparameters) is None


@dataclass(frozen=True)
class StructuredSolver(Solver):
    """A solver that is implemented by the function `solve` of the module `module_name`."""

    module_name: str

    @cached_property
    def _module(self) -> ModuleType:
        return import_module(self.module_name)

    def solve(
        self,
        problem: Problem,
        hyperparameters: Hyperparameters,
        warm_start: Candidate | None = None,
        budget: WorkBudget | None = None,
    ) -> Candidate:
        """Run the solver. Only the working set takes a `budget`."""
        if budget is None:
            return self._module.solve(problem, hyperparameters, warm_start)
        return self._module.solve(problem, hyperparameters, warm_start, budget)


TOTAL_VARIATION = StructuredSolver(
    SolverName.TOTAL_VARIATION,
    (
        requirements.SIGNAL,
        requirements.NO_CONSTRAINTS,
        requirements.GRAPH_TERMS,
        requirements.AT_MOST_ONE_RADIUS,
    ),
    "l1forms.solvers.total_variation.solver",
)
NORMAL_EQUATIONS = StructuredSolver(
    SolverName.NORMAL_EQUATIONS,
    (
        requirements.NO_CONSTRAINTS,
        requirements.SQUARED_TERMS,
        requirements.AT_MOST_ONE_RADIUS,
        requirements.POSITIVE_RADII,
    ),
    "l1forms.solvers.normal_equations",
)
WORKING_SET = StructuredSolver(
    SolverName.WORKING_SET,
    (requirements.COEFFICIENT_TERMS, requirements.DISJOINT_GROUPS, requirements.ONLY_BOUNDS),
    "l1forms.solvers.working_set.solver",
)
TREND_FILTER = StructuredSolver(
    SolverName.TREND_FILTER,
    (requirements.NO_CONSTRAINTS, requirements.ONE_TREND_TERM, requirements.NONZERO_RESPONSE),
    "l1forms.solvers.interior_point.trend_filter",
)
AUGMENTED_LAGRANGIAN = StructuredSolver(
    SolverName.AUGMENTED_LAGRANGIAN,
    (
        requirements.WIDE_DESIGN,
        requirements.NO_CONSTRAINTS,
        requirements.GRAPH_TERMS,
        requirements.POSITIVE_RADII,
        requirements.COSTLY_FACTORIZATION,
    ),
    "l1forms.solvers.augmented_lagrangian",
)
INTERIOR_POINT = StructuredSolver(
    SolverName.INTERIOR_POINT,
    (requirements.L1_OR_PENALIZED_SQUARED_TERMS,),
    "l1forms.solvers.interior_point.solver",
)
SQUARED_RADIUS_SEARCH = StructuredSolver(
    SolverName.INTERIOR_POINT,
    (requirements.ONE_SQUARED_RADIUS,),
    "l1forms.solvers.interior_point.squared_radius",
)
CLARABEL = Solver(SolverName.CLARABEL, ())
OSQP = Solver(SolverName.OSQP, (requirements.QUADRATIC_PROGRAM,))

# The fastest first.
STRUCTURED_SOLVERS = (
    TOTAL_VARIATION,
    NORMAL_EQUATIONS,
    WORKING_SET,
    TREND_FILTER,
    AUGMENTED_LAGRANGIAN,
    INTERIOR_POINT,
    SQUARED_RADIUS_SEARCH,
)


def validate_solver_name(solver: object) -> str:
    """Return `solver` in lower case. Raise InputError unless it is in `SOLVER_NAMES`."""
    if not isinstance(solver, str) or solver.lower() not in SOLVER_NAMES:
        raise InputError(f"solver is {solver!r}. Choose one of {', '.join(map(repr, SOLVER_NAMES))}.")
    return solver.lower()


def iter_candidates(
    problem: Problem, hyperparameters: Hyperparameters, solver: str, warm_start: Candidate | None = None
) -> Iterator[SolverAttempt]:
    """Run the solvers that the option `solver` allows, one for each attempt that the caller consumes."""
    option = SolverOption(validate_solver_name(solver))
    cvxpy_backend = OSQP if option is SolverOption.OSQP else CLARABEL
    if reason := cvxpy_backend.get_decline_reason(problem, hyperparameters):
        _reject_option(problem, hyperparameters, f"{option.name} cannot solve this problem: {reason}.")

    has_structured_attempt = False
    is_auto = option is SolverOption.AUTO
    deferred_attempts: list[Callable[[], SolverAttempt]] = []
    structured_attempts = _iter_structured_attempts(
        problem, hyperparameters, warm_start, is_auto, deferred_attempts
    )
    if is_auto and is_small(problem):
        logger.debug("structured solvers postponed: the problem is small")
    elif option in (SolverOption.AUTO, SolverOption.NATIVE):
        for attempt in structured_attempts:
            has_structured_attempt = True
            yield attempt
    has_structured_attempt |= bool(deferred_attempts)

    if option is SolverOption.NATIVE:
        if not has_structured_attempt:
            _reject_option(problem, hyperparameters, NO_STRUCTURED_SOLVER)
        if is_small(problem):
            yield _make_zero_attempt(problem)
    elif (byte_count := _estimate_cvxpy_bytes(problem)) <= limits.FORM_BYTES:
        yield from _iter_cvxpy_attempts(problem, hyperparameters, cvxpy_backend.name)
    else:
        logger.debug("%s declined: its form would take %d bytes", cvxpy_backend.name, byte_count)
        if not has_structured_attempt:  # otherwise the caller reports the failures of the structured solvers
            _check_auto_accepts(problem, hyperparameters, byte_count)
            limits.check_form_bytes(byte_count, 'Use solver="auto"')
    if is_auto:  # those that were postponed
        yield from structured_attempts
    for run_attempt in deferred_attempts:
        yield run_attempt()


def _iter_structured_attempts(
    problem: Problem,
    hyperparameters: Hyperparameters,
    warm_start: Candidate | None,
    has_cvxpy_fallback: bool,
    deferred_attempts: list[Callable[[], SolverAttempt]],
) -> Iterator[SolverAttempt]:
    """Yield attempts with limited work. Append to `deferred_attempts` the same attempts with no limit."""
    capped = cap_row_weights(problem, hyperparameters, relax_fixed_rows=True)

    def run_solver(solver: StructuredSolver, budget: WorkBudget | None = None) -> SolverAttempt:
        try:
            candidate = solver.solve(capped.problem, hyperparameters, capped.apply(warm_start), budget)
        except (SolveError, np.linalg.LinAlgError) as error:
            return _record_failure(solver.name, str(error))
        logger.debug("%s returned a candidate", solver.name)
        return SolverAttempt(solver.name, capped.invert(candidate))

    for solver in STRUCTURED_SOLVERS:
        if reason := solver.get_decline_reason(capped.problem, hyperparameters):
            logger.debug("%s declined: %s", solver.name, reason)
            continue
        budget = (
            _build_budget(capped.problem, hyperparameters, has_cvxpy_fallback)
            if solver is WORKING_SET
            else None
        )
        try:
            attempt = run_solver(solver, budget)
        except BudgetExceededError as error:
            logger.debug("%s stopped: %s", solver.name, error)
            deferred_attempts.append(partial(run_solver, solver))
            continue
        if attempt.candidate is not None and has_cvxpy_fallback and not _has_long_trend(problem):
            deferred_attempts.append(partial(SolverAttempt, *attempt))
            attempt = attempt._replace(candidate=attempt.candidate._replace(max_rounds=MAX_REFINEMENT_ROUNDS))
        yield attempt


def _build_budget(problem: Problem, hyperparameters: Hyperparameters, has_cvxpy_fallback: bool) -> WorkBudget:
    """Return the budget of the working set, which depends on the solver that would follow it."""
    if INTERIOR_POINT.accepts_problem(problem, hyperparameters):
        return WorkBudget(problem.design, INTERIOR_POINT_BUDGET)
    return WorkBudget(problem.design, CVXPY_BUDGET if has_cvxpy_fallback else np.inf)


def _iter_cvxpy_attempts(
    problem: Problem, hyperparameters: Hyperparameters, name: SolverName
) -> Iterator[SolverAttempt]:
    """Yield the candidates of one CVXPY solve, and then the zero start."""
    from l1forms.solvers import cvxpy_solver

    capped = cap_row_weights(problem, hyperparameters)
    dual_values = None
    for candidate in cvxpy_solver.iter_cvxpy_candidates(capped.problem, hyperparameters, name.value):
        dual_values = candidate.dual_values
        logger.debug("%s returned a candidate", name)
        yield SolverAttempt(name, capped.invert(candidate))
    if dual_values is None:
        yield _record_failure(name, "The solver returned no solution.")
    if dual_values:
        logger.debug("%s: restarting from b = 0", name)
        yield SolverAttempt(name, make_zero_candidate(problem)._replace(dual_values=dual_values))
    else:
        yield _make_zero_attempt(problem, dual_values)


def _record_failure(name: SolverName, failure: str) -> SolverAttempt:
    logger.debug("%s failed: %s", name, failure)
    return SolverAttempt(name, None, failure)


def _make_zero_attempt(problem: Problem, dual_values: Sequence[float | None] | None = None) -> SolverAttempt:
    logger.debug("%s: starting from b = 0", SolverName.ACTIVE_SET)
    candidate = make_zero_candidate(problem)._replace(dual_values=dual_values)
    return SolverAttempt(SolverName.ACTIVE_SET, candidate, requires_feasibility_check=True)


def make_zero_candidate(problem: Problem) -> Candidate:
    """Return b = 0, a start from which the active-set refinement can solve the problem alone."""
    return Candidate(np.zeros(problem.design.p), [0.0] * len(problem.penalties))


def _estimate_cvxpy_bytes(problem: Problem) -> int:
    from l1forms.solvers import cvxpy_solver

    return cvxpy_solver.estimate_bytes(problem)


def _reject_option(problem: Problem, hyperparameters: Hyperparameters, reason: str) -> NoReturn:
    """Raise InputError for a `solver` that declines the problem. Suggest "auto" only if that accepts it."""
    _check_auto_accepts(problem, hyperparameters, _estimate_cvxpy_bytes(problem))
    raise InputError(f'{reason} Use solver="auto".')


def _check_auto_accepts(problem: Problem, hyperparameters: Hyperparameters, form_bytes: int) -> None:
    """Raise InputError if every structured solver declines and the CVXPY form is too large."""
    if form_bytes <= limits.FORM_BYTES:
        return
    if not any(solver.accepts_problem(problem, hyperparameters) for solver in STRUCTURED_SOLVERS):
        limits.check_form_bytes(form_bytes, f"{NO_STRUCTURED_SOLVER} Use fewer rows or columns")


def is_small(problem: Problem) -> bool:
    """Return whether CVXPY solves the problem in less time than numba would take to compile a solver."""
    if _has_long_trend(problem):
        return False
    is_data_small = _count_data_entries(problem) <= 20 * MAX_CVXPY_ENTRIES
    return is_data_small and estimate_form_entries(problem) <= MAX_CVXPY_ENTRIES


def estimate_form_entries(problem: Problem) -> int:
    """Return the size of the CVXPY form: the entries of the compressed X, plus 10 per row of D and A."""
    entry_count = _count_data_entries(problem)
    if not problem.design.is_sparse:
        entry_count = min(entry_count, problem.design.p**2)
    return entry_count + 10 * sum(block.operator.shape[0] for block in problem.row_blocks)


def _count_data_entries(problem: Problem) -> int:
    return problem.design.n if isinstance(problem.quadratic, SignalModel) else problem.design.matrix.size


def _has_long_trend(problem: Problem) -> bool:
    is_constrained = problem.constraints is not None and problem.design.p > MAX_SHORT_TREND_LENGTH
    max_condition = MAX_CONSTRAINED_CVXPY_CONDITION if is_constrained else MAX_CVXPY_CONDITION
    return any(
        isinstance(D, SplineOperator) and D.shape[1] ** D.order > max_condition for D in problem.operators
    )
