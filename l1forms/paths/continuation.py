"""A curved path, by predictor-corrector continuation: certified solves on an adaptive grid of lam.

Where the minimizers have a face, its tangent gives an estimate of the interpolation error, and Newton steps
toward the lam at which a group, a row or a constraint becomes active or inactive. For least squares it is
also the warm start of the next solve. Without a face, the error of a chord is measured at its midpoint.

Reference: Park and Hastie (2007), "L1-regularization path algorithm for generalized linear models", Journal
of the Royal Statistical Society B 69(4).
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from l1forms.errors import InputError, SolveError
from l1forms.optimality import pipeline
from l1forms.optimality.optimum import Optimum, Route
from l1forms.optimality.routes import LeastSquaresRoute
from l1forms.optimality.warm_start import solve_from_face
from l1forms.paths.base import compute_progress
from l1forms.paths.batch.groups import Corrector, build_path_corrector
from l1forms.paths.endpoints import EndpointSolver
from l1forms.paths.nodes import FaceNode, Node
from l1forms.problem.penalties import StructuredPenalty
from l1forms.problem.penalty_sum import expand_sums
from l1forms.problem.problem import Candidate, ConvexProblem, Hyperparameters, Problem
from l1forms.utils.arrays import EPS
from l1forms.utils.progress import show_progress, track_progress
from l1forms.utils.typing import Array

LAM_STEP_RATIO = 10 ** (-1 / 8)  # of consecutive values of lam, before refinement
MAX_GRID_STEPS = 400
MIN_NODE_SPACING = 0.02  # relative; closer nodes are kept only at a knot
INTERPOLATION_TOLERANCE = 1e-3  # relative, for the coefficients on a chord and the radius on the last chord
KNOT_TOLERANCE = 1e-6  # maximum relative width of the bracket around a knot
RELAXED_KNOT_TOLERANCE = 1e-3  # the same, where no solve inside the bracket can be certified
STEP_TOLERANCE = 1e-11  # relative; exact knots whose lams, or radii, are closer share that value
MAX_RADIUS_STEP_FRACTION = 0.03  # of the range of radii, between nodes, if the radius can jump
KNOT_OVERSHOOT = 1e-10  # relative step past a knot that has been located
MAX_NEWTON_ONLY_DEPTH = 5  # of the bracket refinement; deeper levels alternate with bisection
MAX_NEWTON_FACE_CHANGES = 32  # in a bracket whose depth may restart; bisection limits the recursion
MAX_NEWTON_FRACTION = 1.5  # of the bracket; a longer step is replaced by bisection
MAX_UNDERSHOOT_FRACTION = 0.1  # of a Newton step
INEXACT_RESOLUTION = 1e-9  # of the range of lam or radius; an inexact solve cannot tell less from 0
RIDGE_START_FRACTION = 1e-6  # of the range of radii, where lam_max is infinite


@dataclass(frozen=True, eq=False)
class Curve:
    """A path that is known by its minimizers: at the nodes of a grid or, if `exact`, at all its knots."""

    lam: Array
    radius: Array
    loss: Array
    optima: list[Optimum]
    upper_optima: list[Optimum]  # on the face just above each lam
    has_infinite_lam_max: bool
    exact: bool = False

    @cached_property
    def df(self) -> Array:
        values = (optimum.compute_df() for optimum in self.upper_optima)
        return np.array(list(track_progress(values, "Counting degrees of freedom", len(self.lam))))

    def iter_coefs(self) -> Iterator[Array]:
        return (optimum.coef for optimum in self.optima)

    def build_candidate(
        self, problem: Problem, hyperparameters: Hyperparameters, knot_index: int, lam: float
    ) -> Candidate:
        """Return the linear interpolation at `lam` between node `knot_index` and the previous node."""
        upper_index = max(knot_index - 1, 0)
        upper = self.optima[upper_index].get_face_solution().iterate
        lower = self.optima[knot_index].get_face_solution().iterate
        fraction = np.interp(lam, self.lam[[knot_index, upper_index]], [0.0, 1.0])
        return lower.to_candidate()._replace(
            coef=lower.coef + fraction * (upper.coef - lower.coef),
            lam=[lam if term_lam is None else term_lam for term_lam in hyperparameters.lam],
            active_masks=[a & b for a, b in zip(upper.active_masks, lower.active_masks)],
        )


def build_exact_curve(knots: list[Optimum], term_index: int) -> Curve:
    """Return the path through the result of `Route.trace_knots`."""
    return Curve(
        _remove_rounding_steps(np.array([optimum.get_lam(term_index) for optimum in knots])),
        _remove_rounding_steps(np.array([optimum.compute_norm(term_index) for optimum in knots])),
        np.array([optimum.compute_loss() for optimum in knots]),
        knots,
        knots,
        has_infinite_lam_max=False,
        exact=True,
    )


def _remove_rounding_steps(values: Array) -> Array:
    """Give one value to consecutive entries that differ only by rounding error: the two ends of a step."""
    is_new = np.append(True, np.abs(np.diff(values)) > STEP_TOLERANCE * np.abs(values[1:]))
    return values[is_new][np.cumsum(is_new) - 1]


def trace_curve(
    route: Route, problem: ConvexProblem, hyperparameters: Hyperparameters, term_index: int, lam_min: float
) -> Curve:
    """Return the path of term `term_index` on an adaptive grid.

    It ends at `lam_min`, or at a positive lam if `lam_min` is 0 and radius_max is infinite.
    """
    continuation_type = _LeastSquaresContinuation if isinstance(problem, Problem) else _Continuation
    continuation = continuation_type(route, problem, hyperparameters, term_index)
    nodes = continuation.compute_nodes(lam_min)
    kept = _prune_nodes(nodes, continuation.max_radius_step)
    upper_optima = [upper.optimum for _, upper in kept]
    is_polyhedral = all(
        isinstance(penalty, StructuredPenalty) and not penalty.is_curved for penalty in problem.penalties
    )
    if nodes[-1].lam == 0 and len(kept) > 1 and is_polyhedral:
        upper_optima[-1] = nodes[-2].optimum  # at lam = 0 the term has no active rows
    radii = np.array([node.radius for node, _ in kept])
    if not nodes[0].optimum.is_exact and abs(radii[0]) <= INEXACT_RESOLUTION * np.ptp(radii):
        radii[0] = 0.0
    return Curve(
        np.array([node.lam for node, _ in kept]),
        radii,
        np.array([node.optimum.compute_loss() for node, _ in kept]),
        [node.optimum for node, _ in kept],
        upper_optima,
        continuation.has_infinite_lam_max,
    )


def _prune_nodes(nodes: list[Node], max_radius_step: float) -> list[tuple[Node, Node]]:
    """Keep the two ends, one node per knot, and the other nodes that are not too close to these.

    Both ends of a jump in the radius of over `max_radius_step` are kept too. Each kept node is paired with a
    node on the face just above it.
    """
    first = nodes[0]
    last = nodes[-1]
    required = {first: first, last: last}
    for upper, lower in pairwise(node for node in nodes if isinstance(node, FaceNode)):
        if upper.face_key != lower.face_key and lower.lam > 0:
            required[max(upper, lower, key=FaceNode.count_active_rows)] = upper
    required_lams = np.array([node.lam for node in required])
    kept: list[tuple[Node, Node]] = [(first, first)]
    for node, successor in pairwise(nodes[1:]):
        previous_lam = kept[-1][0].lam
        if max(node.radius - kept[-1][0].radius, successor.radius - node.radius) > max_radius_step:
            kept.append((node, required.get(node, node)))
        elif node in required:
            if previous_lam > node.lam * (1 + KNOT_TOLERANCE) and node.lam > last.lam * (1 + KNOT_TOLERANCE):
                kept.append((node, required[node]))
        elif (
            min(np.abs(required_lams - node.lam).min(), previous_lam - node.lam) > MIN_NODE_SPACING * node.lam
        ):
            kept.append((node, node))
    if len(nodes) > 1:
        kept.append((last, required[last]))
    return kept


class _Continuation:
    """Solves on a geometric grid of lam, and refines it around knots and where the path is curved."""

    first: Node
    last: Node
    has_infinite_lam_max: bool
    restarts_depth = True  # in `_refine_interval`

    def __init__(
        self, route: Route, problem: ConvexProblem, hyperparameters: Hyperparameters, term_index: int
    ) -> None:
        self.route = route
        self.problem = problem
        self.hyperparameters = hyperparameters
        self.term_index = term_index
        self.endpoints = EndpointSolver(route, hyperparameters, term_index)
        self.summand_indices = range(
            len(expand_sums(problem.penalties[:term_index])),
            len(expand_sums(problem.penalties[: term_index + 1])),
        )

    def compute_nodes(self, lam_min: float) -> list[Node]:
        """Return every node that is solved, in order of decreasing lam."""
        self.first, self.last = self._solve_endpoints(lam_min)
        lam_min = self.last.lam
        if self.first.lam <= lam_min * (1 + KNOT_TOLERANCE):
            return [self.last]
        nodes = [self.first]
        with show_progress("Tracing the path") as report_progress:
            for _ in range(MAX_GRID_STEPS):
                upper = nodes[-1]
                if lam_min == 0 and self._can_interpolate_to_zero(upper):
                    break
                lam = LAM_STEP_RATIO * upper.lam
                lower = self._solve_node(lam, upper) if lam > lam_min * (1 + MIN_NODE_SPACING) else self.last
                nodes += [*self._refine_interval(upper, lower), lower]
                if lower is self.last:
                    return nodes
                report_progress(compute_progress(lower.lam, self.first.lam, lam_min))
        return [*nodes, self.last]

    def _build_hyperparameters(
        self, lam: float | None = None, radius: float | None = None
    ) -> Hyperparameters:
        return self.hyperparameters.replace_term(self.term_index, lam, radius)

    def _build_node(self, optimum: Optimum, lam: float | None = None) -> Node:
        lam = optimum.get_lam(self.term_index) if lam is None else lam
        try:
            return FaceNode(optimum, self.term_index, lam, self.summand_indices)
        except InputError:  # the minimizer has no face
            return Node(optimum, self.term_index, lam)

    def _solve_endpoints(self, lam_min: float) -> tuple[Node, Node]:
        """Return the first and the last node."""
        endpoints = self.endpoints
        arguments = (self.hyperparameters, self.term_index)
        lam_max = self.route.compute_lam_max(*arguments)
        self.has_infinite_lam_max = lam_max == np.inf
        unpenalized = None
        if lam_min == 0 or lam_max == np.inf:
            max_radius = self.route.compute_radius_max(*arguments)
            unpenalized = endpoints.solve_unpenalized(max_radius) if max_radius < np.inf else None
        if lam_min >= lam_max and lam_min > 0:
            node = self._build_node(endpoints.solve_at_lam(2 * lam_min), lam_min)
            return node, node
        first_lam, optimum = endpoints.solve_first(lam_max, unpenalized)
        first = self._build_node(optimum, first_lam)
        if lam_min > 0:
            return first, self._build_node(endpoints.solve_at_lam(lam_min))
        if unpenalized is None:
            return first, self._build_node(endpoints.solve_open_end(lam_max, first_lam))
        return first, self._build_node(unpenalized, 0.0)

    def _solve_node(self, lam: float, neighbor: Node) -> Node:
        return self._build_node(self.endpoints.solve_at_lam(lam, neighbor.optimum))

    def _refine_neighbor(self, lam: float, neighbor: FaceNode) -> Node:
        """Solve at `lam` by the fastest method, which may raise SolveError close to a knot."""
        return self._solve_node(lam, neighbor)

    def _solve_near_knot(self, lam: float, neighbor: FaceNode) -> Node:
        """Solve at `lam`, or slightly closer to `neighbor` if `lam` is within rounding error of the knot."""
        with suppress(SolveError):
            return self._refine_neighbor(lam, neighbor)
        backoff = min(KNOT_TOLERANCE * lam / 4, abs(neighbor.lam - lam) / 2)
        return self._solve_node(lam + np.sign(neighbor.lam - lam) * backoff, neighbor)

    @property
    def _radius_tolerance(self) -> float:
        return INTERPOLATION_TOLERANCE * abs(self.last.radius - self.first.radius)

    @property
    def max_radius_step(self) -> float:
        """The change in the radius above which two nodes may enclose a step of lam(t)."""
        if self.problem.loss.has_likelihood:  # it is strictly convex, so the radius is continuous in lam
            return np.inf
        return MAX_RADIUS_STEP_FRACTION * abs(self.last.radius - self.first.radius)

    def _can_interpolate_to_zero(self, node: Node) -> bool:
        """Return whether one chord from `node` to lam = 0 is accurate enough to end the path."""
        last = self.last
        if last.radius - node.radius > self._radius_tolerance:
            return node.lam < (EPS**2 if node.optimum.is_exact else INEXACT_RESOLUTION) * self.first.lam
        if not (isinstance(node, FaceNode) and isinstance(last, FaceNode)):
            return True
        masks = zip(node.iterate.active_masks, last.iterate.active_masks)
        stays_active = all((last_mask | ~mask).all() for mask, last_mask in masks)
        return (
            stays_active and last.solution.is_provably_unique
        ) or node.lam < KNOT_TOLERANCE * self.first.lam

    def _refine_interval(
        self, upper: Node, lower: Node, depth: int = 0, min_change_count: int = MAX_NEWTON_FACE_CHANGES
    ) -> list[Node]:
        """Return the nodes between these two that bracket each knot and bound the interpolation error.

        `depth` counts the levels since an enclosing bracket had a new `min_change_count` of face changes.
        """
        width = upper.lam - lower.lam
        is_narrow = width < 2 * MIN_NODE_SPACING * upper.lam
        if lower.radius - upper.radius > self.max_radius_step:
            if width <= RELAXED_KNOT_TOLERANCE * upper.lam:
                return []
            try:
                middle = self._solve_node(lower.lam + width / 2, upper)
            except SolveError:  # at a step, the objective is flat along the set of minimizers
                return []
        elif not (isinstance(upper, FaceNode) and isinstance(lower, FaceNode)):
            if is_narrow or lower.radius - upper.radius <= self._radius_tolerance:
                return []
            middle = self._solve_node(lower.lam + width / 2, upper)
            # Halving a chord divides its error by 4.
            if abs(middle.radius - (upper.radius + lower.radius) / 2) <= 4 * self._radius_tolerance:
                return [middle]
        elif upper.face_key == lower.face_key:
            if is_narrow or not self._is_chord_inaccurate(upper, lower):
                return []
            middle = self._solve_node(lower.lam + width / 2, upper)
        elif width <= KNOT_TOLERANCE * upper.lam:
            return []
        else:
            if (change_count := upper.count_face_changes(lower)) < min_change_count and self.restarts_depth:
                depth, min_change_count = 0, change_count
            bisect = depth > MAX_NEWTON_ONLY_DEPTH and depth % 2 == 0
            try:
                middle = self._solve_near_knot(*_choose_trial_lam(upper, lower, bisect))
            except SolveError:  # this close to the knot, the two faces cannot be distinguished
                if width <= RELAXED_KNOT_TOLERANCE * upper.lam:
                    return []
                middle = self._solve_node(lower.lam + width / 2, upper)
        upper_nodes = self._refine_interval(upper, middle, depth + 1, min_change_count)
        lower_nodes = self._refine_interval(middle, lower, depth + 1, min_change_count)
        return [*upper_nodes, middle, *lower_nodes]

    def _is_chord_inaccurate(self, upper: FaceNode, lower: FaceNode) -> bool:
        """Test the error at the chord's midpoint, estimated as width / 8 times the change of tangent."""
        if not (upper.solution.is_provably_unique and lower.solution.is_provably_unique):
            return False
        error = (upper.lam - lower.lam) / 8 * (upper.tangent - lower.tangent)
        magnitudes = np.abs(lower.iterate.coef) + np.abs(self.last.optimum.coef)
        scale = lower.solution.problem.quadratic.compute_coefficient_scale(magnitudes)
        return bool((np.abs(error) > INTERPOLATION_TOLERANCE * scale).any())


