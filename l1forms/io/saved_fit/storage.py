"""Writing a fit to a JSON file, and reading it back. The file contains no training rows and no code."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pydantic import ValidationError

from l1forms.errors import InputError
from l1forms.io.saved_fit.conversion import build_predictor, build_record
from l1forms.io.saved_fit.schema import FORMAT_NAME, FORMAT_VERSION, FitRecord, LossRecord, TermRecord
from l1forms.modeling.data.unseen_levels import UnseenPolicy
from l1forms.modeling.fit import Fit
from l1forms.modeling.prediction import PredictionScale, Predictor
from l1forms.modeling.summary import format_coefficients
from l1forms.utils import limits
from l1forms.utils.filesystem import read_text, write_atomically
from l1forms.utils.hints import validate_type
from l1forms.utils.progress import show_progress
from l1forms.utils.report import Report
from l1forms.utils.typing import Array, ArrayLike, TableLike

_SOURCE_HINT = "Give a file from fit.save, or from --save of l1forms solve or cv."


@dataclass(frozen=True, eq=False, repr=False)
class SavedFit(Report):
    """A fit that `load_fit` has read. It predicts, but has no training data, and so no `fitted` or `df`.

    `lam`, `radius` and `norm` require a model with one term. With several, read them from `terms[k]`.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     lf.lasso(None, [4, 2], loss="rss").solve(radius=1).save(f"{directory}/fit.json")
    ...     saved = lf.load_fit(f"{directory}/fit.json")
    >>> saved.coef.round(6), round(saved.lam, 6), saved.certificate.ok
    (array([1., 0.]), 6.0, True)
    """

    record: FitRecord
    predictor: Predictor

    @property
    def coef(self) -> Array:
        """The coefficients b, in the units of X and the order of `names`."""
        return self.predictor.coef

    @property
    def intercept(self) -> float:
        """The intercept, or 0 if the model has none."""
        return self.predictor.intercept

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each coefficient."""
        return tuple(self.record.names or self.predictor.columns.names)

    @property
    def loss(self) -> float:
        """The value of the loss on the training data."""
        return _restore_infinity(self.record.loss.value)

    @property
    def loss_description(self) -> LossRecord:
        """The `name`, `formula`, `link` and `parameters` of the loss, and the `classes` of a binary y."""
        return self.record.loss

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The two labels of a logistic y, or None if y was numeric. `predict` is the second's probability."""
        classes = self.record.loss.classes
        return None if classes is None else tuple(classes)

    @property
    def terms(self) -> tuple[TermRecord, ...]:
        """The `formula`, `is_constrained`, `lam`, `radius` and `norm` of each term. Infinity is None."""
        return tuple(self.record.terms)

    @property
    def certificate(self) -> SimpleNamespace:
        """The certificate as it was saved, with `ok`, `exact` and `residual`. It is not checked again."""
        return SimpleNamespace(self.record.certificate)

    def _get_term_value(self, name: str) -> float:
        if len(self.terms) != 1:
            raise InputError(
                f"{name} needs exactly one term, and the model has {len(self.terms)}. Read terms[k].{name}."
            )
        return _restore_infinity(getattr(self.terms[0], name))

    @property
    def lam(self) -> float:
        """The lam of a penalized term, or the minimum Lagrange multiplier of a constrained one."""
        return self._get_term_value("lam")

    @property
    def radius(self) -> float:
        """The radius of a constrained term, or the `norm` of a penalized one."""
        return self._get_term_value("radius")

    @property
    def norm(self) -> float:
        """The value P(b) of the term at the solution."""
        return self._get_term_value("norm")

    def predict(
        self,
        X: TableLike,
        offset: ArrayLike | None = None,
        *,
        scale: PredictionScale = "response",
        unseen: UnseenPolicy = "error",
    ) -> Array:
        """Predict new rows, bit for bit as the fit did before it was saved.

        Parameters
        ----------
        X, offset, scale, unseen
            As in `Fit.predict`.

        Returns
        -------
        ndarray
            One value per row.

        Examples
        --------
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     lf.ols([[0], [1], [2]], [1, 3, 5]).solve().save(f"{directory}/fit.json")
        ...     lf.load_fit(f"{directory}/fit.json").predict([[10]]).round(6)
        array([21.])
        """
        return self.predictor.predict(X, offset, scale, unseen)

    def _collect_json_fields(self) -> dict[str, Any]:
        return self.record.model_dump()

    def _build_sections(self) -> list[str]:
        lines = [f"A saved fit of the loss {self.record.loss.formula}"]
        for term in self.terms:
            lam = _restore_infinity(term.lam)
            lines.append(f"{term.formula}: lam = {lam:.6g}, radius = {_restore_infinity(term.radius):.6g}")
        return lines + format_coefficients(self.coef, self.intercept or None, self.predictor.columns)


def _restore_infinity(value: float | None) -> float:
    return inf if value is None else value


def _to_path(path: str | os.PathLike[str]) -> Path:
    validate_type("path", path, str | os.PathLike, 'the path of a file, such as "fit.json"')
    return Path(os.path.expanduser(path))


@show_progress("Saving the fit", None)
def save_fit(fit: Fit, path: str | os.PathLike[str], table_columns: Mapping[str, str] | None = None) -> None:
    """Write `fit` atomically. `table_columns` names the columns that `l1forms predict` reads, by role."""
    document = build_record(fit, table_columns or {}).model_dump(exclude_defaults=True)
    entries = [
        f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in document.items()
    ]
    with write_atomically(_to_path(path)) as temporary_path:
        temporary_path.write_text("{\n" + ",\n".join(entries) + "\n}\n", "utf-8")


@show_progress("Loading the fit", None)
def load_fit(path: str | os.PathLike[str]) -> SavedFit:
    """Load a fit that `Fit.save` or the option --save wrote. Loading runs no code from the file.

    Parameters
    ----------
    path : str or path-like
        The JSON file.

    Returns
    -------
    SavedFit
        The coefficients, their names, lam, radius and certificate, with `predict`.

    Raises
    ------
    InputError
        If the file is missing, is not a saved fit, or has a version that this release does not read.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     lf.ols({"x": [0, 1, 2]}, [1, 3, 5]).solve().save(f"{directory}/fit.json")
    ...     lf.load_fit(f"{directory}/fit.json").names
    ('x',)
    """
    path = _to_path(path)
    text = read_text(
        path, limits.SAVED_FIT_BYTES, hint=", or check that it is a fit in JSON and not a pickle"
    )
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. {_SOURCE_HINT}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise InputError(f'{path} is not a saved fit: it lacks "format": "{FORMAT_NAME}". {_SOURCE_HINT}')
    if document.get("version") != FORMAT_VERSION:
        raise InputError(
            f"{path}: version is {document.get('version')!r:.60}, but this release of l1forms reads version "
            f"{FORMAT_VERSION}. Upgrade l1forms."
        )
    try:
        record = FitRecord.model_validate(document)
        return SavedFit(record, build_predictor(record))
    except ValidationError as error:
        details = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, details["loc"])), details["msg"]]))
    except ValueError as error:
        cause = str(error).rstrip(".")
    raise InputError(f"{path} is not a valid saved fit: {cause}. Save the fit again.")
