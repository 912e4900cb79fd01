"""From compiled blocks to a certified solution: scaling, Clarabel, refinement, tie-breaking, certificate.

Nothing here depends on a particular loss or penalty.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from l1forms.errors import SolveError
from l1forms.optimality.certificate import Certificate
from l1forms.optimality.conic import solution_sets
from l1forms.optimality.conic.certificate import compute_conic_certificate, compute_exact_certificate
from l1forms.optimality.conic.interior_point import (
    STEP_FRACTIONS,
    InfeasibleError,
    UnboundedError,
    solve_with_clarabel,
)
from l1forms.optimality.conic.program import ConeProgram, ParametricProgram, Point, Quadratic
from l1forms.optimality.conic.refinement import Refinement
from l1forms.optimality.conic.scaling import Scaling, compute_scaling, propagate_magnitudes
from l1forms.problem.problem import Hyperparameters
from l1forms.utils.typing import Array, Matrix

ROUNDING_TOLERANCES = (solution_sets.ZERO_TOLERANCE, 2.0**-53, 2.0**-62, 2.0**-75)  # tried in this order
MAX_BUDGET_RATIO = 100  # by which a term's magnitude may exceed its estimate without a smaller scale
CAP_ITERATIONS = 4
# The factorizations of a linear program's warm start. It needs a few for an adjacent vertex, or else dozens.
MAX_WARM_PIVOTS = 5
MAX_UNREFINED_UNIT_RATIO = 1e4  # with a wider range of magnitudes, Clarabel needs its iterative refinement
MAX_SCALED_SIZE = 1e3  # with a larger variable, rescaling is quicker than a long refinement
MIN_RESCALING_RATIO = 1e-4  # of a variable's new magnitude to its previous one
TARGET_RESIDUAL = 1e-9  # a certified solution with a larger one is solved again, rescaled
MAX_ROUNDING_RESIDUAL = 1e-14  # minimum multipliers with a larger one are refined again


@dataclass(frozen=True, eq=False)
class ConicSolution:
    """A certified KKT `point` of `program`, which is unscaled.

    Attributes
    ----------
    lam
        The lam or the multiplier of each term.
    dual_values
        Clarabel's multiplier of each radius, or None if it did not run.
    """

    program: ConeProgram
    scaling: Scaling
    point: Point
    certificate: Certificate
    lam: tuple[float, ...] = ()
    dual_values: tuple[float | None, ...] | None = None
    known_scaled_program: ConeProgram | None = None

    @cached_property
    def scaled_program(self) -> ConeProgram:
        return self.known_scaled_program or self.scaling.scale_program(self.program)

    def find_template(self, program: ConeProgram, scaling: Scaling) -> ConeProgram | None:
        """Return this solution's scaled program if it has the matrices of `program` under `scaling`."""
        has_same_matrices = program.A is self.program.A and program.P is self.program.P
        return self.scaled_program if has_same_matrices and scaling.is_equal(self.scaling) else None

    @property
    def scaled_point(self) -> Point:
        return self.scaling.scale_point(self.point)


class ScaledInstance(NamedTuple):
    hyperparameters: Hyperparameters
    program: ConeProgram
    scaling: Scaling
    scaled: ConeProgram
    break_ties: bool


