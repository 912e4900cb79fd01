"""Predicting new rows from coefficients. A `Fit` and a loaded fit share this code, so they agree exactly."""

from dataclasses import dataclass
from typing import Literal

from l1forms.errors import InputError
from l1forms.modeling.canonicalize import validate_offset
from l1forms.modeling.data.alignment import collect_row_indexes, validate_alignment
from l1forms.modeling.data.coefficient_map import CoefficientMap
from l1forms.modeling.data.unseen_levels import UnseenPolicy, validate_unseen_policy
from l1forms.problem.losses import Loss
from l1forms.utils.progress import show_progress
from l1forms.utils.typing import Array, ArrayLike, TableLike

type PredictionScale = Literal["response", "link"]


@dataclass(frozen=True, eq=False)
class Predictor:
    """The map from new rows to inverse_link(intercept + X coef + offset), in the user's units."""

    columns: CoefficientMap
    coef: Array
    intercept: float
    loss: Loss  # for its inverse link
    has_offset: bool

    @show_progress("Predicting", None)
    def predict(
        self, X: TableLike, offset: ArrayLike | None, scale: PredictionScale, unseen: UnseenPolicy
    ) -> Array:
        """See `Fit.predict`."""
        if not isinstance(scale, str) or scale not in ("response", "link"):
            raise InputError(f"scale is {scale!r:.60}. Choose 'response' or 'link'.")
        unseen = validate_unseen_policy(unseen)
        if offset is None and self.has_offset:
            raise InputError(
                "The model has an offset, so new rows need one. Pass offset=, or offset=0 for none."
            )
        validate_alignment(collect_row_indexes(X=X, offset=offset))
        if X is None:
            raise InputError("X is None. Pass new rows or positions, or read fit.fitted.")
        positions = self.columns.axis.as_positions(X) if self.columns.axis else None
        if positions is not None:
            values = self.columns.evaluate_signal(self.coef, positions) + self.intercept
        else:
            values = self.columns.encode_rows(X, unseen) @ self.coef + self.intercept
        if offset is not None:
            values = values + validate_offset(offset, len(values))
        return values if scale == "link" else self.loss.apply_inverse_link(values)
