"""The `Route` of compiled blocks: solutions, lam_max, radius_max and the minimum radius.

Let t0 be the minimum feasible value of a term. A radius of t0 has no strictly feasible point, so:

- A polyhedral term needs no special case: its multipliers are a half-line, whose end is lam_max.
- A quadratic term is restricted to its minimizers by linear rows. Its multiplier is finite only if the rows
  that fix its quadratic part do not change the optimum.
- With other cones, lam_max is the limit of the multiplier as the radius decreases to t0, and the solution is
  that of the penalized form at a larger lam.
"""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched
from typing import NamedTuple, NoReturn

import numpy as np
import scipy.sparse as sp

from l1forms.errors import InputError, SolveError
from l1forms.optimality.conic import attainment, solution_sets
from l1forms.optimality.conic.extrapolation import extrapolate_limit
from l1forms.optimality.conic.grid import MAX_BATCH_SIZE, accepts_grid, solve_grid
from l1forms.optimality.conic.interior_point import InfeasibleError, UnboundedError
from l1forms.optimality.conic.program import Block, ConeKind, Cones, ParametricProgram, Point
from l1forms.optimality.conic.program_optimum import (
    CONIC_VALUE_TOLERANCE,
    EXACT_VALUE_TOLERANCE,
    ProgramOptimum,
)
from l1forms.optimality.conic.screening import PiecewiseLinearLoss, ScreeningSolver
from l1forms.optimality.conic.solver import ConicSolution, ConicSolver
from l1forms.optimality.optimum import NoMinimizerError, Optimum, Route
from l1forms.problem.problem import Hyperparameters
from l1forms.solvers.registry import validate_solver_name
from l1forms.utils.typing import Array, Matrix

logger = logging.getLogger("l1forms.solvers")

EXACT_PENALTY_FACTOR = 2.0  # times lam_max


class CompiledBlocks(NamedTuple):
    """What a `ProgramRoute` solves. The other fields are described in `ConicSolver`."""

    loss: Block
    terms: Sequence[Block]
    constraints: Sequence[Block]
    magnitudes: Array
    term_matrices: Sequence[Matrix]
    tie_matrices: Sequence[Matrix]
    is_strictly_convex: bool = False


class MinimumRadius(NamedTuple):
    """The minimum feasible `value` of a term, to within `tolerance`, and the `solution` that attains it."""

    value: float
    tolerance: float = 0.0
    solution: ConicSolution | None = None


