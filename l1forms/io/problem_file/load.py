"""Building a model from the validated document of a problem file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from l1forms.errors import InputError
from l1forms.io.csv.table import make_name_key, normalize_name
from l1forms.io.edge_lists import reject_reordered_node_numbers
from l1forms.io.problem_file.data import (
    COLUMN_ROLES,
    compute_offset,
    parse_columns,
    read_data_table,
    resolve_file_path,
)
from l1forms.io.problem_file.losses import parse_loss
from l1forms.io.problem_file.terms import TermFactory, iter_matrix_values
from l1forms.modeling.fit import Fit
from l1forms.modeling.model import Model
from l1forms.problem.losses import LossScale, resolve_loss
from l1forms.utils.arrays import make_readonly
from l1forms.utils.progress import show_progress
from l1forms.utils.typing import Array, PerTerm

if TYPE_CHECKING:
    from l1forms.analysis.selection import CrossValidation

DEFAULT_ANSWER_TOLERANCE = 1e-9  # relative to the largest magnitude under each key of [answer]


@dataclass(frozen=True, eq=False, repr=False)
class LoadedProblem:
    """The contents of a problem file, as returned by `load_problem`.

    Attributes
    ----------
    name : str
        The stem of the file name.
    title, description : str
        The file's top-level keys, or "".
    source : str
        The attribution of the data, or "".
    model : Model
        The model that the file declares.
    data : polars.DataFrame
        Every column in use, including the response, weights and positions.
    X : polars.DataFrame or None
        The predictors, or None for a signal.
    y : ndarray
        The response, which is NaN in a gap.
    options : dict
        The keyword arguments that were passed to `Model`.
    lam, radius, fraction : tuple of float or None
        The file's values, with one entry for each term.
    answer : dict or None
        The [answer] table.
    cross_validation : dict
        The [cross_validation] table.
    files : tuple of pathlib.Path
        The files that were read.
    table_columns : dict
        The names of the columns that hold the offset, exposure, positions and labels, by those keys.

    Examples
    --------
    >>> problem = lf.load_problem("diabetes")
    >>> problem.X.shape
    (442, 10)
    """

    name: str
    title: str
    description: str
    source: str
    model: Model
    data: pl.DataFrame
    X: pl.DataFrame | None
    y: Array
    options: dict[str, Any]
    lam: tuple[float | None, ...]
    radius: tuple[float | None, ...]
    fraction: tuple[float | None, ...]
    answer: dict[str, Any] | None
    cross_validation: dict[str, Any]
    files: tuple[Path, ...]
    table_columns: dict[str, str]

    def solve(
        self,
        *,
        lam: PerTerm | None = None,
        radius: PerTerm | None = None,
        fraction: PerTerm | None = None,
        solver: str = "auto",
    ) -> Fit:
        """Solve the model, by default at the file's `lam`, `radius` and `fraction`.

        Parameters
        ----------
        lam, radius, fraction : float or sequence, optional
            As in `Model.solve`. If any is passed, the file's values of all three are ignored.
        solver : {"auto", "clarabel", "osqp", "native"}
            As in `Model.solve`.

        Returns
        -------
        Fit
            The certified fit.

        Examples
        --------
        >>> lf.load_problem("worked-radius-3").solve(lam=2).coef.round(6)
        array([3., 1.])
        """
        if lam is None and radius is None and fraction is None:
            lam = self.lam
            radius = self.radius
            fraction = self.fraction
        return self.model.solve(lam=lam, radius=radius, fraction=fraction, solver=solver)

    def cross_validate(self, **options: Any) -> CrossValidation:
        """Cross-validate the model with the options of the [cross_validation] table.

        Parameters
        ----------
        **options
            Keyword arguments of `l1forms.cross_validate`, which override the file's.

        Returns
        -------
        CrossValidation
            The error at each grid value, and the selected fits.

        Examples
        --------
        >>> lf.load_problem("diabetes").cross_validate(cv=3, grid=4).fold_errors.shape
        (3, 4)
        """
        from l1forms.analysis.selection import cross_validate

        return cross_validate(self.model, **self.get_cross_validation_arguments() | options)

    def get_cross_validation_arguments(self) -> dict[str, Any]:
        """Return the [cross_validation] table as keyword arguments of `cross_validate` and `compare`.

        Returns
        -------
        dict
            The settings that the file gives.

        Examples
        --------
        >>> lf.load_problem("worked-radius-3").get_cross_validation_arguments()
        {}
        """
        arguments = dict(self.cross_validation)
        arguments.pop("rule", None)  # only `l1forms cv` reads it
        if "folds" in arguments:
            arguments["cv"] = arguments.pop("folds")
        if "groups" in arguments:
            arguments["groups"] = self.data[normalize_name(arguments["groups"])].to_numpy()
        return arguments

    def differences(self, fit: Fit) -> list[str]:
        """Compare a fit with the known answer.

        A key agrees if max |actual - expected| <= tolerance * max |expected|.

        Parameters
        ----------
        fit : Fit
            A fit of `model`.

        Returns
        -------
        list of str
            One message for each key of [answer] that disagrees.

        Raises
        ------
        InputError
            If the file has no [answer] table.

        Examples
        --------
        >>> problem = lf.load_problem("worked-radius-3")
        >>> problem.differences(problem.solve())
        []
        """
        if self.answer is None:
            raise InputError(f"{self.name} has no known answer. Add an [answer] table to its file.")
        tolerance = self.answer.get("tolerance", DEFAULT_ANSWER_TOLERANCE)
        messages = []
        for key in self.answer:
            if key in ("source", "tolerance"):
                continue
            expected = np.ravel(self.answer[key])
            if key in ("lam", "norm"):
                actual = np.ravel([getattr(term, key) for term in fit.terms])
            else:
                actual = np.ravel(getattr(fit, key))
            if len(actual) != len(expected):
                messages.append(f"{key} has {len(actual)} values, and the known answer has {len(expected)}.")
                continue
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            if scale == 0:
                scale = self._compute_fallback_scale(key, fit)
            mismatch_mask = ~np.isclose(actual, expected, rtol=0, atol=tolerance * scale)
            if mismatch_mask.any():
                index = np.argmax(mismatch_mask)
                label = f"{key}[{index}]" if len(expected) > 1 else key
                messages.append(
                    f"{label} is {actual[index]:.12g}, and the known answer is {expected[index]:.12g}."
                )
        return messages

    def _compute_fallback_scale(self, key: str, fit: Fit) -> float:
        """Return the scale for an expected value of 0. Coefficients, norms and lam must be exactly 0."""
        if key == "intercept":
            return np.nanmax(np.abs(self.y)) if self.y.dtype.kind == "f" else 1.0
        if key in ("loss", "objective"):
            return fit.canonical.loss_unit / 2 * fit.canonical.convex_problem.quadratic.y_norm**2
        return 0.0

    def __repr__(self) -> str:
        return "\n".join(filter(None, [self.title or self.name, self.description, repr(self.model)]))


@show_progress("Loading the problem", None)
def build_problem(document: Mapping[str, Any], path: Path) -> LoadedProblem:
    """Read the data and build the model. Relative paths in `document` start from the directory of `path`."""
    data_spec = document["data"]
    term_specs = document.get("terms", [])
    cross_validation_spec = document.get("cross_validation", {})

    model_options = dict(document.get("model", {}))
    adaptive_gamma = model_options.pop("adaptive_weights", None)
    if "loss" in model_options:
        model_options["loss"] = parse_loss(model_options["loss"])
    if "interactions" in model_options:
        model_options["interactions"] = [
            list(map(normalize_name, names)) for names in model_options["interactions"]
        ]
    loss, _ = resolve_loss(model_options.get("loss", LossScale.HALF_MEAN))
    if "exposure" in data_spec and not (loss.has_log_link or loss.is_binary):
        raise InputError(
            "An exposure needs a loss with a log link, such as --loss poisson "
            '(in a problem file: loss = "poisson"). For any other loss, use an offset.'
        )

    table = read_data_table(data_spec, path.parent)
    position_names = [value for value in iter_matrix_values(document, "positions") if isinstance(value, str)]
    frame, predictor_names = parse_columns(
        table, data_spec, position_names, cross_validation_spec.get("groups"), loss
    )
    has_edge_file = any(isinstance(edges, dict) for edges in iter_matrix_values(document, "edges"))
    if has_edge_file and not predictor_names and "labels" not in data_spec:
        reject_reordered_node_numbers(
            table, set(map(make_name_key, [*frame.columns, *data_spec.get("drop", ())]))
        )
    del table  # releases the cells before Model copies X
    X = pl.DataFrame([frame[name] for name in predictor_names]) if predictor_names else None

    options: dict[str, Any] = {
        role: make_readonly(frame[normalize_name(data_spec[role])].to_numpy())
        for role in COLUMN_ROLES
        if role in data_spec
    }
    y = options.pop("response")
    if "exposure" in options:
        options["offset"] = compute_offset(options)
        del options["exposure"]
    gap_mask = frame[normalize_name(data_spec["response"])].is_null().to_numpy()
    if gap_mask.any():
        options["sample_weight"] = make_readonly(np.where(gap_mask, 0.0, options.get("sample_weight", 1.0)))
    options |= model_options
    labels = None
    if "labels" in data_spec:
        if X is not None:
            raise InputError(
                "labels names the nodes of a signal. Add --signal (in a problem file: signal = true)."
            )
        labels = frame[normalize_name(data_spec["labels"])].to_list()
    factory = TermFactory(path.parent, frame, X, labels, options.get("interactions"))
    if document.get("constraints"):
        options["constraints"] = list(map(factory.build_constraint, document["constraints"]))
    model = Model(X, y, list(map(factory.build_term, term_specs)), **options)
    if adaptive_gamma is not None:
        model = model.with_adaptive_weights(adaptive_gamma)

    table_columns = {role: data_spec[role] for role in ("offset", "exposure", "labels") if role in data_spec}
    if position_names:
        table_columns["positions"] = position_names[0]
    file_names = filter(None, [data_spec.get("file"), *iter_matrix_values(document, "file")])
    return LoadedProblem(
        name=path.stem,
        title=normalize_name(document.get("title", "")),
        description=document.get("description", ""),
        source=data_spec.get("source", ""),
        model=model,
        data=frame,
        X=X,
        y=y,
        options=options,
        lam=tuple(spec.get("lam") for spec in term_specs),
        radius=tuple(spec.get("radius") for spec in term_specs),
        fraction=tuple(spec.get("fraction") for spec in term_specs),
        answer=document.get("answer"),
        cross_validation=cross_validation_spec,
        files=(path, *(resolve_file_path(name, path.parent) for name in file_names)),
        table_columns=table_columns,
    )
