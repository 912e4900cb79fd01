"""The model: an objective that is declared once, and solved in penalized or constrained form."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING

from l1forms.errors import InputError
from l1forms.modeling.canonicalize import canonicalize_inputs
from l1forms.modeling.data.interactions import InteractionsLike
from l1forms.modeling.fit import Fit
from l1forms.modeling.options import ConstraintsLike, insert_parameter_docs
from l1forms.modeling.summary import format_objective
from l1forms.modeling.terms import Term
from l1forms.problem.losses import Loss, SquaredLoss
from l1forms.problem.penalties import StructuredPenalty
from l1forms.utils.progress import show_progress
from l1forms.utils.typing import ArrayLike, PerTerm, TableLike
from l1forms.utils.validation import format_value, validate_nonnegative

if TYPE_CHECKING:  # these load the path algorithms and CVXPY, so the methods import them when called
    from l1forms.modeling.path import Path
    from l1forms.problem.cvxpy_form import Form


@insert_parameter_docs()
class Model:
    """A loss and penalty terms P_k on the coefficients b.

    Each term is penalized or constrained when the model is solved::

        minimize    loss(y, offset + intercept + X b) + sum of lam_k P_k(b) over the penalized terms
        subject to  P_k(b) <= radius_k for the constrained terms

    A model copies its inputs and is immutable, so threads can share it.

    Parameters
    ----------
    $data_parameters
    terms : Term or sequence of Term, optional
        The penalty terms: `L1`, `GroupL2`, `SquaredL2` or `Convex`. With none, the loss alone is minimized.
    $option_parameters

    Examples
    --------
    >>> model = lf.Model(None, [1, 1, 5, 5], [lf.L1(), lf.L1(lf.chain())], loss="rss/2")
    >>> model.solve(lam=[1, None], radius=[None, 2]).coef.round(6)
    array([1., 1., 3., 3.])
    """

    def __init__(
        self,
        X: TableLike | None,
        y: ArrayLike,
        terms: Sequence[Term] | Term = (),
        *,
        intercept: bool | None = None,
        loss: str | Loss = "rss/2n",
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        standardize: bool = False,
        constraints: ConstraintsLike | None = None,
        interactions: InteractionsLike | None = None,
    ) -> None:
        self.terms = _validate_terms(terms)
        self.canonical = canonicalize_inputs(
            X,
            y,
            self.terms,
            intercept=intercept,
            loss=loss,
            sample_weight=sample_weight,
            offset=offset,
            standardize=standardize,
            constraints=constraints,
            interactions=interactions,
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each coefficient, in the column order of D and of the constraints."""
        return self.canonical.columns.names

    @show_progress("Solving", None)
    def solve(
        self,
        *,
        lam: PerTerm | None = None,
        radius: PerTerm | None = None,
        fraction: PerTerm | None = None,
        solver: str = "auto",
    ) -> Fit:
        """Solve the model, with one of `lam`, `radius` and `fraction` for each term.

        Parameters
        ----------
        lam : float or sequence of (float or None), optional
            Adds lam P(b) to the objective. With several terms, a list with None for each constrained term.
        radius : float or sequence of (float or None), optional
            Adds the constraint P(b) <= radius. With several terms, a list with None for each penalized term.
        fraction : float or sequence of (float or None), optional
            The radius as a fraction, from 0 to 1, of `radius_max`. With several terms, `radius_max` is that
            at the `lam` of the penalized terms.
        solver : {"auto", "clarabel", "osqp", "native"}, default "auto"
            The solver that finds the active set. All of them give the same fit.

        Returns
        -------
        Fit
            The certified solution.

        Raises
        ------
        InputError
            If a parameter is invalid, or the constraints are infeasible.
        SolveError
            If no solution can be certified.

        Examples
        --------
        >>> model = lf.lasso(None, [4, 2], loss="rss")
        >>> model.solve(lam=2).coef.round(6)
        array([3., 1.])
        >>> round(model.solve(radius=4).lam, 6)
        2.0
        >>> round(model.solve(fraction=0.5).radius, 6)
        3.0
        """
        canonical = self.canonical
        if fraction is not None:
            radius = canonical.convert_fractions(fraction, lam, radius)
        user_parameters = canonical.validate_parameters(lam, radius)
        optimum = canonical.route.solve_problem(canonical.to_canonical(user_parameters), solver)
        return Fit(canonical, optimum, user_parameters)

    @show_progress("Building the CVXPY problem", None)
    def form(self, *, lam: PerTerm | None = None, radius: PerTerm | None = None) -> Form:
        """Build the plain CVXPY problem, in the user's units. It is not rescaled, refined or certified.

        Parameters
        ----------
        lam, radius : float or sequence of (float or None), optional
            As in `solve`: one of the two for each term.

        Returns
        -------
        Form
            The `cvxpy.Problem`, with its variables, expressions and constraints.

        Examples
        --------
        >>> form = lf.fused_lasso(None, [1, 5]).form(lam=[0.1, None], radius=[None, 2])
        >>> [bound is None for bound in form.bounds]
        [True, False]
        """
        from l1forms.modeling.form import build_user_form

        return build_user_form(self.canonical, self.terms, self.canonical.validate_parameters(lam, radius))

    def constrained(self, radius: PerTerm | None = None) -> Form:
        """Build the CVXPY problem that minimizes the loss subject to P_k(b) <= radius_k.

        Parameters
        ----------
        radius : float or sequence of float
            The bound on each term.

        Returns
        -------
        Form
            After solving, the dual variable of `bounds[k]` is the lam of term k.

        Examples
        --------
        >>> form = lf.lasso(None, [4, 2], loss="rss").constrained(4)
        >>> _ = form.problem.solve("CLARABEL")
        >>> round(float(form.bounds[0].dual_value), 3)
        2.0
        """
        return self.form(radius=radius)

    def penalized(self, lam: PerTerm | None = None) -> Form:
        """Build the CVXPY problem that minimizes loss + sum_k lam_k P_k(b).

        Parameters
        ----------
        lam : float or sequence of float
            The multiplier of each term.

        Returns
        -------
        Form
            The `cvxpy.Problem`, with its variables and expressions.

        Examples
        --------
        >>> form = lf.lasso(None, [4, 2], loss="rss").penalized(2)
        >>> _ = form.problem.solve("CLARABEL")
        >>> form.coef.value.round(3)
        array([3., 1.])
        """
        return self.form(lam=lam)

    @show_progress("Finding lam_max", None)
    def lam_max(self, term: int | None = None, lam: PerTerm | None = None) -> float:
        """Return the minimum lam at which a term attains its minimum feasible value, usually 0.

        Parameters
        ----------
        term : int, optional
            The index of the term. Needed with several terms, unless a single None in `lam` identifies it.
        lam : sequence of (float or None), optional
            The lam of each other term, 0 by default, with None for this one.

        Returns
        -------
        float
            For the lasso, the max norm of the loss's gradient at b = 0.

        Examples
        --------
        >>> round(lf.lasso(None, [4, 2], loss="rss").lam_max(), 6)
        8.0
        """
        canonical = self.canonical
        term_index, other_parameters = canonical.select_varying_term(term, lam)
        hyperparameters = canonical.to_canonical(other_parameters)
        return canonical.route.compute_lam_max(hyperparameters, term_index) * canonical.loss_unit

    @show_progress("Finding radius_max", None)
    def radius_max(self, term: int | None = None, lam: PerTerm | None = None) -> float:
        """Return the minimum radius at which the constraint on a term has the multiplier 0.

        Parameters
        ----------
        term : int, optional
            The index of the term. Needed with several terms, unless a single None in `lam` identifies it.
        lam : sequence of (float or None), optional
            The lam of each other term, 0 by default, with None for this one.

        Returns
        -------
        float
            The minimum of P(b) over the solutions in which this term has lam = 0.

        Examples
        --------
        >>> round(lf.lasso(None, [4, 2]).radius_max(), 6)
        6.0
        """
        canonical = self.canonical
        term_index, other_parameters = canonical.select_varying_term(term, lam)
        hyperparameters = canonical.to_canonical(other_parameters)
        return canonical.route.compute_radius_max(hyperparameters, term_index)

    @show_progress("Tracing the path", None)
    def path(self, lam_min: float = 0.0, *, term: int | None = None, lam: PerTerm | None = None) -> Path:
        """Compute the solutions as one term's lam decreases from `lam_max()` to `lam_min`.

        Parameters
        ----------
        lam_min : float, default 0
            The lam at which the path ends.
        term : int, optional
            The index of the term. Needed with several terms, unless a single None in `lam` identifies it.
        lam : sequence of (float or None), optional
            The lam of each other term, 0 by default, with None for this one.

        Returns
        -------
        Path
            The exact knots if the path is piecewise linear, and otherwise an adaptive grid.

        Examples
        --------
        >>> lf.lasso(None, [4, 2], loss="rss").path()
        Path(3 exact knots; lam 8 to 0, radius 0 to 6)
        """
        from l1forms.modeling.path import compute_path

        term_index, other_parameters = self.canonical.select_varying_term(term, lam)
        lam_min = validate_nonnegative("lam_min", lam_min)
        return compute_path(self.canonical, term_index, other_parameters, lam_min)

    @show_progress("Fitting the pilot", None)
    def with_adaptive_weights(self, gamma: float = 1.0) -> Model:
        """Return this model with the weight of each row, or group, divided by |D b|**gamma of a pilot fit.

        The pilot is the unpenalized fit. If that is not unique or does not exist, it is the fit with a weak
        ridge penalty on D b. A row that is zero in the pilot gets the weight inf. `L1` and `GroupL2` terms
        are reweighted, and other terms are not. `cross_validate` and `compare` fit the pilot in each fold.

        Parameters
        ----------
        gamma : float, default 1
            The exponent. Must be > 0. A second call replaces the weights of the first.

        Returns
        -------
        Model
            A new model. Its weights are in `terms[k].weights`.

        Examples
        --------
        >>> lf.lasso(None, [4, 2, 0]).with_adaptive_weights().terms[0].weights
        array([0.25, 0.5 ,  inf])
        """
        from l1forms.modeling.adaptive_weights import AdaptiveWeighting

        gamma = validate_nonnegative("gamma", gamma)
        if gamma == 0:
            raise InputError("gamma must be > 0; got 0. For unchanged weights use the model itself.")
        canonical = self.canonical
        terms = self.terms
        if previous := canonical.adaptive_weighting:
            canonical = previous.remove_weights(canonical)
            terms = previous.terms
        model = copy(self)
        model.canonical, model.terms = AdaptiveWeighting(terms, gamma).apply_weights(canonical)
        return model

    def __repr__(self) -> str:
        objective = format_objective(self.canonical, [False] * len(self.terms))
        columns = self.canonical.columns
        row_count = columns.count if columns.axis else self.canonical.convex_problem.design.n
        return f"Model({objective}; {row_count} rows, {columns.count} coefficients)"


def validate_least_squares(model: Model, feature: str, hint: str) -> None:
    """Raise InputError, which names the loss or the term, unless `model.canonical.problem` is defined."""
    problem = model.canonical.convex_problem
    if not isinstance(problem.loss, SquaredLoss):
        raise InputError(f"{feature} requires the squared loss; got loss={model.canonical.loss_name}. {hint}")
    for term, penalty in zip(model.terms, problem.penalties):
        if not isinstance(penalty, StructuredPenalty):
            raise InputError(
                f"{feature} requires terms that are each L1, GroupL2 or SquaredL2; got {term!r}. {hint}"
            )


def _validate_terms(terms: object) -> tuple[Term, ...]:
    """Return a term, or a list of terms, as a tuple."""
    entries = tuple(terms) if isinstance(terms, list | tuple) else (terms,)
    for entry in entries:
        if not isinstance(entry, Term):
            raise InputError(
                f"terms contains {format_value(entry)}, which is not a term. Pass L1(), GroupL2(groups) or "
                "SquaredL2(). Wrap a penalty matrix in a term, as in L1(D)."
            )
    return entries
