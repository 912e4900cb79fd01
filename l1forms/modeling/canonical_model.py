"""The canonical problem of a model, with the map between its units and the user's."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from l1forms.errors import InputError
from l1forms.modeling.data.coefficient_map import CoefficientMap
from l1forms.optimality.optimum import Route
from l1forms.optimality.routes import select_route
from l1forms.problem.losses import LossScale, SquaredLoss
from l1forms.problem.penalties import StructuredPenalty
from l1forms.problem.penalty_sum import get_summands
from l1forms.problem.problem import ConvexProblem, Hyperparameters, Problem
from l1forms.utils.arrays import compute_max, drop_repeats
from l1forms.utils.typing import Array, Matrix
from l1forms.utils.validation import MAX_MAGNITUDE, validate_nonnegative

if TYPE_CHECKING:
    from l1forms.modeling.adaptive_weights import AdaptiveWeighting

MIN_MAGNITUDE = 1 / MAX_MAGNITUDE
LEAST_SQUARES_ONLY = (
    "This feature requires the squared loss, with terms that are each L1, GroupL2 or SquaredL2."
)


@dataclass(frozen=True, eq=False)
class CanonicalModel:
    """A `ConvexProblem`, whose squared loss is RSS/2, and what converts its solutions to the user's units."""

    convex_problem: ConvexProblem
    columns: CoefficientMap
    loss: LossScale
    offset: Array | None = None
    row_index: Any = None  # the pandas index of the rows, if an argument had one
    response: Array | None = None  # the user's y, without the rounding errors of centering and the offset
    adaptive_weighting: AdaptiveWeighting | None = None  # if the terms' weights come from a pilot fit

    def __post_init__(self) -> None:
        quadratic = self.convex_problem.quadratic
        if quadratic.y_norm < MIN_MAGNITUDE:
            _validate_magnitude("y", quadratic.y)
        if compute_max(drop_repeats(quadratic.design.column_norms)) < MIN_MAGNITUDE:
            _validate_magnitude("X", quadratic.design.matrix)

    @property
    def problem(self) -> Problem:
        """The problem, for a feature that requires least squares with structured penalties."""
        if not isinstance(self.convex_problem, Problem):
            raise InputError(LEAST_SQUARES_ONLY)
        return self.convex_problem

    @cached_property
    def route(self) -> Route:
        """The method that solves the problem."""
        return select_route(self.convex_problem)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the route, which may hold compiled programs."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def loss_unit(self) -> float:
        """The ratio of the user's loss to the canonical loss, and so of the user's lam to the canonical."""
        return 2 * self.loss.compute_factor(self.convex_problem.design.weight_sum)

    @property
    def loss_formula(self) -> str:
        """The loss as it is printed, such as "RSS/(2n)" or "Poisson deviance/(2n)"."""
        row_loss = self.convex_problem.loss
        return self.loss.formula if isinstance(row_loss, SquaredLoss) else row_loss.formula

    @property
    def loss_name(self) -> str:
        """The argument `loss` as the user would write it, such as "'rss/2n'" or "Huber(delta=1.0)"."""
        row_loss = self.convex_problem.loss
        return repr(self.loss if isinstance(row_loss, SquaredLoss) else row_loss)

    def to_canonical(self, user_parameters: Hyperparameters) -> Hyperparameters:
        """Convert each lam to canonical units. A radius is the same in both."""
        return self.to_canonical_grid([user_parameters])[0]

    def to_canonical_grid(self, points: Iterable[Hyperparameters]) -> list[Hyperparameters]:
        unit = self.loss_unit
        return [
            Hyperparameters(tuple([value and value / unit for value in lam]), radius)
            for lam, radius in points
        ]

    def validate_parameters(self, lam: Any, radius: Any) -> Hyperparameters:
        """Return the user's `lam` and `radius`. Raise InputError unless each term has exactly one."""
        parameters = Hyperparameters(
            self.validate_per_term("lam", lam), self.validate_per_term("radius", radius)
        )
        for term_index, (term_lam, term_radius) in enumerate(zip(*parameters)):
            subject = f"Term {term_index}" if len(parameters.lam) > 1 else "The term"
            if term_lam is None and term_radius is None:
                raise InputError(f"{subject} has neither a lam nor a radius. Pass one of the two.")
            if term_lam is not None and term_radius is not None:
                raise InputError(
                    f"{subject} has both lam={term_lam:g} and radius={term_radius:g}. "
                    "Pass only one of the two."
                )
        return parameters

    def convert_fractions(self, fraction: Any, lam: Any, radius: Any) -> list[float | None]:
        """Return `radius` for each term, with `fraction` * radius_max for the terms that have a fraction."""
        lams = self.validate_per_term("lam", lam)
        radii = list(self.validate_per_term("radius", radius))
        penalized = Hyperparameters(tuple(value or 0.0 for value in lams), (None,) * len(lams))
        for term_index, term_fraction in enumerate(self.validate_per_term("fraction", fraction)):
            if term_fraction is None:
                continue
            subject = f"term {term_index}" if len(lams) > 1 else "the term"
            if term_fraction > 1:
                raise InputError(f"fraction must be from 0 to 1; got {term_fraction:g}.")
            if lams[term_index] is not None or radii[term_index] is not None:
                raise InputError(
                    f"fraction is {term_fraction:g}, but {subject} also has a lam or a radius. "
                    "Pass only one of the three."
                )
            max_radius = self.route.compute_radius_max(self.to_canonical(penalized), term_index)
            if not 0 <= max_radius < np.inf:
                raise InputError(
                    f"fraction is {term_fraction:g}, but the radius_max of {subject} is {max_radius:g}. "
                    "Pass radius= or lam= instead."
                )
            radii[term_index] = term_fraction * max_radius
        return radii

    def select_varying_term(self, term: int | None, lam: Any) -> tuple[int, Hyperparameters]:
        """Return the index of the term that varies, and the user's lam of the others, 0 by default."""
        term_count = len(self.convex_problem.penalties)
        if term_count == 0:
            raise InputError("The model has no penalty term to vary. Add one, such as L1().")
        if term_count == 1 and lam is not None and self.validate_per_term("lam", lam) != (None,):
            raise InputError(
                f"lam is {lam!r:.60}, but here lam applies to the other terms, and the model has only one. "
                "Omit it. For one fit use solve(lam=...), and to stop a path early use lam_min."
            )
        if term_count == 1 or np.ndim(lam) or lam is None:
            term_lams = self.validate_per_term("lam", lam)
        else:
            term_lams = (lam,) * term_count
        if term is None and term_lams.count(None) != 1:
            raise InputError(
                f"The model has {term_count} terms. Select the one that varies with "
                f"term=0 to {term_count - 1}."
            )
        term_index = term_lams.index(None) if term is None else term
        is_integer = isinstance(term_index, int | np.integer) and not isinstance(term_index, bool)
        if not is_integer or not 0 <= term_index < term_count:
            raise InputError(f"term is {term!r}. Pass an index from 0 to {term_count - 1}.")
        if term_lams[term_index] is not None:
            example = [None if index == term_index else value for index, value in enumerate(term_lams)]
            raise InputError(
                f"lam is {lam!r:.60}, but term {term_index} is the one that varies. "
                f"Pass None for it: lam={example}."
            )
        other_lams = tuple(value or 0.0 for value in term_lams)
        return int(term_index), Hyperparameters(other_lams, (None,) * term_count)

    def validate_per_term(self, name: str, values: Any) -> tuple[float | None, ...]:
        """Return the argument `name` as a float or None for each term."""
        term_count = len(self.convex_problem.penalties)
        if values is None:
            return (None,) * term_count
        is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
        entries = list(values) if is_sequence else [values]
        if len(entries) != term_count:
            if term_count == 0:
                detail = "0 terms. Omit it."
            elif term_count == 1:
                detail = "1 term. Pass one number."
            else:
                example = f"{name}={[0.1] * term_count}"
                detail = f"{term_count} terms. Pass a list with one entry for each, such as {example}."
            raise InputError(f"{name} is {values!r:.60}, but the model has {detail}")
        if name == "radius":
            return tuple(
                None if value is None else self.validate_radius(name, value, term_index)
                for term_index, value in enumerate(entries)
            )
        return tuple(None if value is None else validate_nonnegative(name, value) for value in entries)

    def validate_radius(self, name: str, value: Any, term_index: int) -> float:
        """Return a finite radius. It may be negative unless the term is a sum of norms or squares."""
        if isinstance(value, Real) and -np.inf < float(value) < 0:
            summands = get_summands(self.convex_problem.penalties[term_index])
            if not all(isinstance(summand, StructuredPenalty) for summand in summands):
                return float(value)
        return validate_nonnegative(name, value)


def _validate_magnitude(name: str, values: Matrix) -> None:
    """Raise InputError if `values` are not all zero, but so small that their squares may underflow."""
    magnitude = abs(values).max()
    if 0 < magnitude < MIN_MAGNITUDE:
        raise InputError(
            f"{name} varies by only {magnitude:g}, and the limit is {MIN_MAGNITUDE:g}. Change its units."
        )
