"""The proximal Newton loop, and the certificate of its result.

Each step minimizes the quadratic model of the loss plus the terms, in the user's form: a radius stays a
radius, and the model's multiplier converges to the true one. Early steps take any solver's candidate. Once
the steps are small, the model goes through the whole least-squares pipeline, which finds the exact face and
selects a minimizer. The certificate is then computed again from the gradient of the true loss at that
minimizer, and includes the gradient in the intercept.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from l1forms.errors import SolveError
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.optimality.active_set import refine_candidate
from l1forms.optimality.certificate import CERTIFICATE_TOLERANCE, compute_certificate
from l1forms.optimality.newton import huber
from l1forms.optimality.newton.compression import CompressedModel, build_model
from l1forms.optimality.newton.objective import Point, SmoothObjective
from l1forms.optimality.newton.quadratic import LocalModel, build_local_model
from l1forms.optimality.newton.separation import (
    find_separating_direction,
    has_vanishing_slopes,
    make_multiplier_error,
    make_separation_error,
)
from l1forms.optimality.newton.steps import TARGET_ERROR, WARM_DAMPING, NewtonSteps
from l1forms.optimality.pipeline import Solution, check_feasibility, refine_and_certify, solve_problem
from l1forms.optimality.solution_set import is_provably_unique
from l1forms.optimality.tie_breaking import move_to_minimizer
from l1forms.problem.problem import Candidate, Hyperparameters, Iterate, Problem
from l1forms.problem.row_table import TableDesign
from l1forms.problem.smooth_losses import Huber
from l1forms.problem.tolerances import ACCEPTABLE_TOLERANCE, compute_error_ratio
from l1forms.solvers.registry import (
    WORKING_SET,
    SolverName,
    SolverOption,
    is_small,
    iter_candidates,
    make_zero_candidate,
)
from l1forms.solvers.smoothing import is_quadratic
from l1forms.utils.typing import Array

MAX_STEPS = 400
MAX_FAILED_CERTIFICATES = 8
# Sizes and errors are those of `steps`.
MAX_STALLED_SIZE = 1e-3  # steps below it that no longer shrink are rounding error
MAX_FACE_REUSE_SIZE = 1e-2  # after such a step, the active-set method is quicker than a solver
MAX_ACTIVE_SET_COLUMNS = 300  # up to here it is always quicker
MAX_ACTIVE_SET_ROUNDS = 40
MAX_SAMPLED_STEPS = 4
MIN_SAMPLED_ERROR = 0.05  # above it, a Hessian from a sample of the rows gives as good a step
SEPARATION_CHECK_STEP = 12  # a minimizer that exists is usually found in fewer steps
MAX_MULTIPLIER_ERROR = 1e-10  # relative; a certified fit with a larger one takes a further step
MIN_EFFECTIVE_GRADIENT = 1e-9  # of the gradient's scale; a smaller term cannot be told from lam = 0
MIN_RESOLVED_GRADIENT = 10 * CERTIFICATE_TOLERANCE  # likewise; the sign of a smaller entry is not certified


class NewtonResult(NamedTuple):
    """A certified solution of the model at the minimizer, and the minimizer's center."""

    solution: Solution
    model: LocalModel
    drift: float
    center: float
    minimizer_set: Solution | None = None  # for Huber's loss, if `solution` has further minimizers
    has_unique_center: bool = True  # at these coefficients
    has_free_intercept: bool = False  # whether no row gives the intercept any curvature


