"""The base class of results: JSON export, and display as text and as HTML."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from l1forms.errors import InputError
from l1forms.utils.progress import show_progress
from l1forms.utils.table import Table, format_cell, render_html, to_jsonable


class Report(ABC):
    """A result that prints, displays in a notebook, and converts to JSON.

    A subclass lists its JSON keys in `_exported_attributes` and implements `_build_sections`. For keys that
    are not attributes, it extends `_collect_json_fields`. A dataclass needs `repr=False`.
    """

    _exported_attributes: ClassVar[tuple[str, ...]] = ()
    _optional_attributes: ClassVar[tuple[str, ...]] = ()  # exported as None if they raise InputError

    @abstractmethod
    def _build_sections(self) -> Sequence[str | Table]:
        """Return the lines and tables to display, in order. Empty sections are omitted."""

    def _get_attributes(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self._get_attribute(name) for name in names}

    def _get_attribute(self, name: str) -> Any:
        try:
            return getattr(self, name)
        except InputError:
            if name in self._optional_attributes:
                return None
            raise

    def _collect_json_fields(self) -> dict[str, Any]:
        """Return the unconverted values for `to_dict`, which may include arrays, tables and reports."""
        return self._get_attributes(self._exported_attributes)

    @show_progress("Exporting the result", None)
    def to_dict(self) -> dict[str, Any]:
        """Return the result as a dict that strict JSON can represent.

        Returns
        -------
        dict
            The attributes by name. Arrays become lists, and infinite or NaN values become None.

        Examples
        --------
        >>> fit = lf.Model(np.eye(2), [3.0, 1.0], lf.L1(), intercept=False).solve(radius=1.0)
        >>> fit.to_dict()["radius"]
        1.0
        """
        return _convert_fields(self._collect_json_fields())

    def __repr__(self) -> str:
        lines = [
            f"\n{section!r}\n" if isinstance(section, Table) else format_cell(section)
            for section in self._build_sections()
            if len(section)
        ]
        return "\n".join(lines).replace("\n\n\n", "\n\n").strip("\n")

    def _repr_html_(self) -> str:
        elements = [
            section._repr_html_() if isinstance(section, Table) else f"<p>{render_html(section)}</p>"
            for section in self._build_sections()
            if len(section)
        ]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(elements)}</div>'


def _convert_fields(value: Any) -> Any:
    """Apply `to_jsonable`, and expand each `Report` nested in dicts, lists and tuples."""
    if isinstance(value, Report):
        return value.to_dict()
    if isinstance(value, dict):
        return {str(key): _convert_fields(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_fields(entry) for entry in value]
    return to_jsonable(value)
