"""The route of problems with sums of structured penalties.

A penalized sum is its summands as separate terms with a common lam, which the route of that expanded problem
solves. The multiplier of a constrained sum comes from a search over such solutions, with one level of nesting
for each further constrained sum.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from l1forms.errors import InputError, SolveError
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.optimality.optimum import Optimum, Route
from l1forms.optimality.pipeline import check_feasibility
from l1forms.optimality.sums.minimizers import select_minimizer
from l1forms.optimality.sums.optimum import SumOptimum
from l1forms.optimality.sums.search import MultiplierSearch
from l1forms.optimality.tie_breaking import minimize_norms
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.penalties import GroupPenalty, Penalty, StructuredPenalty
from l1forms.problem.penalty_sum import expand_sums, get_summands, stack_norms
from l1forms.problem.problem import ConvexProblem, Hyperparameters, build_problem
from l1forms.problem.tolerances import ROW_TOLERANCE, ErrorBounds
from l1forms.utils.typing import Array


@dataclass(frozen=True, eq=False)
class SumRoute(Route):
    """Solves `problem` with the route that `select_route` chooses for its summands."""

    problem: ConvexProblem
    select_route: Callable[[ConvexProblem], Route]

    def __getstate__(self) -> dict[str, Any]:
        """Omit the expanded problem's route, which may hold compiled programs."""
        return {"problem": self.problem, "select_route": self.select_route}

    @cached_property
    def spans(self) -> list[range]:
        """For each term, the indices of its summands in the expanded problem."""
        counts = (len(get_summands(penalty)) for penalty in self.problem.penalties)
        return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]

    @cached_property
    def _summands(self) -> tuple[StructuredPenalty, ...]:
        return cast(tuple[StructuredPenalty, ...], expand_sums(self.problem.penalties))

    @cached_property
    def _expanded_route(self) -> Route:
        return self._select_route_with(self._summands)

    def _select_route_with(self, penalties: tuple[Penalty, ...]) -> Route:
        """Return the route of the problem with `penalties` in place of its terms."""
        problem = self.problem
        return self.select_route(
            build_problem(
                problem.quadratic,
                penalties,
                problem.constraints,
                problem.loss,
                problem.y,
                problem.offset,
                problem.name_columns,
            )
        )

    def solve_problem(
        self, hyperparameters: Hyperparameters, solver: str = "auto", warm_start: Optimum | None = None
    ) -> SumOptimum:
        assert warm_start is None or isinstance(warm_start, SumOptimum)
        if any(radius is not None for radius in hyperparameters.radius):
            check_feasibility(self.problem, hyperparameters, self._compute_min_radius)
        optimum = self.solve_terms(hyperparameters, solver, warm_start)
        if self._find_constrained_sums(hyperparameters):
            optimum = select_minimizer(self._select_min_multipliers(optimum))
        if not optimum.certificate.ok and optimum.has_summand_radii:
            optimum = self._certify_at_common_lams(optimum)
        certificate = optimum.certificate
        if not certificate.ok:
            raise SolveError(
                f"No solution could be certified: the KKT residual is {certificate.residual:.1e}, above the "
                f"tolerance {certificate.tolerance:g}. Try another solver, or rescale the columns."
            )
        return optimum

    def _certify_at_common_lams(self, optimum: SumOptimum) -> SumOptimum:
        """Test the same coefficients with each sum's lam in place of its summands' own multipliers.

        On an ill-conditioned X, rounding error in the gradient keeps those from agreeing to the tolerance.
        """
        parameters = optimum.expanded.hyperparameters
        for lam, span in zip(optimum.lam, self.spans):
            for summand_index in span if len(span) > 1 and 0 < lam < np.inf else ():
                parameters = parameters.replace_term(summand_index, lam=lam)
        return replace(optimum, expanded=optimum.expanded.move_to_minimizer(parameters, optimum.coef))

    def solve_terms(
        self, hyperparameters: Hyperparameters, solver: str, warm_start: SumOptimum | None
    ) -> SumOptimum:
        """Return a minimizer with any valid multipliers. The caller tests its certificate."""
        constrained_sums = self._find_constrained_sums(hyperparameters)
        if not constrained_sums:
            return self._solve_expanded(hyperparameters, self._expand(hyperparameters), solver, warm_start)
        index = constrained_sums[0]
        radius = hyperparameters.radius[index]
        search = MultiplierSearch(self, hyperparameters, index, solver, warm_start)
        if radius:
            lam = warm_start.lam[index] if warm_start else 0.0
            optimum = search.solve_at_radius(
                radius, lam if 0 < lam < np.inf else self.estimate_lam(index, radius)
            )
        else:
            optimum = self._solve_at_zero_radius(search)
        return search.constrain_term(optimum)

    def _find_constrained_sums(self, hyperparameters: Hyperparameters) -> list[int]:
        entries = enumerate(zip(self.spans, hyperparameters.radius))
        return [index for index, (span, radius) in entries if len(span) > 1 and radius is not None]

    def _expand(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        """Give each summand the lam or the radius of its term."""
        lam, radius = (
            tuple(value for value, span in zip(values, self.spans) for _ in span)
            for values in hyperparameters
        )
        return Hyperparameters(lam, radius)

    def _solve_expanded(
        self,
        hyperparameters: Hyperparameters,
        expanded_parameters: Hyperparameters,
        solver: str,
        warm_start: SumOptimum | None,
    ) -> SumOptimum:
        start = warm_start.expanded if warm_start else None
        try:
            expanded = self._expanded_route.solve_problem(expanded_parameters, solver, start)
        except SolveError:  # a step of the search can leave the warm start far behind
            if start is None:
                raise
            expanded = self._expanded_route.solve_problem(expanded_parameters, solver)
        lam = tuple(
            expanded.get_lam(span[0]) if value is None else value
            for value, span in zip(hyperparameters.lam, self.spans)
        )
        solver_name = warm_start.solver if warm_start and solver == "auto" else expanded.solver
        return SumOptimum(self, expanded, hyperparameters, lam, solver_name)

    def solve_with_summand_radii(self, optimum: SumOptimum, radii: Mapping[int, float]) -> SumOptimum:
        """Solve again at the multipliers of `optimum`, but with `radii` on some summands."""
        parameters = optimum.expanded.hyperparameters
        for lam, span in zip(optimum.lam, self.spans):
            for summand_index in span:
                if parameters.radius[summand_index] is None:
                    parameters = parameters.replace_term(summand_index, lam=lam)
        for summand_index, radius in radii.items():
            parameters = parameters.replace_term(summand_index, radius=float(radius))
        result = self._solve_expanded(optimum.hyperparameters, parameters, "auto", optimum)
        term_lams = tuple(
            old if len(span) > 1 else new for old, new, span in zip(optimum.lam, result.lam, self.spans)
        )
        return replace(result, lam=term_lams)

    def estimate_lam(self, term_index: int, radius: float) -> float:
        """Return a rough multiplier of `radius`: the least that a summand alone would need."""
        design = self.problem.design
        gradient = self.problem.quadratic.compute_gradient(np.zeros(design.p))
        estimates = []
        for summand_index in self.spans[term_index]:
            summand = self._summands[summand_index]
            column_sums = summand.operator.abs_rmatvec(np.ones(summand.operator.shape[0]))
            ratios = np.abs(gradient[column_sums > 0]) / column_sums[column_sums > 0]
            if summand.has_kink:
                estimates.append(ratios.max(initial=0) / 2)
            elif radius:
                estimates.append(np.linalg.norm(ratios) / (2 * np.sqrt(radius)))
        return float(min(filter(None, estimates), default=1.0))

    def _solve_at_zero_radius(self, search: MultiplierSearch) -> SumOptimum:
        """Return the minimizer at which every summand is 0, with lam_max as its multiplier.

        The squared summands have no gradient there, so the norms alone determine the multiplier. It is
        infinite if a squared summand stays positive when the norms are 0.
        """
        index = search.term_index
        span = self.spans[index]
        norm_indices = [j for j in span if self._summands[j].has_kink]
        lam = self.estimate_lam(index, 0.0)
        if len(norm_indices) < len(span):
            penalized = search.solve_at(lam)
            optimum = self._solve_with_zero_summands(search, penalized, norm_indices)
            if not self._has_zero_rows(optimum, span):
                optimum = self._solve_with_zero_summands(search, optimum, span)
                return optimum.replace_lam(index, np.inf)
            if len(norm_indices) == 1 and len(self._find_constrained_sums(search.hyperparameters)) == 1:
                return search.solve_at(optimum.expanded.get_lam(norm_indices[0]))
        lam = search.find_threshold(0.0, lam, direction=-1, inside_lam=np.inf)
        return search.latest if search.latest and search.latest.lam[index] == lam else search.solve_at(lam)

    def _solve_with_zero_summands(
        self, search: MultiplierSearch, optimum: SumOptimum, summand_indices: Sequence[int]
    ) -> SumOptimum:
        """Constrain some summands of the searched term to 0, beside any other constrained sums."""
        if len(self._find_constrained_sums(search.hyperparameters)) == 1:
            return self.solve_with_summand_radii(optimum, dict.fromkeys(summand_indices, 0.0))
        # Each other sum needs its own search, on a route that has this term's summands as terms.
        index = search.term_index
        span = self.spans[index]
        penalties = self.problem.penalties
        separated = (*penalties[:index], *get_summands(penalties[index]), *penalties[index + 1 :])
        route = SumRoute(replace(self.problem, penalties=separated), self.select_route)
        lam, radius = search.hyperparameters
        summand_lams = (None if j in summand_indices else optimum.lam[index] for j in span)
        summand_radii = (0.0 if j in summand_indices else None for j in span)
        result = route.solve_terms(
            Hyperparameters(
                (*lam[:index], *summand_lams, *lam[index + 1 :]),
                (*radius[:index], *summand_radii, *radius[index + 1 :]),
            ),
            search.solver,
            None,
        )
        term_lams = (*result.lam[:index], optimum.lam[index], *result.lam[index + len(span) :])
        return replace(optimum, expanded=result.expanded, lam=term_lams)

    def _has_zero_rows(self, optimum: SumOptimum, summand_indices: Sequence[int]) -> bool:
        """Return whether D b is zero to rounding error for each of these summands."""
        solution = optimum.get_face_solution()
        row_scales = ErrorBounds(solution.problem, solution.iterate).row_scales
        return all(
            (
                np.abs(solution.iterate.compute_rows(solution.problem, j)) <= ROW_TOLERANCE * row_scales[j]
            ).all()
            for j in summand_indices
        )

    def _may_have_constant_norm(self, hyperparameters: Hyperparameters, term_index: int) -> bool:
        """Return whether constraints or other radii can keep a positive norm constant as its lam varies."""
        constraints = self.problem.constraints
        other_radii = hyperparameters.replace_term(term_index).radius
        return any(other_radii) or not (constraints is None or constraints.is_homogeneous)

    def _select_min_multipliers(self, optimum: SumOptimum) -> SumOptimum:
        """Return the minimizer with the least multipliers, in the order of the terms."""
        original = optimum.hyperparameters
        for index, radius in enumerate(original.radius):
            lam = optimum.lam[index]
            if not (radius and lam and self._may_have_constant_norm(optimum.hyperparameters, index)):
                continue
            search = MultiplierSearch(self, optimum.hyperparameters, index)
            min_lam = search.find_interval_end(optimum, direction=-1)
            if min_lam < lam:
                trial = search.solve_at(min_lam)
                if replace(trial, hyperparameters=original).certificate.ok:
                    optimum = trial  # the term stays penalized while the later multipliers decrease
        return replace(optimum, hyperparameters=original)

    def compute_lam_interval(self, optimum: SumOptimum, term_index: int) -> tuple[float, float]:
        """Return the minimum and maximum multiplier of a term's radius, or of its value if it has none."""
        hyperparameters = optimum.hyperparameters
        span = self.spans[term_index]
        if len(span) == 1 and not self._find_constrained_sums(hyperparameters):
            return optimum.expanded.compute_lam_interval(span[0])
        lam = optimum.lam[term_index]
        norm = optimum.compute_norm(term_index)
        radius = hyperparameters.radius[term_index]
        if radius is None:
            radius = norm
        if lam == np.inf or radius - norm > optimum.compute_norm_tolerance(term_index, radius):
            return lam, lam
        search = MultiplierSearch(self, hyperparameters, term_index, latest=optimum)
        if radius == 0:
            return search.find_threshold(0.0, lam / 2, direction=-1, inside_lam=lam), np.inf
        if not self._may_have_constant_norm(hyperparameters, term_index):
            return lam, lam
        return search.find_interval_end(optimum, direction=-1), search.find_interval_end(optimum, direction=1)

    def _compute_min_radius(self, hyperparameters: Hyperparameters, term_index: int) -> float:
        """Return the minimum of a term that the constraints and the other terms' radii allow."""
        constraints = self.problem.constraints
        if constraints is None or constraints.contains_zero:
            return 0.0
        zero_loss = QuadraticModel(np.zeros((1, self.problem.design.p)), np.zeros(1))
        route = SumRoute(ConvexProblem(zero_loss, self.problem.penalties, constraints), self.select_route)
        zero_lam = tuple(None if lam is None else 0.0 for lam in hyperparameters.lam)
        norm_objective = Hyperparameters(zero_lam, hyperparameters.radius).replace_term(term_index, lam=1.0)
        return route.solve_terms(norm_objective, "auto", None).compute_norm(term_index)

    def compute_lam_max(self, hyperparameters: Hyperparameters, term_index: int) -> float:
        span = self.spans[term_index]
        hyperparameters = hyperparameters.replace_term(term_index, lam=0.0)
        if len(span) == 1 and not self._find_constrained_sums(hyperparameters):
            return self._expanded_route.compute_lam_max(self._expand(hyperparameters), span[0])
        check_feasibility(self.problem, hyperparameters, self._compute_min_radius)
        min_radius = self._compute_min_radius(hyperparameters, term_index)
        if min_radius == 0:
            if (stacked := self._stack_coupled_term(term_index)) is not None:
                penalties = self.problem.penalties
                route = self._select_route_with(
                    (*penalties[:term_index], stacked, *penalties[term_index + 1 :])
                )
                with suppress(SolveError):
                    return route.compute_lam_max(hyperparameters, term_index)
            at_zero = hyperparameters.replace_term(term_index, radius=0.0)
            return self.solve_terms(at_zero, "auto", None).lam[term_index]
        search = MultiplierSearch(self, hyperparameters, term_index)
        initial_lam = self.estimate_lam(term_index, min_radius)
        return search.find_threshold(min_radius, initial_lam, direction=-1, inside_lam=np.inf)

    def _stack_coupled_term(self, term_index: int) -> GroupPenalty | None:
        """Return a sum of norms as one group term if constraints link coefficients, and otherwise None.

        The lam_max of that term is one cone program. The search would solve next to lam_max, where the
        feasible duals shrink to a point that the refinement approaches slowly.
        """
        constraints = self.problem.constraints
        if constraints is None or isinstance(constraints.operator, SelectionOperator):
            return None
        return stack_norms(self.problem.penalties[term_index]) if len(self.spans[term_index]) > 1 else None

    def compute_radius_max(self, hyperparameters: Hyperparameters, term_index: int) -> float:
        hyperparameters = hyperparameters.replace_term(term_index, lam=0.0)
        try:
            optimum = self.solve_terms(hyperparameters, "auto", None)
        except InputError:
            # The loss does not attain its infimum. This solve raises again if no lam prevents that.
            MultiplierSearch(self, hyperparameters, term_index).solve_at(self.estimate_lam(term_index, 1.0))
            return np.inf
        return float(self.minimize_summand_norms(optimum, term_index)[0].sum())

    def minimize_summand_norms(self, optimum: SumOptimum, term_index: int) -> tuple[Array, Array]:
        """Return a term's summands at their least sum over the minimizers, and the coefficients there.

        The term's lam at `optimum` must be 0.
        """
        solution = optimum.get_minimizer_set()
        span = self.spans[term_index]
        parameters = solution.hyperparameters
        for summand_index in span:
            parameters = parameters.replace_term(summand_index, lam=0.0)
        if len(self.spans) == 1 or (solution.is_provably_unique and parameters == solution.hyperparameters):
            return optimum.compute_summand_norms(term_index), optimum.coef
        face = minimize_norms(solution.build_face(parameters), span)
        penalty_count = len(face.problem.penalties)
        appended_indices = range(penalty_count - len(span), penalty_count)
        norms = [face.iterate.compute_norm(face.problem, index) for index in appended_indices]
        return np.array(norms), face.iterate.coef
