"""The grid of lam values or radii, ordered from the simplest model to the most complex."""

from collections.abc import Iterable, Sequence
from itertools import product
from math import prod
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from l1forms.analysis.selection.fold_errors import iter_grid_optima
from l1forms.analysis.selection.folds import Fold
from l1forms.analysis.selection.lam_ranges import find_lam_range
from l1forms.analysis.selection.splits import Split
from l1forms.errors import InputError
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.optimality import pipeline
from l1forms.problem.penalties import GroupPenalty
from l1forms.problem.problem import Hyperparameters, Problem, build_problem
from l1forms.utils import limits
from l1forms.utils.arrays import make_readonly
from l1forms.utils.typing import Array, ArrayLike
from l1forms.utils.validation import validate_weights

MAX_GRID_POINTS = 100_000
DEFAULT_AXIS_SIZES = {1: 50, 2: 10}  # by the number of terms
DEFAULT_AXIS_SIZE_FOR_MANY_TERMS = 5
RADIUS_TIE_TOLERANCE = 1e-9  # relative

type GridParameter = Literal["lam", "radius"]
type GridSpec = int | ArrayLike | Sequence[int | ArrayLike]


class Grid(NamedTuple):
    """Every combination of the terms' values, in the user's units. The last term varies fastest."""

    over: GridParameter
    axes: tuple[Array, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def points(self) -> list[Hyperparameters]:
        unset = (None,) * len(self.axes)
        combinations = product(*(axis.tolist() for axis in self.axes))
        if self.over == "lam":
            return [Hyperparameters(values, unset) for values in combinations]
        return [Hyperparameters(unset, values) for values in combinations]

    def to_canonical(self, canonical: CanonicalModel) -> list[Hyperparameters]:
        return canonical.to_canonical_grid(self.points)


def build_grid(
    canonical: CanonicalModel, splits: Sequence[Split], grid_spec: Any, over: GridParameter, solver: str
) -> Grid:
    """Return the grid for `grid_spec`: a count, a list of values, or a list of those with one per term."""
    if not isinstance(over, str) or over not in ("lam", "radius"):
        raise InputError(f'over is {over!r:.60}. Choose "lam" or "radius".')
    axis_specs = _parse_grid_spec(grid_spec, len(canonical.convex_problem.penalties), over)
    size = prod(spec if isinstance(spec, int) else len(spec) for spec in axis_specs)
    limits.check_size_limit(MAX_GRID_POINTS, size, "The grid", "Give fewer values.")
    axes = []
    for term_index, spec in enumerate(axis_specs):
        values = (
            _compute_axis(canonical, splits, term_index, spec, over, solver)
            if isinstance(spec, int)
            else spec
        )
        increasing = np.unique(values)
        axes.append(make_readonly(increasing[::-1] if over == "lam" else increasing))
    return Grid(over, tuple(axes))


def _parse_grid_spec(grid_spec: Any, term_count: int, over: GridParameter) -> list[int | Array]:
    """Return a count or an array of values for each term."""
    if term_count == 0:
        return []
    if grid_spec is None:
        grid_spec = DEFAULT_AXIS_SIZES.get(term_count, DEFAULT_AXIS_SIZE_FOR_MANY_TERMS)
    if not _is_list_like(grid_spec):
        return [_parse_axis_spec(grid_spec, over)] * term_count
    entries = list(grid_spec)
    if term_count == 1 and not (len(entries) == 1 and _is_list_like(entries[0])):
        entries = [entries]
    if len(entries) != term_count:
        raise InputError(
            f"grid has {len(entries)} entries but the model has {term_count} terms. "
            "Give a count, or a list of values, for each term."
        )
    return [_parse_axis_spec(entry, over) for entry in entries]


def _is_list_like(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def _parse_axis_spec(spec: Any, over: GridParameter) -> int | Array:
    if _is_list_like(spec):
        spec = list(spec)
        if spec:
            return validate_weights("grid", spec, per="point")
    if isinstance(spec, bool) or not isinstance(spec, Integral) or spec < 2:
        raise InputError(
            f"grid contains {spec!r:.60}. Give a count of 2 or more, or a list of values of {over}."
        )
    return int(spec)


def _compute_axis(
    canonical: CanonicalModel,
    splits: Sequence[Split],
    term_index: int,
    size: int,
    over: GridParameter,
    solver: str,
) -> Array:
    """Return log-spaced values of lam, or their radii on all rows, with the other terms at lam = 0."""
    lam_range = find_lam_range(canonical, term_index, solver)
    lams = np.zeros(1) if lam_range is None else np.geomspace(*lam_range, size)
    if over == "lam":
        return lams * canonical.loss_unit
    problem = canonical.convex_problem
    unpenalized = Hyperparameters.make_unpenalized(len(problem.penalties))
    if isinstance(problem.penalties[term_index], GroupPenalty) and problem.constraints is None:
        lams[0] *= 2  # the same fit; at lam_max itself, overlapping groups have degenerate duals
    points = [unpenalized.replace_term(term_index, lam=lam) for lam in lams]
    norms: list[float] = []
    simplest_coef = None
    for optimum in iter_grid_optima(canonical, points, solver):
        if isinstance(optimum, Exception):
            if not norms:
                raise optimum
            continue
        norms.append(optimum.compute_norm(term_index))
        if simplest_coef is None:
            simplest_coef = optimum.coef
    radii = np.array(norms)
    if problem.constraints is not None and simplest_coef is not None:
        radii = radii.clip(_compute_feasible_radius(canonical, splits, term_index, simplest_coef))
    return radii[np.append(True, np.diff(radii) > RADIUS_TIE_TOLERANCE * np.abs(radii[1:]))]


def _compute_feasible_radius(
    canonical: CanonicalModel, splits: Sequence[Split], term_index: int, simplest_coef: Array
) -> float:
    """Return a radius that is feasible in every fold, with the constraints and the other terms' radii.

    All terms take their minimum radius from one feasible vector, whose norm depends on the fold's
    standardization and adaptive weights. Unless every penalty is structured, that vector is `simplest_coef`.
    """
    original = canonical.convex_problem
    problem = build_problem(
        original.quadratic, original.penalties, original.constraints
    )  # the loss is irrelevant
    is_fold_dependent = canonical.columns.scale is not None or canonical.adaptive_weighting is not None
    radius = -np.inf
    if isinstance(problem, Problem):
        hyperparameters = Hyperparameters.make_unpenalized(len(problem.penalties))
        for index in range(len(problem.penalties)):
            min_radius = pipeline.compute_min_radius(problem, hyperparameters, index)
            hyperparameters = hyperparameters.replace_term(index, radius=min_radius)
        radius = hyperparameters.radius[term_index] or 0.0
        if is_fold_dependent:
            simplest_coef = pipeline.solve_problem(problem, hyperparameters).coef
    if not is_fold_dependent:
        return radius
    coef = canonical.columns.to_user(simplest_coef)
    for split in splits:
        fold_model = Fold(canonical, *split).canonical
        penalty = fold_model.convex_problem.penalties[term_index]
        radius = max(
            radius, penalty.compute_value(penalty.operator.matvec(fold_model.columns.from_user(coef)))
        )
    return radius