@dataclass(frozen=True, eq=False)
class ConicSolver:
    """Solves a parametric program for any hyperparameters.

    Attributes
    ----------
    magnitudes
        The size of each primary variable at which it matters to the loss.
    term_matrices
        For each term, a matrix D of the primary variables. Among several minimizers, the selected one has the
        least sum of ||D x||² over the terms with lam > 0, or first the least sum of terms if every lam is 0.
    tie_matrices
        The matrices M whose ||M x||² break the remaining ties, in order.
    is_strictly_convex
        Whether the loss is known to be so in the primary variables.
    """

    parametric: ParametricProgram
    magnitudes: Array
    term_matrices: Sequence[Matrix] = ()
    tie_matrices: Sequence[Matrix] = ()
    is_strictly_convex: bool = False

    def solve(
        self,
        hyperparameters: Hyperparameters,
        warm_start: ConicSolution | None = None,
        program: ConeProgram | None = None,
        *,
        break_ties: bool = True,
    ) -> ConicSolution:
        """Return the certified solution with the minimum multipliers. Raise SolveError if there is none.

        `program` replaces the instance for `hyperparameters`, and may append rows to it. Without
        `break_ties`, the result is any minimizer.
        """
        program = program or self.parametric.instantiate(hyperparameters)
        errors: list[SolveError] = []
        has_similar_units = self.magnitudes.max() <= MAX_UNREFINED_UNIT_RATIO * self.magnitudes.min()
        for magnitudes in self.iter_magnitudes(hyperparameters):
            solutions = []
            for step_fraction in STEP_FRACTIONS:
                scaling = compute_scaling(program, self.propagate(magnitudes))
                instance = self.scale_instance(hyperparameters, program, scaling, warm_start, break_ties)
                if warm_solution := self.refine_warm_start(instance, warm_start):
                    return warm_solution
                warm_start = None
                point = None
                skip_refinement = program.is_polyhedral and has_similar_units and not errors
                try:
                    point = solve_with_clarabel(
                        instance.scaled, step_fraction, skip_refinement=skip_refinement
                    )
                    dual_values = self._read_multipliers(hyperparameters, scaling.unscale_point(point))
                    active_mask = solution_sets.find_active_rows(instance.scaled, point)
                    limit = solution_sets.MAX_FACTORIZATIONS
                    if step_fraction == STEP_FRACTIONS[0] and np.abs(point.x).max() > MAX_SCALED_SIZE:
                        limit = solution_sets.MAX_WARM_FACTORIZATIONS
                    solution = self._finish(instance, point, active_mask, limit)
                    solutions.append(replace(solution, dual_values=dual_values))
                except SolveError as failure:
                    errors.append(failure)
                if point is None or (solutions and solutions[-1].certificate.residual <= TARGET_RESIDUAL):
                    break
                sizes = np.abs(point.x) if point.x.any() else np.ones(len(point.x))
                min_ratio = MIN_RESCALING_RATIO * min(sizes.max(), 1) if program.is_polyhedral else 1.0
                magnitudes = scaling.columns * np.maximum(sizes, min_ratio)
            if solutions:
                return min(solutions, key=lambda solution: solution.certificate.residual)
        for error in errors:
            if isinstance(error, UnboundedError) or (
                isinstance(error, InfeasibleError) and error is errors[0]
            ):
                raise error
        reasons = "; ".join(dict.fromkeys(map(str, errors)))
        raise SolveError(
            f"No solution could be certified: {reasons}. Rescale X and y, or use standardize=True."
        )

    def scale_instance(
        self,
        hyperparameters: Hyperparameters,
        program: ConeProgram,
        scaling: Scaling,
        warm_start: ConicSolution | None,
        break_ties: bool,
    ) -> ScaledInstance:
        template = warm_start.find_template(program, scaling) if warm_start else None
        scaled = scaling.scale_program(program, template)
        return ScaledInstance(hyperparameters, program, scaling, scaled, break_ties)

    def refine_warm_start(
        self, instance: ScaledInstance, warm_start: ConicSolution | None
    ) -> ConicSolution | None:
        """Return the solution if a few active-set steps lead to it from `warm_start`."""
        program = instance.program
        if warm_start is not None and program.is_polyhedral:
            start = instance.scaling.scale_point(_resize_point(warm_start.point, len(program.b)))
            limit = solution_sets.MAX_WARM_FACTORIZATIONS if program.P.nnz else MAX_WARM_PIVOTS
            with suppress(SolveError):
                return self._finish(instance, start, start.z > 0, limit)
        return None

    def estimate_multipliers(self, hyperparameters: Hyperparameters) -> tuple[float | None, ...] | None:
        """Return Clarabel's dual of each radius, neither refined nor certified, or None if it fails."""
        program = self.parametric.instantiate(hyperparameters)
        for magnitudes in self.iter_magnitudes(hyperparameters):
            scaling = compute_scaling(program, self.propagate(magnitudes))
            with suppress(SolveError):
                point = scaling.unscale_point(solve_with_clarabel(scaling.scale_program(program)))
                return self._read_multipliers(hyperparameters, point)
        return None

    def certify_point(self, program: ConeProgram, scaling: Scaling, scaled_point: Point) -> ConicSolution:
        """Return the solution at a point, with exact zeros and ties if `program` is polyhedral."""
        point, certificate = self._test_point(program, scaling, scaled_point)
        if not certificate.ok:
            raise SolveError(f"a KKT residual was {certificate.residual:.1e}")
        return ConicSolution(program, scaling, point, certificate)

    def _test_point(
        self, program: ConeProgram, scaling: Scaling, scaled_point: Point
    ) -> tuple[Point, Certificate]:
        if not program.is_polyhedral:
            point = scaling.unscale_point(Point(scaled_point.x.astype(float), scaled_point.z))
            reference = compute_scaling(program, self.reference_magnitudes)
            return point, compute_conic_certificate(program, point, scaling, reference)
        for tolerance in ROUNDING_TOLERANCES:
            point = round_point(scaled_point, scaling, self.parametric.primary_count, tolerance)
            certificate = compute_exact_certificate(program, point)
            if certificate.ok:
                return point, certificate
        if not (program.b.any() or program.P.nnz):  # 0 is a minimizer, and x is rounding error along a ray
            point = Point(np.zeros(len(point.x)), point.z)
            certificate = compute_exact_certificate(program, point)
        return point, certificate

    def attach_multipliers(self, hyperparameters: Hyperparameters, solution: ConicSolution) -> ConicSolution:
        multipliers = self._read_multipliers(hyperparameters, solution.point)
        lam = (given or found or 0.0 for given, found in zip(hyperparameters.lam, multipliers))
        return replace(solution, lam=tuple(lam))

    def _read_multipliers(self, hyperparameters: Hyperparameters, point: Point) -> tuple[float | None, ...]:
        rows = self.parametric.get_radius_rows(hyperparameters)
        term_indices = range(len(hyperparameters.lam))
        return tuple(float(point.z[rows[index]]) if index in rows else None for index in term_indices)

    def iter_magnitudes(self, hyperparameters: Hyperparameters) -> Iterator[Array]:
        """Yield estimates of the size of the primary variables, the most plausible first.

        A small radius or a large lam usually keeps the variables far below their size in the loss. The cap
        that it implies is only an estimate, because a term need be neither homogeneous nor coercive.
        """
        parametric = self.parametric
        capped = self.magnitudes
        for term, rows, lam, radius in zip(parametric.terms, parametric.term_rows, *hyperparameters):
            if radius is not None:
                capped = self._cap_magnitudes(capped, term, rows, abs(radius - term.constant))
            elif lam:
                capped = self._cap_magnitudes(capped, term, rows, self._loss_magnitude / lam)
        if capped is not self.magnitudes:
            yield capped
        yield self.magnitudes

    def _cap_magnitudes(self, magnitudes: Array, term: Quadratic, rows: slice, budget: float) -> Array:
        """Limit the `magnitudes` of a term's variables, as long as that brings the term nearer `budget`."""
        size = term.compute_magnitude(self.propagate(magnitudes))
        if size <= MAX_BUDGET_RATIO * budget:
            return magnitudes
        A = self.parametric.rows.A
        is_used = (term.c != 0) | (term.P.diagonal() != 0)
        is_used[A.indices[A.indptr[rows.start] : A.indptr[rows.stop]]] = True
        is_used = is_used[: len(magnitudes)]
        for _ in range(CAP_ITERATIONS):
            if size <= MAX_BUDGET_RATIO * budget or not is_used.any():
                break
            ratio = (budget / size) ** (1.0 if self.parametric.rows.is_polyhedral and not term.P.nnz else 0.5)
            cap = magnitudes[is_used].max() * ratio or magnitudes[is_used].min()
            capped = np.where(is_used, np.minimum(magnitudes, cap), magnitudes)
            capped_size = term.compute_magnitude(self.propagate(capped))
            if capped_size > size / 2:
                break
            magnitudes = capped
            size = capped_size
        return magnitudes

    @cached_property
    def reference_magnitudes(self) -> Array:
        """`magnitudes`, extended to all variables."""
        return propagate_magnitudes(self.parametric.rows, self.magnitudes)

    @cached_property
    def _loss_magnitude(self) -> float:
        return self.parametric.loss.compute_magnitude(self.reference_magnitudes)

    def propagate(self, magnitudes: Array) -> Array:
        if magnitudes is self.magnitudes:
            return self.reference_magnitudes
        return propagate_magnitudes(self.parametric.rows, magnitudes)

    def _finish(
        self, instance: ScaledInstance, point: Point, active_mask: Array, max_factorizations: int
    ) -> ConicSolution:
        """Refine and certify a scaled `point`, and select among the multipliers and among the minimizers."""
        hyperparameters, program, scaling, scaled, break_ties = instance
        if program.is_polyhedral:
            solution, point, is_unique = self._refine(instance, point, active_mask, max_factorizations)
        else:
            radius_rows = list(self.parametric.get_radius_rows(hyperparameters).values())
            z = point.z.copy()
            z[radius_rows] *= active_mask[radius_rows]
            # Near radius_max the dual and the slack are both small, and neither can be rounded to 0.
            if self._test_point(program, scaling, Point(point.x, z))[1].ok:
                point = Point(point.x, z)
            solution = self.certify_point(program, scaling, point)
            is_unique = False
        solution = replace(self.attach_multipliers(hyperparameters, solution), known_scaled_program=scaled)
        if is_unique or self.is_strictly_convex or not (break_ties and self.tie_matrices):
            return solution
        try:
            x = self._break_ties(scaled, scaling, point, solution.lam)
            if x is not point.x:
                selected = self._certify_selected_point(instance, Point(x, point.z))
                return replace(solution, point=selected.point, certificate=selected.certificate)
        except SolveError:
            if program.is_polyhedral:
                raise
        return solution  # with other cones it is Clarabel's, which has no warm start and so is deterministic

    def _certify_selected_point(self, instance: ScaledInstance, point: Point) -> ConicSolution:
        """Certify a scaled `point` from the tie-breaking, whose rounding errors can violate a tiny row."""
        _, program, scaling, scaled, _ = instance

        def is_certified(candidate: Point) -> bool:
            return self._test_point(program, scaling, candidate)[1].ok

        if program.is_polyhedral and not is_certified(point):
            refinement = Refinement(scaled, point.z != 0, solution_sets.MAX_FACTORIZATIONS)
            point = refinement.refine_point(point, is_certified)
        return self.certify_point(program, scaling, point)

    def _refine(
        self, instance: ScaledInstance, point: Point, active_mask: Array, max_factorizations: int
    ) -> tuple[ConicSolution, Point, bool]:
        """Return the solution with minimum multipliers, its scaled point, and if it is provably unique."""
        hyperparameters, program, scaling, scaled, _ = instance
        radius_rows = list(self.parametric.get_radius_rows(hyperparameters).values())

        def is_certified(candidate: Point) -> bool:
            return self._test_point(program, scaling, candidate)[1].ok

        refinement = Refinement(scaled, active_mask, max_factorizations)
        point = refinement.refine_point(point, is_certified)
        solution = self.certify_point(program, scaling, point)
        if self.is_strictly_convex and not radius_rows:
            return solution, point, True
        point = Point(*(np.where(rounded == 0, 0, values) for rounded, values in zip(solution.point, point)))
        is_free_variable, is_free_dual = refinement.find_undetermined()
        has_weak_rows = (refinement.active_mask & ~solution_sets.find_binding_rows(scaled, point)).any()
        has_other_tight_rows = (solution_sets.find_tight_rows(scaled, point) & ~refinement.active_mask).any()
        if has_other_tight_rows or is_free_dual[radius_rows].any():
            minimal = solution_sets.minimize_dual(scaled, point, radius_rows)
            if minimal is not point:
                # A long step cancels digits, and the refinement can leave that error in the minimum.
                if self._test_point(program, scaling, minimal)[1].residual > MAX_ROUNDING_RESIDUAL:
                    with suppress(SolveError):  # the certificate below decides
                        refinement = Refinement(scaled, minimal.z > 0, max_factorizations)
                        minimal = refinement.refine_point(minimal, is_certified)
                        corrected = solution_sets.minimize_dual(scaled, minimal, radius_rows)
                        minimal = corrected if is_certified(corrected) else minimal
                return self.certify_point(program, scaling, minimal), minimal, False
        return (
            solution,
            point,
            not has_weak_rows and not is_free_variable[: self.parametric.primary_count].any(),
        )

    def _break_ties(
        self, program: ConeProgram, scaling: Scaling, point: Point, lam: Sequence[float]
    ) -> Array:
        """Return the scaled minimizer that the rule in the class docstring selects."""
        x = point.x
        for objective in self._iter_tie_objectives(lam):
            primal_set = solution_sets.build_primal_set(program, point)
            if not solution_sets.find_free_variables(primal_set)[: self.parametric.primary_count].any():
                break
            increment = scaling.scale_increment(objective, x * scaling.columns)
            with suppress(UnboundedError):  # the terms have no minimum there, so the next step decides
                program, point = solution_sets.minimize_over_set(primal_set, increment)
                x = x + point.x
        return x

    def _iter_tie_objectives(self, lam: Sequence[float]) -> Iterator[Quadratic]:
        terms = self.parametric.terms
        column_count = len(self.parametric.loss.c)
        if terms and not any(lam):
            yield Quadratic(sum(term.P for term in terms), np.sum([term.c for term in terms], axis=0))
        matrices = [D for D, term_lam in zip(self.term_matrices, lam) if term_lam or not any(lam)]
        for M in [sp.vstack(matrices), *self.tie_matrices] if matrices else self.tie_matrices:
            gram = sp.csr_array(M.T @ M)
            gram.resize((column_count, column_count))
            yield Quadratic(gram, np.zeros(column_count))


