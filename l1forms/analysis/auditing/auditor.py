"""The entry point `audit`: its arguments, and the order in which alternative models are tested."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from l1forms.analysis.auditing.parameters import ParameterHypothesis
from l1forms.analysis.auditing.preprocessing import ModelFactory, PreprocessedData, build_preprocessed_data
from l1forms.analysis.auditing.report import MAX_APPROXIMATE_ERROR, Agreement, Audit, Cause
from l1forms.analysis.auditing.reported_values import ReportedCoefficients, parse_coefficients
from l1forms.analysis.auditing.search import MIN_IMPROVEMENT_FACTOR, HypothesisSearch
from l1forms.analysis.auditing.variants import build_variant_data
from l1forms.errors import InputError
from l1forms.modeling.data.interactions import InteractionsLike
from l1forms.modeling.model import Model, validate_least_squares
from l1forms.modeling.options import ConstraintsLike
from l1forms.modeling.terms import L1, SquaredL2, Term
from l1forms.problem.losses import LossScale
from l1forms.problem.problem import Hyperparameters
from l1forms.utils.progress import show_progress
from l1forms.utils.typing import ArrayLike, PerTerm, TableLike
from l1forms.utils.validation import validate_nonnegative, validate_vector

MIN_ELASTIC_NET_SUPPORT = 4  # two penalties can match any two coefficients, and a third by chance


@show_progress("Auditing", None)
def audit(
    X: TableLike | None,
    y: ArrayLike,
    coef: ArrayLike | Mapping[str, float] | None = None,
    *,
    lam: PerTerm | None = None,
    radius: PerTerm | None = None,
    terms: Term | Sequence[Term] | None = None,
    intercept: bool | float | None = None,
    loss: str = "rss/2n",
    standardize: bool = False,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    constraints: ConstraintsLike | None = None,
    interactions: InteractionsLike | None = None,
    tol: float = 1e-6,
) -> Audit:
    """Test whether coefficients from any source are optimal, and under which convention.

    `coef` is compared with certified solutions of ``minimize loss + sum lam P(b)``, or of
    ``minimize loss subject to P(b) <= radius``. The claimed model is tested first, then other loss scales,
    column scalings, intercept treatments and penalties.

    Parameters
    ----------
    X, y : array_like or data frame
        The data, as for `Model`. ``X=None`` declares a signal.
    coef : array_like, dict or series
        The coefficients, in order or by name. An omitted name counts as 0. The name "const", "intercept"
        or "(Intercept)" gives the intercept.
    lam, radius : float or sequence, optional
        The claimed hyperparameters: one, both or neither. With neither, they are estimated.
    terms : Term or sequence of Term, optional
        The claimed penalty terms. The default is ``L1()``.
    intercept : bool or float, optional
        Whether the model has an intercept, or its reported value, which is then audited too.
    loss, standardize, sample_weight, offset, constraints, interactions : optional
        The claimed model, as for `Model`.
    tol : float, default 1e-6
        The relative distance from a solution within which `coef` is accepted.

    Returns
    -------
    Audit
        The report. `ok` is true if `coef` is optimal as claimed, and `causes` lists the differences.

    Examples
    --------
    >>> lf.audit(None, [4, 2], [3, 1], lam=2, loss="rss").ok
    True
    >>> report = lf.audit(None, [4, 2], [3, 1], lam=2)
    >>> report.cause, report.best.loss
    ('loss scale', 'rss')
    """
    if isinstance(X, Model) or coef is None:
        raise InputError("audit takes the data and the coefficients: audit(X, y, coef, terms=model.terms).")
    tol = validate_nonnegative("tol", tol)
    if not 0 < tol < 1:
        raise InputError(f"tol must be a relative distance between 0 and 1, such as 1e-6; got {tol:g}.")
    is_signal = X is None
    reported_intercept = None
    if intercept is None or isinstance(intercept, bool | np.bool_):
        has_intercept = intercept
    else:
        reported_intercept = float(validate_vector("intercept", np.atleast_1d(intercept), 1, "model")[0])
        has_intercept = not is_signal or reported_intercept != 0
    build_model: ModelFactory = partial(
        Model,
        X,
        y,
        intercept=has_intercept,
        standardize=standardize,
        loss=loss,
        sample_weight=sample_weight,
        offset=offset,
        constraints=constraints,
        interactions=interactions,
    )
    model = build_model(L1() if terms is None else terms)
    validate_least_squares(
        model, "audit", "Compare coef with model.solve or, for a sum, pass its summands as separate terms."
    )
    canonical = model.canonical
    reported = parse_coefficients(coef, reported_intercept, canonical.columns)
    claimed_lams = canonical.validate_per_term("lam", lam)
    claimed_radii = canonical.validate_per_term("radius", radius)
    claim = ParameterHypothesis(LossScale(loss), Hyperparameters(claimed_lams, claimed_radii))

    datasets = build_preprocessed_data(model, reported, None if is_signal else build_model)
    search = HypothesisSearch(datasets, claim, tol)
    report = search.build_report()
    if report.ok:
        return report
    variants = build_variant_data(model, reported, build_model, is_signal=is_signal)
    if variants:
        search.add_alternatives(variants)
        extended_report = search.build_report()
        if extended_report.cause in {data.hypothesis.variant for data in variants}:
            report = extended_report
    if is_signal or not _may_be_elastic_net(model, reported, report):
        return report
    net_datasets = build_preprocessed_data(build_model([L1(), SquaredL2()]), reported, build_model)
    if MIN_IMPROVEMENT_FACTOR * _get_min_residual(net_datasets) >= _get_min_residual(datasets):
        return report
    net_claim = ParameterHypothesis(claim.loss, Hyperparameters((None, None), (None, None)))
    return _prefer_elastic_net(HypothesisSearch(net_datasets, net_claim, tol).build_report(), report)


def _may_be_elastic_net(model: Model, reported: ReportedCoefficients, report: Audit) -> bool:
    """Return whether a declared lasso or ridge is unexplained, with enough data to identify two penalties."""
    if len(model.terms) != 1:
        return False
    term = model.terms[0]
    is_lasso_or_ridge = isinstance(term, L1 | SquaredL2) and term.D is None
    is_unexplained = report.best is None or report.best.agreement == Agreement.APPROXIMATE
    support_size = int(np.count_nonzero(reported.coef))
    return is_lasso_or_ridge and is_unexplained and support_size >= MIN_ELASTIC_NET_SUPPORT


def _get_min_residual(datasets: list[PreprocessedData]) -> float:
    return min(data.stationarity_residual for data in datasets)


def _prefer_elastic_net(net_report: Audit, report: Audit) -> Audit:
    """Return `report`, with the matches of `net_report` instead if they are much closer."""
    declared_error = report.error if report.best is None else report.best.error
    max_error = min(MAX_APPROXIMATE_ERROR, declared_error / MIN_IMPROVEMENT_FACTOR)
    if net_report.best is None or net_report.best.error > max_error:
        return report
    matches = tuple(
        replace(match, causes=(Cause.OTHER_PENALTY.value, *match.causes)) for match in net_report.matches
    )
    return replace(report, causes=matches[0].causes, matches=matches)