class _LeastSquaresContinuation(_Continuation):
    """Starts the active-set method from the tangent, so that most nodes need no solver."""

    problem: Problem
    restarts_depth = False  # a stored path is migrated by tracing it again, and must have the same nodes

    def _solve_endpoints(self, lam_min: float) -> tuple[Node, Node]:
        route = LeastSquaresRoute(self.problem)
        self.has_infinite_lam_max = self.problem.penalties[self.term_index].is_quadratic or (
            route.has_unattained_min_radius(self.hyperparameters, self.term_index)
        )
        last = self._solve_last_node(lam_min)
        return self._solve_first_node(last), last

    def _solve_last_node(self, lam_min: float) -> Node:
        problem = self.problem
        solution = pipeline.solve_problem(problem, self._build_hyperparameters(lam=lam_min))
        if lam_min == 0 and len(problem.penalties) > 1 and not solution.is_provably_unique:
            # Of the minimizers at lam = 0, the limit of the path is the one at radius_max.
            radius = pipeline.compute_radius_max(problem, self.hyperparameters, self.term_index)
            solution = pipeline.solve_problem(problem, self._build_hyperparameters(radius=radius))
        return self._build_node(solution, lam_min)

    def _solve_first_node(self, last: Node) -> Node:
        """Solve at lam_max, or just above the minimum radius if lam_max is infinite.

        Returns `last` if the radius does not vary.
        """
        problem = self.problem
        arguments = (problem, self.hyperparameters, self.term_index)
        if not self.has_infinite_lam_max:
            return self._build_node(pipeline.solve_at_min_radius(*arguments))
        min_radius = pipeline.compute_min_radius(*arguments)
        max_radius = last.radius if last.lam == 0 else pipeline.compute_radius_max(*arguments)
        if max_radius <= min_radius * (1 + KNOT_TOLERANCE):
            return last
        radius = min_radius + RIDGE_START_FRACTION * (max_radius - min_radius)
        return self._build_node(pipeline.solve_problem(problem, self._build_hyperparameters(radius=radius)))

    @cached_property
    def _corrector(self) -> Corrector | None:
        return build_path_corrector(self.problem, self._build_hyperparameters(lam=self.first.lam))

    def _compute_warm_start(self, lam: float, neighbor: FaceNode) -> Candidate:
        """Return the tangent's prediction, corrected to a minimizer if a corrector applies."""
        predicted = neighbor.predict_candidate(lam)
        if self._corrector is None:
            return predicted
        state = self._corrector.build_state(predicted)
        corrected = self._corrector.solve_point(self._build_hyperparameters(lam=lam), state)
        return corrected if corrected.is_converged else predicted

    def _solve_node(self, lam: float, neighbor: Node) -> Node:
        assert isinstance(neighbor, FaceNode)
        warm_start = self._compute_warm_start(lam, neighbor)
        return self._build_node(
            solve_from_face(self.problem, self._build_hyperparameters(lam=lam), warm_start)
        )

    def _refine_neighbor(self, lam: float, neighbor: FaceNode) -> Node:
        hyperparameters = self._build_hyperparameters(lam=lam)
        warm_start = self._compute_warm_start(lam, neighbor)
        return self._build_node(
            pipeline.refine_and_certify(self.problem, hyperparameters, warm_start, "path")
        )


def _choose_trial_lam(upper: FaceNode, lower: FaceNode, bisect: bool) -> tuple[float, FaceNode]:
    """Return the next lam in the search for a knot, and the node to start from.

    The Newton step stops short of the knot, where the tangent is still valid. Once it is within
    `KNOT_TOLERANCE`, it steps just past the knot.
    """
    upper_fraction = upper.estimate_knot_fraction(lower)
    lower_fraction = lower.estimate_knot_fraction(upper)
    fraction = min(upper_fraction, lower_fraction)
    if bisect or not 0 <= fraction < MAX_NEWTON_FRACTION:
        return (upper.lam + lower.lam) / 2, upper
    start, end = (lower, upper) if lower_fraction < upper_fraction else (upper, lower)
    lam_change = end.lam - start.lam
    distance = min(fraction, 1.0) * abs(lam_change) / upper.lam
    if distance < KNOT_TOLERANCE / 2:
        distance += KNOT_OVERSHOOT
    else:
        distance -= max(min(distance, MAX_UNDERSHOOT_FRACTION) * distance, KNOT_TOLERANCE / 8)
    return start.lam + np.sign(lam_change) * distance * upper.lam, start