def _resize_point(point: Point, row_count: int) -> Point:
    """Return `point` for a program with other radius rows, whose duals start at 0."""
    z = point.z[:row_count]
    return Point(point.x, np.append(z, np.zeros(row_count - len(z))))


def round_point(scaled_point: Point, scaling: Scaling, primary_count: int, tolerance: float) -> Point:
    """Unscale a point. Make zeros, and ties between primary magnitudes, exact if within `tolerance`.

    x and z may be matrices, with a row for each point.
    """
    rounded = (np.where(np.abs(values) > tolerance, values, 0).astype(float) for values in scaled_point)
    point = scaling.unscale_point(Point(*rounded))
    x = np.atleast_2d(point.x)
    order = np.abs(x[:, :primary_count]).argsort()
    entries = np.arange(len(x))[:, None], order
    sizes = np.abs(x[entries])
    units = scaling.columns[order]
    is_close = sizes[:, 1:] - sizes[:, :-1] <= tolerance * np.minimum(units[:, 1:], units[:, :-1])
    is_first = np.ones(sizes.shape, bool)
    is_first[:, 1:] = ~(is_close & (sizes[:, :-1] > 0))
    x[entries] = np.sign(x[entries]) * sizes[is_first][is_first.cumsum() - 1].reshape(sizes.shape)
    return point
