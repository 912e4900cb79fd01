"""The differentiable losses other than the squared one: four exponential families, and Huber's loss.

With eta = offset + b0 + X b and r = y - eta:

    logistic    log(1 + exp(eta)) - y eta                                      mean 1 / (1 + exp(-eta))
    Poisson     exp(eta) - y eta                                               mean exp(eta)
    gamma       y exp(-eta) + eta                                              mean exp(eta)
    Tweedie     y exp((1 - p) eta) / (p - 1) + exp((2 - p) eta) / (2 - p)      mean exp(eta)
    Huber       r² / 2 for |r| <= delta, and delta (|r| - delta / 2) beyond    mean eta

Each family subtracts its infimum over eta, the saturated value, so that l is half the unit deviance.
A value that exceeds the range of float64 is inf, without a warning.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from l1forms.errors import InputError
from l1forms.problem.losses import Loss
from l1forms.utils.typing import Array, ArrayLike
from l1forms.utils.validation import format_value, validate_nonnegative, validate_vector


class SmoothLoss(Loss):
    """A loss with a continuous first derivative, which the proximal Newton method can minimize.

    Attributes
    ----------
    trusted_step
        A change of eta within which the second derivative varies by at most a factor of e.
    damping_decay
        The factor by which a successful Newton step reduces the fraction of the safe curvatures in the next.
    final_damping
        The largest such fraction in a model that is solved exactly.
    """

    trusted_step: ClassVar[float] = 1.0
    damping_decay: ClassVar[float] = 0.01
    final_damping: ClassVar[float] = 0.0

    def compute_divergences(self, y: Array, eta: Array, change: Array) -> Array:
        """Return l(eta + change) - l(eta) - l'(eta) change, the Bregman divergence of each row."""
        slopes, _ = self.compute_derivatives(y, eta)
        return self.compute_values(y, eta + change) - self.compute_values(y, eta) - slopes * change

    def compute_safe_curvatures(self, y: Array, eta: Array, slopes: Array) -> Array:
        """Return w times curvatures with which a Newton step cannot overshoot far. `slopes` is w l'."""
        return np.abs(slopes)

    @abstractmethod
    def apply_link(self, mean: Array) -> Array:
        """Return the linear predictor of the predicted response `mean`. It is infinite at a boundary."""

    @abstractmethod
    def compute_recession_signs(self, y: Array) -> Array:
        """Return, for each row, the sign s for which l decreases as s eta grows without bound, or 0."""


class ExponentialFamily(SmoothLoss):
    """Half the unit deviance of a generalized linear model. It is strictly convex in eta."""

    name: ClassVar[str]
    domain: ClassVar[str]  # the valid responses, as an error message states them
    has_likelihood = True

    def __repr__(self) -> str:
        return repr(self.name)  # messages show the argument that the user would pass

    @abstractmethod
    def is_in_domain(self, y: Array) -> Array:
        """Return the mask of the valid responses."""

    @abstractmethod
    def build_row_expression(self, y: Array, eta: Any) -> Any:
        """Return l(y, eta) plus any function of y alone, as a CVXPY vector."""

    def build_expression(self, y: Array, eta: Any, weights: Array | None, scale: float) -> Any:
        import cvxpy as cp

        if weights is not None and not weights.all():  # the cone of a row without weight still restricts eta
            rows = np.flatnonzero(weights)
            y, eta, weights = y[rows], eta[rows], weights[rows]
        zeros = np.zeros(len(y))
        constants = self.compute_values(y, zeros) - self.build_row_expression(y, cp.Constant(zeros)).value
        row_losses = self.build_row_expression(y, eta)
        total = cp.sum(row_losses) if weights is None else weights @ row_losses
        return scale * total + scale * (constants.sum() if weights is None else weights @ constants)

    def validate_response(self, y: ArrayLike) -> Array:
        values = validate_vector("y", y)
        is_valid = self.is_in_domain(values)
        if not is_valid.all():
            row = np.argmin(is_valid)
            raise InputError(
                f"y[{row}] is {values[row]:g}, but loss={self!r} requires {self.domain}. "
                "Correct or drop that row, or choose another loss."
            )
        return values


