"""The exact knots of a piecewise linear-quadratic model, by subdividing the range of radii.

The path between the solutions a and b is a line segment if and only if each one's duals are complementary to
the other's slacks: z_a's_b + z_b's_a = 0. If they are on adjacent segments, the knot between them is the
radius at which z_a's(t) reaches 0, where s(t) continues the slacks of b linearly, or the same with a and b
exchanged. Otherwise that radius still splits the interval. Every sample is a certified solution, and the
samples inside a segment are dropped at the end. Where a radius has several multipliers, both ends are knots.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from l1forms.optimality.conic.kkt import factorize_kkt
from l1forms.optimality.conic.program import Point
from l1forms.optimality.conic.program_optimum import MIN_EXACT_INTERVAL_WIDTH
from l1forms.optimality.conic.program_route import ProgramRoute
from l1forms.optimality.conic.solution_sets import find_tight_rows, minimize_dual
from l1forms.optimality.conic.solver import ConicSolution
from l1forms.optimality.optimum import Optimum
from l1forms.problem.problem import Hyperparameters
from l1forms.utils.typing import Array

GAP_TOLERANCE = 1e-11  # relative to the rounding error's scale in lam times the radius
MIN_RELATIVE_WIDTH = 1e-14  # of an interval of radii that is subdivided
TANGENT_REGULARIZATION = 1e-13
# Nested subdivisions at this period alternate between secants, in case the tangents are inaccurate, and
# bisections, which ensure termination.
SECANT_PERIOD = 3
MAX_WIDTH_RATIO = 1e3  # of the radius to an interval's width, in the gap's tolerance
# Each change is a knot, and each knot takes a pass over the loss's rows, so the time would be quadratic.
# A residual that changes its sign changes two rows.
MAX_LOSS_ROW_CHANGES = 400


@dataclass(frozen=True, eq=False)
class _Sample:
    """The `solution` at one `radius`, with its minimum multiplier. The radius is the program's last row."""

    radius: float
    solution: ConicSolution
    is_first: bool = False  # the minimum radius has no maximum multiplier

    @property
    def lower_duals(self) -> Array:
        return self.solution.point.z

    @cached_property
    def upper_duals(self) -> Array:
        """The duals with the maximum multiplier. They are `lower_duals` itself if it is unique."""
        solution = self.solution
        if self.is_first:
            return self.lower_duals
        point = minimize_dual(solution.scaled_program, solution.scaled_point, [len(self.slack) - 1], -1.0)
        duals = solution.scaling.unscale_point(point).z.astype(float)
        is_step = duals[-1] > self.lower_duals[-1] * (1 + MIN_EXACT_INTERVAL_WIDTH)
        return duals if is_step else self.lower_duals

    @cached_property
    def tight_mask(self) -> Array:
        tight_mask = find_tight_rows(self.solution.program, self.solution.point)
        tight_mask[-1] = True
        return tight_mask

    @cached_property
    def slack(self) -> Array:
        return np.where(self.tight_mask, 0.0, self.solution.program.compute_slack(self.solution.point.x))

    @cached_property
    def slack_derivative(self) -> Array:
        """The derivative of `slack` in the radius if the tight rows stay so. It is arbitrary at a knot."""
        program = self.solution.scaled_program
        row_units = self.solution.scaling.rows
        column_count = len(program.c)
        solve = factorize_kkt(program.P, program.A, self.tight_mask, TANGENT_REGULARIZATION)
        right_side = np.zeros(column_count + np.count_nonzero(self.tight_mask))
        right_side[-1] = 1 / row_units[-1]
        step = solve(right_side)
        signs = np.where(np.arange(len(step)) < column_count, 1.0, -1.0)
        step += solve(TANGENT_REGULARIZATION * signs * step)  # removes the regularization's first-order error
        return np.where(self.tight_mask, 0.0, -(program.A @ step[:column_count]) * row_units)

    def extrapolate_knot(self, duals: Array, neighbor: _Sample | None = None) -> float:
        """Return the radius at which this sample's segment becomes complementary to `duals`, or NaN.

        The segment is continued along its tangent, or along the secant from `neighbor`.
        """
        gap = duals @ self.slack
        if not gap:
            return np.nan
        if neighbor is None:
            rate = duals @ self.slack_derivative
        else:
            rate = (gap - duals @ neighbor.slack) / (self.radius - neighbor.radius)
        return float(self.radius - gap / rate) if rate else np.nan


type _Estimate = tuple[_Sample, Array, _Sample | None]  # the arguments of `extrapolate_knot`


def _compute_gap(left: _Sample, right: _Sample) -> float:
    return float(left.lower_duals @ right.slack + right.upper_duals @ left.slack)


def _is_segment(left: _Sample, right: _Sample) -> bool:
    lam = left.lower_duals[-1]
    width = right.radius - left.radius
    size = max(abs(left.radius), abs(right.radius))
    tolerance = GAP_TOLERANCE * (
        lam * width + abs(lam - right.upper_duals[-1]) * min(size, MAX_WIDTH_RATIO * width)
    )
    return width <= MIN_RELATIVE_WIDTH * size or _compute_gap(left, right) <= tolerance