class ProgramRoute(Route):
    """A route through a cone program. A subclass compiles the blocks, and interprets their variables."""

    @abstractmethod
    def compile_blocks(self) -> CompiledBlocks:
        """Return the blocks. This is called once, at the first solve."""

    @abstractmethod
    def build_optimum(self, hyperparameters: Hyperparameters, solution: ConicSolution) -> ProgramOptimum:
        """Return the optimum that `solution` represents."""

    @cached_property
    def blocks(self) -> CompiledBlocks:
        return self.compile_blocks()

    @cached_property
    def solver(self) -> ConicSolver:
        loss, terms, constraints, magnitudes, *tie_breaking = self.blocks
        parametric = ParametricProgram(len(magnitudes), loss, terms, constraints)
        build_solver: Callable[..., ConicSolver] = ConicSolver
        if PiecewiseLinearLoss.accepts_block(loss, len(magnitudes)):
            build_solver = partial(ScreeningSolver, loss=PiecewiseLinearLoss(loss, len(magnitudes)))
        return build_solver(parametric, magnitudes, *tie_breaking)

    @cached_property
    def _minimum_radii(self) -> dict[int, MinimumRadius]:
        return {}

    @cached_property
    def _improving_rays(self) -> dict[tuple[int, ...], bool]:
        """The result of `attainment.has_improving_ray` for each set of terms."""
        return {}

    def solve_problem(
        self, hyperparameters: Hyperparameters, solver: str = "auto", warm_start: Optimum | None = None
    ) -> ProgramOptimum:
        solver = validate_solver_name(solver)
        if solver not in ("auto", "clarabel"):
            raise InputError(
                f"solver is {solver!r}, but this model is solved as a general cone program. "
                "Pass 'auto' or 'clarabel'."
            )
        is_warm = solver == "auto" and isinstance(warm_start, ProgramOptimum)
        start = warm_start.solution if is_warm else None  # type: ignore[union-attr]
        optimum = self.build_optimum(hyperparameters, self.find_solution(hyperparameters, start))
        if optimum.is_exact:
            return optimum
        optimum = self._move_into_domain(optimum)
        for term_index, lam in enumerate(hyperparameters.lam):
            if lam == 0 and optimum.compute_norm(term_index) == np.inf:
                raise NoMinimizerError(
                    f"lam is 0, but {self._name_term(term_index)} is infinite at every minimizer, so "
                    "radius_max is inf. Pass a positive lam, or a radius."
                )
        return optimum

    def _move_into_domain(self, optimum: ProgramOptimum) -> ProgramOptimum:
        """Return the nearest certified point at which the terms are finite, or else `optimum`.

        An inexact solution can be outside the domain of a term by the solver's tolerance.
        """
        solution = optimum.solution

        def is_in_domain(x: Array) -> bool:
            return all(np.isfinite(optimum.evaluate_term(index, x)) for index in range(len(solution.lam)))

        if is_in_domain(solution.point.x):
            return optimum
        with suppress(SolveError):
            x = next(filter(is_in_domain, attainment.sample_interior(solution)[::-1]), solution.point.x)
            point = solution.scaling.scale_point(Point(x, solution.point.z))
            moved = self.solver.certify_point(solution.program, solution.scaling, point)
            solution = replace(solution, point=moved.point, certificate=moved.certificate)
        return self.build_optimum(optimum.hyperparameters, solution)

    def iter_optima(self, grid: Sequence[Hyperparameters], solver: str = "auto") -> Iterator[Optimum]:
        optimum = None
        for batch in batched(grid, MAX_BATCH_SIZE, strict=False):
            is_dense = solver == "auto" and accepts_grid(self.solver, batch)
            solutions = solve_grid(self.solver, batch) if is_dense else [None] * len(batch)
            for hyperparameters, solution in zip(batch, solutions):
                if solution is None:
                    optimum = self.solve_problem(hyperparameters, solver, optimum)
                else:
                    optimum = self.build_optimum(hyperparameters, solution)
                yield optimum

    def compute_lam_max(self, hyperparameters: Hyperparameters, term_index: int) -> float:
        radius = self.find_minimum_radius(term_index).value
        if radius == -np.inf:
            return np.inf
        constrained = hyperparameters.replace_term(term_index, radius=radius)
        if not self.solver.parametric.rows.is_polyhedral:
            return self._extrapolate_lam_max(constrained, term_index)
        return self.find_solution(constrained, break_ties=False).lam[term_index]

    def compute_radius_max(self, hyperparameters: Hyperparameters, term_index: int) -> float:
        unpenalized = hyperparameters.replace_term(term_index, lam=0.0)
        try:
            solution = self.find_solution(unpenalized)
        except NoMinimizerError:
            return np.inf
        optimum = self.build_optimum(unpenalized, solution)
        norm = optimum.compute_norm(term_index)
        if self.solver.is_strictly_convex or norm == np.inf:
            return norm
        if len(solution.lam) == 1 and self.has_minimum(term_index):
            return norm
        penalized = hyperparameters.replace_term(term_index, lam=1.0)
        if self._lacks_minimizer(penalized) and attainment.is_unbounded(self.solver, penalized):
            return -np.inf
        return optimum.find_extreme_norm(solution, term_index, 1.0)

    def has_minimum(self, term_index: int) -> bool:
        return self.find_minimum_radius(term_index).value > -np.inf

    def trace_knots(
        self, hyperparameters: Hyperparameters, term_index: int, lam_min: float
    ) -> list[Optimum] | None:
        from l1forms.optimality.conic.knots import KnotTracer  # which imports this module

        parametric = self.solver.parametric
        others = hyperparameters.replace_term(term_index, lam=0.0)
        if not parametric.rows.is_polyhedral or parametric.terms[term_index].P.nnz or None in others.lam:
            return None
        min_radius = self.find_minimum_radius(term_index).value
        if min_radius == -np.inf:
            return None
        try:
            return KnotTracer(self, others, term_index).trace_knots(min_radius, lam_min)
        except (NoMinimizerError, SolveError) as error:
            logger.debug("The exact knots could not be traced: %s", error)
            return None

    def find_solution(
        self,
        hyperparameters: Hyperparameters,
        warm_start: ConicSolution | None = None,
        *,
        break_ties: bool = True,
    ) -> ConicSolution:
        """Return the certified solution. Raise InputError if the problem is infeasible or unbounded."""
        parametric = self.solver.parametric
        if self._lacks_minimizer(hyperparameters):
            hint = "Pass a positive lam or a radius" if 0 in hyperparameters.lam else "Add a term"
            raise NoMinimizerError(
                "The objective has no minimizer: it keeps decreasing as the variables grow without bound. "
                f"{hint}, or add constraints that bound the variables."
            )
        for term_index, radius in enumerate(hyperparameters.radius):
            if radius is not None and (
                parametric.terms[term_index].P.nnz or not parametric.rows.is_polyhedral
            ):
                minimum = self._validate_radius(term_index, radius)
                if radius <= minimum.value + minimum.tolerance:
                    return self._solve_at_minimum_radius(hyperparameters, term_index, minimum)
        try:
            return self.solver.solve(hyperparameters, warm_start, break_ties=break_ties)
        except InfeasibleError:
            self._reject_infeasible(hyperparameters)
        except UnboundedError:
            raise NoMinimizerError(
                "The objective is unbounded below: the loss or a term decreases without limit. "
                "Change lam, or add a radius or constraints that bound the variables."
            ) from None
        except SolveError:
            self._validate_radii(hyperparameters)
            raise

    def _lacks_minimizer(self, hyperparameters: Hyperparameters) -> bool:
        """Return whether the objective decreases along a whole ray, but too slowly for Clarabel to see."""
        solver = self.solver
        if solver.parametric.rows.is_polyhedral or solver.is_strictly_convex:
            return False
        term_indices = tuple(index for index, lam in enumerate(hyperparameters.lam) if lam != 0)
        if term_indices not in self._improving_rays:
            self._improving_rays[term_indices] = attainment.has_improving_ray(solver, term_indices)
        has_ray = self._improving_rays[term_indices]
        return has_ray and attainment.has_divergent_minimizers(solver, hyperparameters)

    def _name_term(self, term_index: int) -> str:
        return f"term {term_index}" if len(self.blocks.terms) > 1 else "the penalty"

    def find_minimum_radius(self, term_index: int) -> MinimumRadius:
        """Minimize a term subject to the constraints. The value is -inf if the term has no minimum."""
        if term_index not in self._minimum_radii:
            blocks = self.blocks
            parametric = ParametricProgram(
                len(blocks.magnitudes), blocks.terms[term_index], (), blocks.constraints
            )
            solver = ConicSolver(parametric, blocks.magnitudes)
            no_terms = Hyperparameters((), ())
            try:
                if attainment.has_improving_ray(solver, ()) and attainment.has_divergent_minimizers(
                    solver, no_terms
                ):
                    raise UnboundedError("the term does not attain its infimum")
                solution = solver.solve(no_terms)
            except UnboundedError:
                return self._minimum_radii.setdefault(term_index, MinimumRadius(-np.inf))
            except InfeasibleError:
                raise InputError("constraints are infeasible: no point satisfies all of them.") from None
            value = parametric.loss.compute_value(solution.point.x)
            if solution.program.is_polyhedral:
                tolerance = EXACT_VALUE_TOLERANCE * parametric.loss.compute_magnitude(solution.point.x)
            else:
                tolerance = CONIC_VALUE_TOLERANCE * parametric.loss.compute_magnitude(
                    solution.scaling.columns
                )
            if abs(value) <= tolerance:
                value = tolerance = 0.0
            self._minimum_radii[term_index] = MinimumRadius(value, tolerance, solution)
        return self._minimum_radii[term_index]

    def _validate_radius(self, term_index: int, radius: float) -> MinimumRadius:
        minimum = self.find_minimum_radius(term_index)
        if radius < minimum.value - minimum.tolerance:
            subject = self._name_term(term_index)
            raise InputError(
                f"radius is {radius:g}, but the minimum feasible value of {subject} is {minimum.value:.10g}. "
                "Pass at least that radius."
            ) from None
        return minimum

    def _validate_radii(self, hyperparameters: Hyperparameters) -> None:
        for term_index, radius in enumerate(hyperparameters.radius):
            if radius is not None:
                self._validate_radius(term_index, radius)

    def _reject_infeasible(self, hyperparameters: Hyperparameters) -> NoReturn:
        self._validate_radii(hyperparameters)
        radii = [radius for radius in hyperparameters.radius if radius is not None]
        subject = f"radius={radii} and the constraints" if radii else "constraints"
        raise InputError(f"{subject} are infeasible: no point satisfies all of them. Relax one.") from None

    def _solve_at_minimum_radius(
        self, hyperparameters: Hyperparameters, term_index: int, minimum: MinimumRadius
    ) -> ConicSolution:
        if self.solver.parametric.rows.is_polyhedral:
            return self._solve_on_minimizers(hyperparameters, term_index, minimum)
        lam_max = self._extrapolate_lam_max(hyperparameters, term_index)
        if lam_max < np.inf:
            lam = EXACT_PENALTY_FACTOR * lam_max
            solution = self.find_solution(hyperparameters.replace_term(term_index, lam=lam))
        elif minimum.solution is not None and minimum.solution.program.is_polyhedral:
            solution = self._solve_on_minimizers(hyperparameters, term_index, minimum)
        else:
            solution = self.solver.solve(hyperparameters)
        return _replace_lam(solution, term_index, lam_max)

    def _solve_on_minimizers(
        self, hyperparameters: Hyperparameters, term_index: int, minimum: MinimumRadius
    ) -> ConicSolution:
        """Solve with a quadratic term at its minimum x0: P x = P x0, and gradient(x0)'(x - x0) <= 0."""
        assert minimum.solution is not None
        parametric = self.solver.parametric
        term = parametric.terms[term_index]
        x0 = parametric.embed_term_variables(term_index, minimum.solution.point.x)
        row_index = parametric.get_radius_rows(hyperparameters)[term_index]
        program = parametric.instantiate(hyperparameters)
        gradient = term.P @ x0 + term.c
        b = program.b.copy()
        b[row_index] = gradient @ x0
        linearized = replace(
            program,
            A=sp.vstack(
                [program.A[:row_index], sp.csr_array(gradient[None]), program.A[row_index + 1 :]], "csr"
            ),
            b=b,
            quadratic_rows=tuple(entry for entry in program.quadratic_rows if entry[0] != row_index),
        )
        equalities = solution_sets.normalize_rows(term.P)
        restricted = replace(
            linearized,
            A=sp.vstack([linearized.A, equalities], "csr"),
            b=np.append(b, equalities @ x0),
            cones=(*program.cones, Cones(ConeKind.ZERO, equalities.shape[0])),
        )
        solution = self.solver.solve(hyperparameters, program=restricted)
        try:  # any dual solution of the linearized program is one of `program`, if `program` has one
            relaxed = self.solver.solve(hyperparameters, program=linearized)
            point = relaxed.scaling.scale_point(Point(solution.point.x, relaxed.point.z))
            return replace(self.solver.certify_point(linearized, relaxed.scaling, point), lam=relaxed.lam)
        except SolveError:
            return _replace_lam(solution, term_index, np.inf)

    def _extrapolate_lam_max(self, hyperparameters: Hyperparameters, term_index: int) -> float:
        minimum = self.find_minimum_radius(term_index).value
        parametric = self.solver.parametric
        span = parametric.terms[term_index].compute_magnitude(self.solver.reference_magnitudes)

        def compute_multiplier(step: float) -> float:
            constrained = hyperparameters.replace_term(term_index, radius=minimum + step * span)
            return self.find_solution(constrained, break_ties=False).lam[term_index]

        radius_max = self.compute_radius_max(hyperparameters, term_index)
        if radius_max - minimum <= CONIC_VALUE_TOLERANCE**2 * span:
            return 0.0
        span = min(span, radius_max - minimum)
        return extrapolate_limit(compute_multiplier)


def _replace_lam(solution: ConicSolution, term_index: int, lam: float) -> ConicSolution:
    return replace(solution, lam=(*solution.lam[:term_index], lam, *solution.lam[term_index + 1 :]))
