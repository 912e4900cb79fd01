"""The entry point `translate`: the choice of the tool's convention and of the direction."""

from collections.abc import Mapping
from contextlib import suppress
from typing import overload

from l1forms.analysis.conventions.arguments import validate_arguments
from l1forms.analysis.conventions.conversion import build_translation, convert_from_tool
from l1forms.analysis.conventions.families import classify_loss
from l1forms.analysis.conventions.mapping import ToolMapping, classify_term
from l1forms.analysis.conventions.registry import CONVENTIONS, TOOL_NAMES, Convention, TermKind
from l1forms.analysis.conventions.report import Translation
from l1forms.errors import InputError
from l1forms.modeling.model import Model
from l1forms.problem.penalty_sum import expand_sums
from l1forms.problem.problem import Hyperparameters
from l1forms.utils.hints import validate_type
from l1forms.utils.progress import show_progress
from l1forms.utils.table import Table
from l1forms.utils.typing import PerTerm

_TOOL_ALIASES = {tool.lower(): tool for tool in TOOL_NAMES} | {"scikit-learn": "sklearn", "lm.ridge": "MASS"}


@overload
def translate(
    model: Model, tool: str, *, lam: PerTerm | None = ..., radius: PerTerm | None = ..., **arguments: object
) -> Translation: ...
@overload
def translate(
    model: Model, tool: None = ..., *, lam: PerTerm | None = ..., radius: PerTerm | None = ...
) -> Table: ...
@show_progress("Translating", None)
def translate(
    model: Model,
    tool: str | None = None,
    *,
    lam: PerTerm | None = None,
    radius: PerTerm | None = None,
    **arguments: object,
) -> Translation | Table:
    """Convert `lam` or `radius` to the arguments of another tool, or the reverse.

    The tool returns the same coefficients as the model. For example, the lasso
    ``RSS/(2n) + lam ||b||_1`` has ``alpha = lam`` in scikit-learn and ``s = n lam`` in lars.

    Parameters
    ----------
    model : Model
        The model. Most conversions depend on its data.
    tool : str, optional
        One of "sklearn", "statsmodels", "glmnet", "glum", "lars", "lasso2", "genlasso", "gglasso" and
        "MASS". If omitted, every tool is listed.
    lam, radius : float or sequence, optional
        As for `Model.solve`, to translate into the tool.
    **arguments
        The tool's own arguments, with ``_`` for a dot and ``lambda_`` for lambda. Include its penalty
        parameter to translate from the tool.

    Returns
    -------
    Translation or Table
        A table with one row per tool if `tool` is omitted.

    Raises
    ------
    InputError
        If the tool cannot fit the model. The message gives the reason.

    Examples
    --------
    >>> model = lf.lasso([[1, 0], [0, 1], [1, 1], [2, 0]], [1, 2, 4, 3])
    >>> print(lf.translate(model, "lars", lam=0.25).call)
    coef(lars(x, y, normalize = FALSE), s = 1, mode = "lambda")
    >>> lf.translate(model, "lars", s=1, mode="lambda", normalize=False).lam
    0.25
    """
    validate_type("model", model, Model)
    canonical = model.canonical
    if not model.terms:
        raise InputError("The model has no penalty term, so there is nothing to translate. Add a term.")
    if tool is None and not arguments:
        return _tabulate_tools(model, canonical.validate_parameters(lam, radius))
    if not isinstance(tool, str) or tool.lower() not in _TOOL_ALIASES:
        raise InputError(f"tool must be one of {', '.join(TOOL_NAMES)}; got {tool!r:.60}.")
    convention = _find_convention(model, _TOOL_ALIASES[tool.lower()], arguments)
    arguments = validate_arguments(convention, arguments, canonical.convex_problem.loss)
    tool_parameter_count = sum(
        name in arguments for name in (convention.penalty_argument, convention.multiplier_name)
    )
    is_from_tool = lam is None and radius is None
    if tool_parameter_count != (1 if is_from_tool else 0):
        raise InputError(
            f"Pass lam or radius to translate into {convention.tool}, or {convention.penalty_argument} to "
            "translate from it, and only one of these."
        )
    if is_from_tool:
        mapping = ToolMapping(canonical, convention, {**convention.defaults, **arguments})
        hyperparameters = convert_from_tool(model, mapping, arguments)
    else:
        hyperparameters = canonical.validate_parameters(lam, radius)
        mapping = _select_mapping(model, convention, arguments)
    return build_translation(model, mapping, hyperparameters, arguments, is_from_tool=is_from_tool)


def _tabulate_tools(model: Model, hyperparameters: Hyperparameters) -> Table:
    """Return each tool's call, or the reason why it has none."""
    calls: list[str | None] = []
    notes = []
    for tool in TOOL_NAMES:
        try:
            translation = translate(model, tool, lam=hyperparameters.lam, radius=hyperparameters.radius)
        except InputError as error:
            calls.append(None)
            notes.append(str(error).replace(f"{tool} has no", "No"))
        else:
            calls.append(translation.call)
            notes.append(" ".join(translation.notes))
    return Table({"tool": TOOL_NAMES, "call": calls, "note": notes})


def _find_convention(model: Model, tool: str, arguments: Mapping[str, object]) -> Convention:
    """Return the convention of `tool` for the model's loss and terms, and any L1 ratio in `arguments`."""
    problem = model.canonical.convex_problem
    conventions = [convention for convention in CONVENTIONS if convention.tool == tool]
    loss_kinds = dict.fromkeys(kind for convention in conventions for kind in convention.families)
    loss_kind = classify_loss(problem.loss)
    if loss_kind not in loss_kinds:
        raise InputError(
            f"{tool} has no equivalent: it is translated for the {' or '.join(loss_kinds)} loss, and the "
            f"model has loss={model.canonical.loss_name}."
        )
    conventions = [convention for convention in conventions if loss_kind in convention.families]
    term_kinds = tuple(sorted(map(classify_term, expand_sums(problem.penalties))))
    if matches := [convention for convention in conventions if term_kinds in convention.supported_terms]:
        return next((match for match in matches if match.l1_ratio_argument in arguments), matches[0])
    supported = dict.fromkeys(kinds for convention in conventions for kinds in convention.supported_terms)
    formatted = " or ".join(" + ".join(kinds) for kinds in supported)
    message = f"{tool} has no equivalent: it fits {formatted}, and the model is {' + '.join(term_kinds)}."
    if TermKind.GROUP_MATRIX in term_kinds:
        message += " Overlapping groups count as a matrix D."
    raise InputError(message)


def _select_mapping(model: Model, convention: Convention, arguments: Mapping[str, object]) -> ToolMapping:
    """Return the mapping for `arguments`, choosing the tool's standardization if they omit it.

    The choice is the model's own, unless only the opposite gives the same fit.
    """
    canonical = model.canonical
    options = {**convention.defaults, **arguments}
    name = convention.standardize_argument
    if name is None or name in arguments:
        return ToolMapping(canonical, convention, options)
    is_standardized = canonical.columns.scale is not None
    try:
        return ToolMapping(canonical, convention, options | {name: is_standardized})
    except InputError:
        with suppress(InputError):
            return ToolMapping(canonical, convention, options | {name: not is_standardized})
        raise