class KnotTracer:
    """Traces one term of a polyhedral program. The other terms must be penalized."""

    def __init__(self, route: ProgramRoute, hyperparameters: Hyperparameters, term_index: int) -> None:
        self.route = route
        self.hyperparameters = hyperparameters
        self.term_index = term_index

    def trace_knots(self, min_radius: float, lam_min: float) -> list[Optimum] | None:
        """Return the optima at the knots from `min_radius` to `lam_min`, or None if there are too many."""
        last = self.route.solve_problem(self.hyperparameters.replace_term(self.term_index, lam=lam_min))
        first = replace(self._solve_at(min_radius), is_first=True)
        if lam_min >= first.lower_duals[-1] * (1 - MIN_EXACT_INTERVAL_WIDTH):
            return [last]
        if self._count_loss_changes(first.solution, last.solution) > MAX_LOSS_ROW_CHANGES:
            return None
        if lam_min:
            max_radius = last.compute_norm(self.term_index)
        else:
            max_radius = self.route.compute_radius_max(self.hyperparameters, self.term_index)
        samples = [first]
        if max_radius > min_radius:
            samples = self._drop_interior_samples(self._subdivide(first, self._solve_at(max_radius)))

        optima: list[Optimum] = []
        for sample in samples:
            if sample.upper_duals is not sample.lower_duals:
                optima.append(self._build_upper_optimum(sample))
            optima.append(self.route.build_optimum(self._constrain(sample.radius), sample.solution))
        threshold = lam_min * (1 + MIN_EXACT_INTERVAL_WIDTH)
        if optima[-1].get_lam(self.term_index) <= threshold:
            end = optima.pop()
            if not lam_min and any(last.solution.lam):  # `last` need not have the least value of this term
                return [*optima, end]
        return [*optima, last]

    def _count_loss_changes(self, first: ConicSolution, last: ConicSolution) -> int:
        """Return the number of the loss's rows that have a zero dual in only one of two solutions."""
        rows = self.route.solver.parametric.loss_rows
        return int(np.count_nonzero((first.point.z[rows] == 0) != (last.point.z[rows] == 0)))

    def _constrain(self, radius: float) -> Hyperparameters:
        return self.hyperparameters.replace_term(self.term_index, radius=radius)

    def _solve_at(self, radius: float, *neighbors: _Sample) -> _Sample:
        nearest = min(neighbors, key=lambda sample: abs(sample.radius - radius), default=None)
        return _Sample(
            radius, self.route.find_solution(self._constrain(radius), nearest.solution if nearest else None)
        )

    def _subdivide(self, first: _Sample, last: _Sample) -> list[_Sample]:
        """Return samples by increasing radius, of which each two neighbors are on one segment."""
        samples = [first]
        pending = [last]
        depths = [1]
        while pending:
            left = samples[-1]
            right = pending[-1]
            if _is_segment(left, right):
                samples.append(pending.pop())
                depths.pop()
                continue
            estimates: list[_Estimate] = []
            if depths[-1] % SECANT_PERIOD:
                estimates += [(right, left.lower_duals, None), (left, right.upper_duals, None)]
            elif depths[-1] % (2 * SECANT_PERIOD):
                estimates += [(left, right.upper_duals, neighbor) for neighbor in samples[-2:-1]]
                estimates += [(right, left.lower_duals, neighbor) for neighbor in pending[-2:-1]]
            pending.append(self._split(left, right, estimates))
            depths[-1] += 1
            depths.append(depths[-1])
        return samples

    def _split(self, left: _Sample, right: _Sample, estimates: list[_Estimate]) -> _Sample:
        """Return the sample at the first of `estimates` that is between two samples, or else halfway."""
        rounding_error = MIN_RELATIVE_WIDTH * max(abs(left.radius), abs(right.radius)) / 4
        for sample, duals, neighbor in estimates:
            radius = sample.extrapolate_knot(duals, neighbor)
            margin = rounding_error + GAP_TOLERANCE * abs(radius - sample.radius)
            if left.radius + margin < radius < right.radius - margin:
                return self._correct_knot(self._solve_at(radius, sample), left, right)
        return self._solve_at((left.radius + right.radius) / 2, left, right)

    def _correct_knot(self, middle: _Sample, left: _Sample, right: _Sample) -> _Sample:
        """Extrapolate again from `middle` if it misses a knot by little more than rounding error."""
        for duals in left.lower_duals, right.upper_duals:
            if 0 < duals @ middle.slack < np.sqrt(GAP_TOLERANCE) * _compute_gap(left, right):
                radius = middle.extrapolate_knot(duals)
                if left.radius < radius < right.radius:
                    return self._solve_at(radius, middle)
        return middle

    @staticmethod
    def _drop_interior_samples(samples: list[_Sample]) -> list[_Sample]:
        knots = samples[:1]
        for sample, following in pairwise(samples[1:]):
            if sample.upper_duals is not sample.lower_duals or not _is_segment(knots[-1], following):
                knots.append(sample)
        return [*knots, samples[-1]]

    def _build_upper_optimum(self, sample: _Sample) -> Optimum:
        """Return the sample's coefficients as a solution of the penalized form at its maximum multiplier."""
        solver = self.route.solver
        penalized = self.hyperparameters.replace_term(self.term_index, lam=float(sample.upper_duals[-1]))
        scaling = sample.solution.scaling._replace(rows=sample.solution.scaling.rows[:-1])
        point = scaling.scale_point(Point(sample.solution.point.x, sample.upper_duals[:-1]))
        solution = solver.certify_point(solver.parametric.instantiate(penalized), scaling, point)
        return self.route.build_optimum(penalized, solver.attach_multipliers(penalized, solution))