class NewtonIteration:
    """One solve. `structure` holds the terms and constraints."""

    def __init__(
        self,
        objective: SmoothObjective,
        structure: Problem,
        hyperparameters: Hyperparameters,
        solver: str,
    ) -> None:
        self.objective = objective
        self.structure = structure
        self.hyperparameters = hyperparameters
        self.solver = solver
        self.next_model: LocalModel | None = None  # from the working set, at its minimizer
        self.candidate: Candidate | None = None  # the minimizer of the latest model
        self.solver_name = str(SolverName.ACTIVE_SET)
        self.may_compress = True
        self._is_table = isinstance(objective.design, TableDesign)
        self._is_known_to_exist = False

    def run_from_result(self, result: NewtonResult) -> NewtonResult:
        """Start from the minimizer at other hyperparameters."""
        candidate = result.solution.iterate.to_candidate()
        if np.isfinite(candidate.lam).all():
            self.candidate = candidate
        steps = NewtonSteps(
            self.objective, self.objective.evaluate_point(result.solution.coef, result.center), WARM_DAMPING
        )
        steps.model = result.model
        steps.drift = result.drift
        return self.run(steps)

    def run(self, steps: NewtonSteps) -> NewtonResult:
        """Return the certified minimizer. Raise SeparationError if there is none, or else SolveError."""
        if self._is_separation_likely():
            self.check_minimizer_exists()
        try:
            if not self._is_table and self._accepts_working_set():
                self._search_working_set(steps)
            result = self._iterate(steps)
            if isinstance(self.objective.loss, Huber):
                result = self._select_huber_minimizer(result, steps.point)
        except SolveError:
            check_feasibility(self.structure, self.hyperparameters)
            self.check_minimizer_exists()
            if has_vanishing_slopes(self.objective, steps.point) and any(self.hyperparameters.radius):
                self._check_terms_suffice(
                    [index for index, lam in enumerate(self.hyperparameters.lam) if lam]
                )
            raise
        if has_vanishing_slopes(self.objective, steps.point):
            self.check_minimizer_exists()
            self._check_multipliers(result.solution)
        return result

    def _accepts_working_set(self) -> bool:
        """Return whether X is large, the terms suit coordinate descent, and any constraints are on signs.

        Without a kink, the descent searches slowly for a multiplier, and a wide X is solved in its rows.
        """
        structure = self.structure
        hyperparameters = self.hyperparameters
        design = self.objective.design
        if self.objective.is_signal or 0 in hyperparameters.radius:
            return False
        if structure.constraints and (self._is_table or not structure.constraints.is_homogeneous):
            return False
        if not self._has_kink() and (
            None in hyperparameters.lam
            or not any(hyperparameters.lam)
            or design.is_sparse
            or structure.quadratic.prefers_rows(design.p)
        ):
            return False
        is_selected = self.solver == SolverOption.NATIVE or (
            self.solver == SolverOption.AUTO and (self._is_table or not is_small(structure))
        )
        return is_selected and WORKING_SET.accepts_problem(structure, hyperparameters)

    def _has_kink(self) -> bool:
        return any(self.structure.penalties[index].has_kink for index in self._find_bounding_terms())

    def _search_working_set(self, steps: NewtonSteps) -> None:
        from l1forms.optimality.newton.working_set import WorkingSetSearch  # loads numba

        search = WorkingSetSearch(steps, self.structure, self.hyperparameters, self.candidate)
        self.candidate = search.find_candidate()
        self.next_model = search.final_model
        self.solver_name = str(SolverName.WORKING_SET)
        self.may_compress = False  # the face needs only the Hessian of its own columns

    def _build_model(
        self, objective: SmoothObjective, point: Point, damping: float, may_sample: bool = False
    ) -> LocalModel:
        model, self.next_model = self.next_model, None
        if model is None and self.may_compress:
            return build_model(objective, point, damping, may_sample)
        return model or build_local_model(objective, point, damping)

    def _iterate(self, steps: NewtonSteps) -> NewtonResult:
        failure_count = 0
        reason = f"The steps did not become small in {MAX_STEPS} iterations."
        for step_index in range(MAX_STEPS):
            if step_index == SEPARATION_CHECK_STEP and self.objective.loss.has_likelihood:
                self.check_minimizer_exists()
            is_final = steps.predict_error() <= TARGET_ERROR or self._is_stalled(steps)
            is_far = step_index < MAX_SAMPLED_STEPS and steps.error > MIN_SAMPLED_ERROR and not is_final
            may_sample = is_far and (steps.model is None or steps.model.hessian_error > 0)  # not if warm
            builder = partial(self._build_model, may_sample=may_sample)
            model = steps.update_model(builder, is_damped=not is_final)
            problem = replace(self.structure, quadratic=model.quadratic)
            if not is_final:
                steps.take_step(self._solve_roughly(problem, steps))
                continue
            solution = self.solve_model(problem, steps.point.coef)
            is_at_anchor = np.array_equal(solution.coef, steps.point.coef)
            if (
                not is_at_anchor
                or abs(steps.point.center_gradient) > ACCEPTABLE_TOLERANCE.data * model.term_sum
            ):
                step_length = steps.take_step(solution.coef)
                if step_length < 1 or not (steps.error <= TARGET_ERROR or self._is_stalled(steps)):
                    continue
                model = model.move_anchor(steps.point)
                solution = self._certify_true_loss(solution, model)
            solution = _add_center_condition(solution, model, steps.point)
            certificate = solution.certificate
            if certificate.ok:
                result = NewtonResult(solution, model, steps.drift, steps.point.center)
                return result if _resolves_multipliers(solution) else self._polish_result(result, steps)
            reason = f"The KKT residual is {certificate.residual:.1e}, above {certificate.tolerance:g}."
            steps.model = None
            failure_count += 1
            if failure_count == MAX_FAILED_CERTIFICATES:
                break
        raise SolveError(
            f"No solution could be certified for loss={self.objective.loss!r}. {reason} "
            "Use a larger lam or a smaller radius, or rescale the columns."
        )

    def _polish_result(self, result: NewtonResult, steps: NewtonSteps) -> NewtonResult:
        """Return `result` after one more Newton step, if that is certified too."""
        objective = self.objective
        point = steps.point
        with suppress(SolveError):
            model = self._build_model(objective, point, steps.final_damping)
            solution = self.solve_model(replace(self.structure, quadratic=model.quadratic), point.coef)
            point = objective.evaluate_point(solution.coef, model.build_step(point, solution.coef).center)
            model = model.move_anchor(point)
            solution = _add_center_condition(self._certify_true_loss(solution, model), model, point)
            if solution.certificate.ok:
                steps.point = point
                return NewtonResult(solution, model, result.drift, point.center)
        return result

    def _select_huber_minimizer(self, result: NewtonResult, point: Point) -> NewtonResult:
        """Return `result` on the model with no curvature on the outliers, and break any tie that it has."""
        wide_tolerance, narrow_tolerance = huber.BOUNDARY_TOLERANCES
        try:
            return self._break_huber_tie(result, point, wide_tolerance)
        except SolveError:
            return self._break_huber_tie(result, point, narrow_tolerance)

    def _break_huber_tie(self, result: NewtonResult, point: Point, tolerance: float) -> NewtonResult:
        objective = self.objective
        inlier_objective = huber.exclude_boundary(objective, tolerance)
        point = point._replace(derivatives=inlier_objective.compute_derivatives(point.eta))
        outlier_rows = huber.find_outliers(inlier_objective, point)
        if not len(outlier_rows):
            return result
        has_free_intercept = huber.has_free_intercept(objective, outlier_rows)
        if has_free_intercept:
            inlier_objective = huber.drop_intercept(inlier_objective)
        model = self._build_model(inlier_objective, point, 0.0)
        model.quadratic.linear_term_sums = huber.compute_outlier_term_sums(objective, outlier_rows)
        solution = replace(result.solution, problem=replace(self.structure, quadratic=model.quadratic))
        solution = replace(solution, is_provably_unique=is_provably_unique(solution.build_face()))
        if solution.is_provably_unique and not has_free_intercept:
            return result._replace(solution=solution, drift=0.0)
        minimizer_set = None
        iterate = solution.iterate
        if not solution.is_provably_unique:
            minimizer_set = huber.solve_with_outlier_constraints(
                objective, point, outlier_rows, model, solution
            )
            iterate = move_to_minimizer(solution.build_face(), minimizer_set.coef).iterate
        tied = NewtonResult(solution, model, 0.0, point.center, minimizer_set, True, has_free_intercept)
        return self.certify_minimizer(tied, point, iterate, tolerance)

    def certify_minimizer(
        self,
        result: NewtonResult,
        point: Point,
        iterate: Iterate,
        tolerance: float = huber.BOUNDARY_TOLERANCES[0],
    ) -> NewtonResult:
        """Return `result`, which is at `point`, moved to the minimizer `iterate` and certified again."""
        objective = self.objective
        solution = result.solution
        model = result.model
        if result.has_free_intercept:
            lower, upper = huber.compute_center_range(objective, point, iterate.coef)
        else:
            lower = upper = model.build_step(point, iterate.coef).center
        point = objective.evaluate_point(iterate.coef, (lower + upper) / 2)
        model = model.move_anchor(point)
        solution = _add_center_condition(
            self._certify_true_loss(replace(solution, iterate=iterate), model), model, point
        )
        if not solution.certificate.ok:
            raise SolveError(
                f"The selected minimizer of loss={objective.loss!r} has the KKT residual "
                f"{solution.certificate.residual:.1e}. Use a larger delta or lam, or rescale the columns."
            )
        has_unique_center = upper - lower <= tolerance * objective.predictor_scale
        return result._replace(
            solution=solution, model=model, center=point.center, has_unique_center=has_unique_center
        )

    def _is_stalled(self, steps: NewtonSteps) -> bool:
        return steps.size <= MAX_STALLED_SIZE and not steps.is_contracting

    def _solve_roughly(self, problem: Problem, steps: NewtonSteps) -> Array:
        """Return a minimizer of the model, with no certificate and no tie-breaking."""
        hyperparameters = self.hyperparameters
        has_differences = not all(isinstance(term.operator, SelectionOperator) for term in problem.penalties)
        if has_differences and is_quadratic(problem, hyperparameters):  # it may be too stiff for less
            return self.solve_model(problem, steps.point.coef).coef
        # The kernels of a table have loaded numba, and coordinate descent needs no SVD of a singular face.
        if self._is_table and self._accepts_working_set():
            self.candidate = WORKING_SET.solve(problem, hyperparameters, self._get_warm_start())._replace(
                is_converged=False
            )
            self.solver_name = str(SolverName.WORKING_SET)
            return self.candidate.coef
        if self._prefers_active_set(problem, steps.size):
            with suppress(SolveError):
                start = self.candidate or self._make_first_candidate(problem)
                face = refine_candidate(problem, hyperparameters, start, max_rounds=MAX_ACTIVE_SET_ROUNDS)
                self.candidate = face.iterate.to_candidate()
                return self.candidate.coef
        if self.solver in (SolverOption.AUTO, SolverOption.NATIVE) and not is_small(problem):
            with suppress(SolveError):
                attempt = next(iter_candidates(problem, hyperparameters, self.solver, self._get_warm_start()))
                if (candidate := attempt.candidate) is not None and not attempt.requires_feasibility_check:
                    if not (self._has_kink() or candidate.is_converged):  # it may have left all the work
                        candidate = refine_candidate(
                            problem, hyperparameters, candidate
                        ).iterate.to_candidate()
                    self.solver_name = str(attempt.solver_name)
                    self.candidate = candidate._replace(is_converged=False)
                    return candidate.coef
        return self._record_solution(solve_problem(problem, hyperparameters, self.solver)).coef

    def _make_first_candidate(self, problem: Problem) -> Candidate:
        """Start from the unpenalized minimizer if it is cheap: activating rows takes fewer rounds."""
        candidate = make_zero_candidate(problem)
        quadratic = problem.quadratic
        if not isinstance(quadratic, CompressedModel) or not quadratic.design.has_full_column_rank:
            return candidate
        if problem.constraints is not None or 0 in self.hyperparameters.radius:
            return candidate
        if any(term.is_curved for term in problem.penalties):
            return candidate
        return Candidate(quadratic.find_unpenalized_minimizer(), candidate.lam)

    def _get_warm_start(self) -> Candidate | None:
        candidate = self.candidate
        return candidate if candidate is not None and np.isfinite(candidate.lam).all() else None

    def _prefers_active_set(self, problem: Problem, previous_size: float) -> bool:
        if self.solver != SolverOption.AUTO:
            return self.candidate is not None and previous_size <= MAX_FACE_REUSE_SIZE
        if self.candidate is None and problem.constraints and not problem.constraints.is_homogeneous:
            return False  # the method needs a feasible start
        if problem.design.p <= MAX_ACTIVE_SET_COLUMNS or 0 in self.hyperparameters.radius:
            return True
        return self.candidate is not None and (previous_size <= MAX_FACE_REUSE_SIZE or is_small(problem))

    def solve_model(self, problem: Problem, coef: Array) -> Solution:
        """Return the selected minimizer of the model, from the face of the latest candidate if possible."""
        hyperparameters = self.hyperparameters
        if self.candidate is not None and self.solver in (SolverOption.AUTO, SolverOption.NATIVE):
            with suppress(SolveError):
                return self._record_solution(
                    refine_and_certify(problem, hyperparameters, self.candidate, self.solver_name)
                )
        return self._record_solution(solve_problem(problem, hyperparameters, self.solver))

    def _record_solution(self, solution: Solution) -> Solution:
        self.solver_name = solution.solver
        self.candidate = solution.iterate.to_candidate()
        return solution

    def _certify_true_loss(self, solution: Solution, model: LocalModel) -> Solution:
        """Certify `solution` again, with a `model` that has the true gradient at its coefficients."""
        quadratic = model.quadratic
        anchored = replace(solution, problem=replace(solution.problem, quadratic=quadratic))
        certificate = solution.certificate
        if solution.iterate.has_exact_subgradients:  # its witnesses are gone, so add the gradient's change
            change = quadratic.anchor_gradient - solution.problem.quadratic.compute_gradient(solution.coef)
            error = compute_error_ratio(change, quadratic.compute_gradient_scale(solution.coef))
            certificate = replace(certificate, stationarity=certificate.stationarity + error)
        else:
            face = anchored.build_face()
            certificate = compute_certificate(
                anchored.problem,
                self.hyperparameters,
                solution.iterate,
                face.basis,
                face.compute_quadratic_null_basis(),
            )
        return replace(anchored, certificate=certificate)

    # Separation.

    def _find_bounding_terms(self) -> list[int]:
        return [index for index, lam in enumerate(self.hyperparameters.lam) if lam != 0]

    def _is_separation_likely(self) -> bool:
        """Return whether y is constant, or nothing penalizes as many coefficients as there are rows."""
        objective = self.objective
        is_unpenalized = not self._find_bounding_terms() and objective.design.p >= objective.design.n - 1
        return objective.loss.has_likelihood and (is_unpenalized or not np.ptp(objective.y))

    def check_minimizer_exists(self) -> None:
        """Raise SeparationError if the loss decreases forever in a direction that no term sees."""
        if self._is_known_to_exist:
            return
        term_indices = self._find_bounding_terms()
        direction = find_separating_direction(self.structure, self.objective, term_indices)
        if direction is not None:
            free_terms = [
                term for term, lam in zip(self.structure.penalties, self.hyperparameters.lam) if lam == 0
            ]
            has_free_term = any(term.operator.matvec(direction).any() for term in free_terms)
            raise make_separation_error(self.structure, self.objective, direction, has_free_term) from None
        self._is_known_to_exist = True

    def _check_multipliers(self, solution: Solution) -> None:
        """Raise an error if only multipliers of the size of rounding error keep the coefficients finite."""
        scale = solution.problem.quadratic.compute_gradient_scale(solution.coef)
        term_indices = self._find_bounding_terms()
        effective_terms: Sequence[int] = [
            index for index in term_indices if self._is_effective(solution, index, scale)
        ]
        if len(effective_terms) < len(term_indices):
            self._check_terms_suffice(effective_terms)

    def _check_terms_suffice(self, term_indices: Sequence[int]) -> None:
        """Raise NegligibleMultiplierError unless the terms `term_indices` alone give the loss a minimizer."""
        direction = find_separating_direction(self.structure, self.objective, term_indices)
        if direction is not None:
            raise make_multiplier_error(self.structure, self.objective, direction) from None

    def _is_effective(self, solution: Solution, term_index: int, gradient_scale: Array) -> bool:
        iterate = solution.iterate
        row_sizes = np.abs(iterate.subgradients[term_index]) + iterate.active_masks[term_index]
        term_gradient = self.structure.penalties[term_index].operator.abs_rmatvec(row_sizes)
        lam = iterate.lam[term_index]
        if lam == np.inf:
            return True
        is_resolved = (lam * term_gradient > MIN_RESOLVED_GRADIENT * gradient_scale) | (term_gradient == 0)
        may_have_ties = self.structure.breaks_ties and not solution.is_provably_unique
        if may_have_ties and not is_resolved.all():  # lam selects among dependent columns
            return False
        return bool((lam * term_gradient > MIN_EFFECTIVE_GRADIENT * gradient_scale).any())


def _resolves_multipliers(solution: Solution) -> bool:
    """Return whether the KKT residual is negligible beside the gradient that each term cancels, if any."""
    quadratic = solution.problem.quadratic
    iterate = solution.iterate
    scale = quadratic.compute_gradient_scale(solution.coef)
    for term, lam, subgradient in zip(solution.problem.penalties, iterate.lam, iterate.subgradients):
        if 0 < lam < np.inf:
            gradient = np.abs(quadratic.compute_gradient(solution.coef))
            if np.count_nonzero(subgradient):  # the rest of the gradient may belong to constraints
                gradient = np.minimum(gradient, lam * term.operator.abs_rmatvec(np.abs(subgradient)))
            if solution.certificate.stationarity > MAX_MULTIPLIER_ERROR * compute_error_ratio(
                gradient, scale
            ):
                return False
    return True


def _add_center_condition(solution: Solution, model: LocalModel, point: Point) -> Solution:
    """Include the gradient in the intercept in the certificate's stationarity."""
    certificate = solution.certificate
    center_error = compute_error_ratio(np.array(point.center_gradient), model.term_sum)
    stationarity = float(np.max([certificate.stationarity, center_error]))
    return replace(solution, certificate=replace(certificate, stationarity=stationarity))