@dataclass(frozen=True, repr=False)
class LogisticLoss(ExponentialFamily):
    """The binomial family with the logit link. `classes` holds the labels that y = 0 and y = 1 encode."""

    classes: tuple[Any, Any] | None = None

    name = "logistic"
    formula = "logistic deviance/(2n)"
    domain = "values in [0, 1], booleans, or exactly two labels"
    has_unit_dispersion = True
    is_binary = True

    def encode_response(self, y: Any) -> tuple[Loss, Any]:
        """Encode booleans, or two labels that are not both in [0, 1]. The label that sorts last is 1."""
        try:
            values = np.asarray(y)
        except ValueError:  # ragged rows, which the conversion to numbers reports
            return self, y
        if values.ndim == 0 or np.ma.is_masked(y) or values.dtype.kind not in "biufOUST":
            return self, y
        if values.dtype.kind == "b":
            return LogisticLoss((False, True)), values.astype(float)
        if values.dtype.kind in "iuf" and not ((values < 0) | (values > 1)).any():
            return self, y
        is_missing = _find_missing_labels(values)
        labels = set(values[~is_missing].tolist())
        is_numeric = all(isinstance(label, int | float | np.number) for label in labels)
        if is_numeric and (len(labels) != 2 or all(0 <= label <= 1 for label in labels)):
            if values.dtype.kind == "O":
                y = np.where(is_missing, np.nan, values)
            has_booleans = any(isinstance(label, bool) for label in labels)
            return LogisticLoss((False, True)) if has_booleans else self, y
        classes = _sort_labels(labels, values, is_missing)
        encoded = np.full(values.shape, np.nan)
        encoded[~is_missing] = values[~is_missing] == classes[1]
        return LogisticLoss(classes), encoded

    def is_in_domain(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def compute_values(self, y: Array, eta: Array) -> Array:
        values = np.log1p(np.exp(-np.abs(eta))) + ((eta > 0) - y) * eta
        if ((y > 0) & (y < 1)).any():
            values += y * _compute_log_or_zero(y) + (1 - y) * _compute_log_or_zero(1 - y)
        return np.maximum(values, 0.0)

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        odds = np.exp(-np.abs(eta))  # of the less probable class, so that neither tail cancels
        larger = 1 / (1 + odds)
        smaller = odds * larger
        likely_class = np.copysign(0.5, eta) + 0.5
        return (likely_class - y) - np.copysign(smaller, eta), smaller * larger

    def compute_divergences(self, y: Array, eta: Array, change: Array) -> Array:
        """Use the less probable class, so that neither tail cancels."""
        probability = 1 / (1 + _compute_exp(np.abs(eta)))
        change = change * np.copysign(1.0, -eta)
        return np.log1p(probability * np.expm1(change)) - probability * change

    def build_row_expression(self, y: Array, eta: Any) -> Any:
        import cvxpy as cp

        return cp.logistic(eta) - cp.multiply(y, eta)

    def apply_inverse_link(self, eta: Array) -> Array:
        return 1 / (1 + _compute_exp(-eta))

    def apply_link(self, mean: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(mean) - np.log1p(-mean)

    def compute_recession_signs(self, y: Array) -> Array:
        return (y == 1).astype(np.int8) - (y == 0)


class LogLinkFamily(ExponentialFamily):
    """A family with mean exp(eta), for a response that is not negative."""

    domain = "y >= 0"
    has_log_link = True

    def is_in_domain(self, y: Array) -> Array:
        return y >= 0

    def apply_inverse_link(self, eta: Array) -> Array:
        return _compute_exp(eta)

    def apply_link(self, mean: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(mean)

    def compute_recession_signs(self, y: Array) -> Array:
        return -(y == 0).astype(np.int8)


@dataclass(frozen=True, repr=False)
class PoissonLoss(LogLinkFamily):
    """The Poisson family, for counts and rates."""

    name = "poisson"
    formula = "Poisson deviance/(2n)"
    has_unit_dispersion = True

    def compute_values(self, y: Array, eta: Array) -> Array:
        log_ratio = eta - _compute_log_or_zero(y)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.where(y > 0, y * (np.expm1(log_ratio) - log_ratio), np.exp(eta))

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        mean = _compute_exp(eta)
        return mean - y, mean

    def compute_divergences(self, y: Array, eta: Array, change: Array) -> Array:
        return np.exp(eta + change) - np.exp(eta) * (1 + change)

    def build_row_expression(self, y: Array, eta: Any) -> Any:
        import cvxpy as cp

        return cp.exp(eta) - cp.multiply(y, eta)


@dataclass(frozen=True, repr=False)
class GammaLoss(LogLinkFamily):
    """The gamma family, for positive amounts."""

    name = "gamma"
    formula = "gamma deviance/(2n)"
    domain = "y > 0 (Tweedie(power) accepts zeros)"

    def is_in_domain(self, y: Array) -> Array:
        return y > 0

    def compute_values(self, y: Array, eta: Array) -> Array:
        log_ratio = np.log(y) - eta
        with np.errstate(over="ignore"):
            return np.expm1(log_ratio) - log_ratio

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        with np.errstate(over="ignore"):
            ratio = y * np.exp(-eta)
        return 1 - ratio, ratio

    def build_row_expression(self, y: Array, eta: Any) -> Any:
        import cvxpy as cp

        return cp.exp(np.log(y) - eta) + eta


@dataclass(frozen=True)
class Tweedie(LogLinkFamily):
    """The compound Poisson-gamma loss with the log link, for amounts that may be exactly zero.

    The loss is the mean of y exp((1 - p) eta) / (p - 1) + exp((2 - p) eta) / (2 - p), less its saturated
    value, which is half the mean deviance.

    Parameters
    ----------
    power : float
        The p in variance = dispersion * mean**p. Must satisfy 1 < p < 2.

    Examples
    --------
    >>> lf.Tweedie(1.5)
    Tweedie(power=1.5)
    """

    power: float

    name = "tweedie"

    def __post_init__(self) -> None:
        power = validate_nonnegative("power", self.power)
        if not 1 < power < 2:
            raise InputError(
                f"power is {power:g}, but Tweedie requires 1 < power < 2. "
                'For 1 use loss="poisson", for 2 loss="gamma", and for 0 the squared loss.'
            )
        object.__setattr__(self, "power", power)

    @property
    def formula(self) -> str:  # type: ignore[override]
        """The loss as a summary prints it."""
        return f"Tweedie({self.power:g}) deviance/(2n)"

    def compute_values(self, y: Array, eta: Array) -> Array:
        lower, upper = self.power - 1, 2 - self.power
        log_ratio = eta - _compute_log_or_zero(y)
        with np.errstate(over="ignore", invalid="ignore"):
            relative = np.expm1(-lower * log_ratio) / lower + np.expm1(upper * log_ratio) / upper
            return np.where(y > 0, y**upper * np.maximum(relative, 0.0), np.exp(upper * eta) / upper)

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        lower, upper = self.power - 1, 2 - self.power
        with np.errstate(over="ignore"):
            decreasing = y * np.exp(-lower * eta * (y > 0))
            increasing = np.exp(upper * eta)
        return increasing - decreasing, upper * increasing + lower * decreasing

    def build_row_expression(self, y: Array, eta: Any) -> Any:
        import cvxpy as cp

        lower, upper = self.power - 1, 2 - self.power
        decreasing = cp.multiply(y, cp.exp(-lower * (eta if y.all() else cp.multiply(np.sign(y), eta))))
        return decreasing / lower + cp.exp(upper * eta) / upper


@dataclass(frozen=True)
class Huber(SmoothLoss):
    """Huber's loss, which limits the influence of outliers in y.

    The loss is the mean of r² / 2 for |r| <= delta, and of delta (|r| - delta / 2) beyond, for residuals r.

    Parameters
    ----------
    delta : float
        The residual at which the loss becomes linear, in the units of y. Must be > 0.

    Examples
    --------
    >>> lf.Huber(2)
    Huber(delta=2.0)
    """

    delta: float

    name = "huber"
    trusted_step = 0.0
    damping_decay = 0.1
    final_damping = 1e-6  # with less, a direction that moves only outliers would be too ill-conditioned

    def __post_init__(self) -> None:
        delta = validate_nonnegative("delta", self.delta)
        if delta == 0:
            raise InputError("delta is 0. Give a number > 0. For the absolute loss use Quantile(0.5).")
        object.__setattr__(self, "delta", delta)

    @property
    def formula(self) -> str:  # type: ignore[override]
        """The loss as a summary prints it."""
        return f"mean Huber({self.delta:g}) loss"

    def compute_values(self, y: Array, eta: Array) -> Array:
        residuals = eta - y
        clipped = residuals.clip(-self.delta, self.delta)
        return clipped * (residuals - clipped / 2)

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        residuals = eta - y
        return residuals.clip(-self.delta, self.delta), (np.abs(residuals) <= self.delta).astype(float)

    def compute_divergences(self, y: Array, eta: Array, change: Array) -> Array:
        """Use a product of two differences, which is exactly 0 for a row that stays an outlier."""
        residuals = eta - y
        old_slopes = residuals.clip(-self.delta, self.delta)
        residuals += change
        new_slopes = residuals.clip(-self.delta, self.delta)
        return (new_slopes - old_slopes) * (residuals - (old_slopes + new_slopes) / 2)

    def compute_safe_curvatures(self, y: Array, eta: Array, slopes: Array) -> Array:
        """Give each outlier its weight in iteratively reweighted least squares, which majorizes the loss."""
        return np.abs(slopes) / np.maximum(np.abs(eta - y), self.delta)

    def build_expression(self, y: Array, eta: Any, weights: Array | None, scale: float) -> Any:
        import cvxpy as cp

        row_losses = cp.huber(y - eta, self.delta)  # twice l
        return scale / 2 * (cp.sum(row_losses) if weights is None else weights @ row_losses)

    def apply_inverse_link(self, eta: Array) -> Array:
        return eta

    def apply_link(self, mean: Array) -> Array:
        return mean

    def compute_recession_signs(self, y: Array) -> Array:
        return np.zeros(len(y), np.int8)

    def validate_response(self, y: ArrayLike) -> Array:
        return validate_vector("y", y)


NAMED_LOSSES: dict[str, Loss] = {loss.name: loss for loss in (LogisticLoss(), PoissonLoss(), GammaLoss())}


def _compute_exp(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.exp(values)


def _compute_log_or_zero(values: Array) -> Array:
    """Return the logarithm of each positive entry, and 0 for a zero."""
    return np.log(values + (values == 0))


def _find_missing_labels(values: Array) -> Array:
    """Return the mask of the entries that are None, NaN, or pandas.NA, whose comparisons are not boolean."""
    if values.dtype.kind != "O":
        return values != values
    return np.array([_is_missing_label(label) for label in values.flat], bool).reshape(values.shape)


def _is_missing_label(label: Any) -> bool:
    is_equal = label == label
    return label is None or not (isinstance(is_equal, bool | np.bool_) and is_equal)


def _sort_labels(labels: set[Any], values: Array, is_missing: Array) -> tuple[Any, Any]:
    """Return the two `labels` in ascending order. Raise InputError if there are more or fewer."""
    if len(labels) > 2:
        seen = set()
        for row in np.flatnonzero(~is_missing):
            seen.add(values.flat[row])
            if len(seen) > 2:
                raise InputError(
                    f"y[{row}] is {format_value(values.item(row))}, a third label, but loss='logistic' "
                    "requires exactly two. Pass booleans, such as y == label."
                )
    if len(labels) < 2:
        raise InputError(
            f"y has only the label {format_value(*labels)}, but loss='logistic' requires two. "
            "Pass rows of both classes, or booleans."
        )
    try:
        negative, positive = sorted(labels)
    except TypeError:
        negative, positive = sorted(labels, key=str)
    return negative, positive
