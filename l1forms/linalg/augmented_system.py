"""Least squares with stiff difference penalties, as a first-order augmented system.

The problem is to minimize  x'diag(d) x / 2 - r'x + sum over blocks of (D x - t)'diag(w)(D x - t) / 2.  Each D
is a product of factors, D = E_k diag(1/h_{k-1}) E_{k-1} ... diag(1/h_1) E_1, and is never formed. The
unknowns are the successive differences s_j, with s_0 = x, and their Lagrange multipliers u_j:

    d x + sum over blocks of E_1'u_1 = r
    E_j s_{j-1} = h_j s_j,    E_{j+1}'u_{j+1} = h_j u_j,    for 0 < j < k
    E_k s_{k-1} - u_k / w = t

This is the two-point boundary value problem of a Kalman smoother. A rounding error in one equation is summed
over the p points once, so it grows by p at most, where in the normal equations it grows by p^(2k). The
residual D x - t is read from u_k / w, without differencing x.

Partial pivoting is accurate if each equation is scaled by the size of its terms at the solution (Skeel). The
first LU uses estimated sizes. Weights over many powers of ten can defeat the estimate, and the system is then
scaled by the computed solution and factorized again.

The determinant is a constant times that of the Hessian H. If the data's weights are multiplied by 1 + z, the
derivative of log det at z = 0 is tr H⁻¹G, for G the data's Hessian. One LU at a tiny imaginary z gives it.

References: Björck, Numerical Methods for Least Squares Problems (1996), section 2.5.3; Skeel, Scaling for
numerical stability in Gaussian elimination (1979); Squire and Trapp, Using complex variables to estimate
derivatives of real functions (1998).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from l1forms.linalg.factorization import ReorderedBand
from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.cyclic import CyclicOperator
from l1forms.linalg.operators.difference import DifferenceOperator
from l1forms.linalg.operators.graph import ChainOperator
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array, Matrix

COMPLEX_STEP = 1e-30
MAX_BANDWIDTH = 40  # above it, a general sparse LU is faster than a banded one
MAX_REFINEMENT_STEPS = 8
MAX_FACTORIZATIONS = 10  # of one system, each with a new scaling
REFINEMENT_TOLERANCE = EPS**0.75  # relative change of each level
MAX_BACKWARD_ERROR = 16 * EPS  # of an equation, relative to its terms
NEGLIGIBLE_FRACTION = (
    1e-6  # of an unknown's least estimated magnitude, added to it where its terms are summed
)


class FactoredBlock(NamedTuple):
    """The factors E_j and the spacings h_j of weight * ||diag(row_scales) D x||²."""

    factors: Sequence[Matrix]
    spacings: Sequence[Array]
    row_scales: Array
    weight: float
    is_data: bool = False

    @property
    def weights(self) -> Array:
        """w of the module docstring."""
        return self.weight * self.row_scales**2


def factor_matrix(matrix: Matrix, weight: float = 1.0, is_data: bool = False) -> FactoredBlock:
    """Return the block weight * ||matrix x||², with each nonzero row scaled to a largest entry of 1."""
    rows = sp.csr_array(matrix, copy=True)
    row_scales = _compute_row_maxima(rows)
    rows.data /= np.repeat(row_scales, np.diff(rows.indptr))
    return FactoredBlock([rows], [], row_scales, weight, is_data)


def factor_operator(operator: Operator, weight: float) -> FactoredBlock:
    """Return the block weight * ||D x||², with a trend split into first differences."""
    if not isinstance(operator, DifferenceOperator | CyclicOperator):
        return factor_matrix(operator.matrix, weight)
    row_count, column_count = operator.shape
    if isinstance(operator, CyclicOperator):
        identity = sp.eye_array(column_count, format="csr")
        indices = np.arange(column_count)
        difference = identity[np.roll(indices, -1)] - identity
        factors = [difference[np.roll(indices, -operator.shift)], *[difference] * (operator.order - 1)]
    else:
        factors = [ChainOperator(column_count - level).matrix for level in range(operator.order)]
    return FactoredBlock(factors, operator.spacings, np.broadcast_to(operator.weights, row_count), weight)


class AugmentedSystem:
    """The equations of the module docstring, for the data weights d = `diagonal`.

    `reference_weight` is the typical curvature that the data give one coefficient, and only guides the
    pivoting. `regularization` is added to d without counting as data. The vector of unknowns holds x, and
    then u_1, s_1, u_2, ..., u_k for each block. A singular system raises `LinAlgError`.
    """

    def __init__(
        self,
        diagonal: Array,
        blocks: Sequence[FactoredBlock],
        reference_weight: float,
        regularization: Array | float = 0.0,
    ) -> None:
        self.blocks = blocks
        self.levels = [slice(0, len(diagonal))]  # of x, and of each u_j and s_j
        self.dual_slices: list[slice] = []  # of each block's u_k
        couplings = []
        for block in blocks:
            state = self.levels[0]
            for level, factor in enumerate(block.factors):
                dual = self._append_level(factor.shape[0])
                couplings.append((sp.coo_array(factor), dual.start, state.start))
                if level < len(block.spacings):
                    state = self._append_level(factor.shape[0])
                    couplings.append(
                        (sp.diags_array(-block.spacings[level]).tocoo(), dual.start, state.start)
                    )
            self.dual_slices.append(dual)
        self.size = self.levels[-1].stop
        full_diagonal = np.zeros(self.size)
        full_diagonal[self.levels[0]] = diagonal + regularization
        self._diagonal_derivative = np.zeros(self.size)
        self._diagonal_derivative[self.levels[0]] = diagonal
        for block, dual in zip(blocks, self.dual_slices):
            full_diagonal[dual] = -1 / block.weights
            self._diagonal_derivative[dual] = block.is_data / block.weights
        self.matrix = _assemble_symmetric(couplings, full_diagonal)
        self._abs_matrix = abs(self.matrix)
        self._min_magnitudes = self._estimate_magnitudes(reference_weight, np.min)
        self._equilibrate_matrix(self._estimate_magnitudes(reference_weight, compute_geometric_mean))

    def _equilibrate_matrix(self, magnitudes: Array) -> None:
        """Scale each unknown by its magnitude, and each equation by its largest term."""
        self._column_scales = _round_to_power_of_two(magnitudes)
        scaled = self.matrix @ sp.diags_array(self._column_scales)
        self._row_scales = 1 / _round_to_power_of_two(_compute_row_maxima(scaled))
        self._scaled_matrix = sp.diags_array(self._row_scales) @ scaled
        self._solve_scaled: Callable[[Array], Array] | None = None

    def _equilibrate_by_solution(self, unknowns: Array) -> None:
        """The scale of x is its median, because the largest entries of an inaccurate x are arbitrary."""
        x_scale = float(np.median(np.abs(unknowns[self.levels[0]])))
        self._equilibrate_matrix(self.bound_magnitudes(unknowns, x_scale))

    def _append_level(self, length: int) -> slice:
        start = self.levels[-1].stop
        self.levels.append(slice(start, start + length))
        return self.levels[-1]

    def _estimate_magnitudes(self, reference_weight: float, select_weight: Callable[[Array], float]) -> Array:
        """Return each unknown's magnitude for x near 1. Each difference divides it by the bandwidth."""
        column_count = self.levels[0].stop
        magnitudes = [1.0]
        for block in self.blocks:
            mean_spacings = [float(spacing.mean()) for spacing in block.spacings]
            weight = select_weight(block.weights) / np.prod(mean_spacings) ** 2
            bandwidth = max((weight / reference_weight) ** (0.5 / len(block.factors)), 1.0)
            if block.spacings:
                bandwidth = min(bandwidth, column_count)
            dual_magnitude = min(weight, reference_weight * bandwidth)
            state_magnitude = 1.0
            magnitudes.append(dual_magnitude)
            for spacing in mean_spacings:
                state_magnitude /= bandwidth * spacing
                magnitudes += [state_magnitude, dual_magnitude / state_magnitude]
        return np.repeat(magnitudes, [level.stop - level.start for level in self.levels])

    def bound_magnitudes(self, unknowns: Array, x_scale: float) -> Array:
        """Return |`unknowns`|, plus amounts that are negligible even for the row of least weight.

        The addition allows for the rounding error of an unknown whose exact value is 0.
        """
        return np.abs(unknowns) + NEGLIGIBLE_FRACTION * x_scale * self._min_magnitudes

    def build_rhs(self, linear_term: Array | float, targets: dict[int, Array]) -> Array:
        """Return the right-hand side for r = `linear_term` and the targets t, keyed by block index."""
        rhs = np.zeros(self.size)
        rhs[self.levels[0]] = linear_term
        for block_index, target in targets.items():
            rhs[self.dual_slices[block_index]] = target
        return rhs

    def solve(self, rhs: Array) -> Array:
        """Return all the unknowns, with a small backward error in each equation if a scaling attains it."""
        for _ in range(MAX_FACTORIZATIONS):
            unknowns = self._solve_with_refinement(rhs)
            magnitudes = self.bound_magnitudes(unknowns, np.abs(unknowns[self.levels[0]]).max())
            allowances = MAX_BACKWARD_ERROR * (self._abs_matrix @ magnitudes + np.abs(rhs))
            if not (np.abs(rhs - self.matrix @ unknowns) > allowances).any():
                break
            self._equilibrate_by_solution(unknowns)
        return unknowns

    def _solve_with_refinement(self, rhs: Array) -> Array:
        """Refine the solution until the corrections stop shrinking."""
        self._solve_scaled = self._solve_scaled or _factorize_lu(self._scaled_matrix)[0]
        scaled_rhs = self._row_scales * rhs
        solution = self._solve_scaled(scaled_rhs)
        starts = [level.start for level in self.levels if level.stop > level.start]
        previous_change = np.inf
        for _ in range(MAX_REFINEMENT_STEPS):
            correction = self._solve_scaled(scaled_rhs - self._scaled_matrix @ solution)
            solution += correction
            solution_norms = np.maximum.reduceat(np.abs(solution), starts)
            correction_norms = np.maximum.reduceat(np.abs(correction), starts)
            change = (correction_norms / np.where(solution_norms > 0, solution_norms, 1.0)).max()
            if not REFINEMENT_TOLERANCE < change < previous_change / 2:
                break
            previous_change = change
        return self._column_scales * solution

    def get_residual(self, unknowns: Array, block_index: int) -> Array:
        """Return sqrt(w) (D x - t) for one block."""
        block = self.blocks[block_index]
        return unknowns[self.dual_slices[block_index]] / (np.sqrt(block.weight) * block.row_scales)

    def compute_trace(self) -> float:
        """Return tr H⁻¹G, the trace of the smoother."""
        # The pivots get no iterative refinement, so scale by the solution for a random response.
        response = np.random.default_rng(0).standard_normal(self.size)
        self._equilibrate_by_solution(self.solve(self._diagonal_derivative * response))
        derivative = self._row_scales * self._diagonal_derivative * self._column_scales
        _, get_pivots = _factorize_lu(self._scaled_matrix + sp.diags_array(1j * COMPLEX_STEP * derivative))
        data_row_count = sum(len(block.weights) for block in self.blocks if block.is_data)
        return sum_log_derivatives(get_pivots()) + data_row_count


def sum_log_derivatives(pivots: Array) -> float:
    """Return the derivative of log det, from the pivots of a matrix perturbed by `COMPLEX_STEP` i."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float((pivots.imag / pivots.real).sum() / COMPLEX_STEP)


def compute_geometric_mean(values: Array) -> float:
    """Return the geometric mean of the positive `values`, or 1 if there are none."""
    positive_values = values[values > 0]
    return float(np.exp(np.log(positive_values).mean())) if len(positive_values) else 1.0


def _round_to_power_of_two(values: Array) -> Array:
    """Scaling by powers of two keeps the elimination of entries ±1 exact."""
    return np.ldexp(0.5, np.frexp(values)[1])


def _compute_row_maxima(matrix: Matrix) -> Array:
    """Return the largest absolute entry of each row of a CSR array, or 1 for a zero row."""
    maxima = np.zeros(matrix.shape[0])
    nonempty = np.diff(matrix.indptr) > 0
    maxima[nonempty] = np.maximum.reduceat(np.abs(matrix.data), matrix.indptr[:-1][nonempty])
    return np.where(maxima > 0, maxima, 1.0)


def _assemble_symmetric(couplings: Sequence[tuple[Matrix, int, int]], diagonal: Array) -> Matrix:
    """Return diag(diagonal) + B + B', where B holds each COO array at its row and column offset."""
    rows = np.concatenate([entries.row + offset for entries, offset, _ in couplings])
    columns = np.concatenate([entries.col + offset for entries, _, offset in couplings])
    values = np.concatenate([entries.data for entries, _, _ in couplings])
    half = sp.csr_array((values, (rows, columns)), shape=(len(diagonal), len(diagonal)))
    return half + half.T + sp.diags_array(diagonal)


def _factorize_lu(matrix: Matrix) -> tuple[Callable[[Array], Array], Callable[[], Array]]:
    """Return the solver and a getter of the pivots of an LU with partial pivoting, banded if possible."""
    band = ReorderedBand(matrix)
    if band.bandwidth > MAX_BANDWIDTH:
        try:
            lu = splu(sp.csc_array(matrix))
        except RuntimeError as error:
            raise np.linalg.LinAlgError("The augmented system is singular.") from error
        return lu.solve, lambda: lu.U.diagonal()
    factorization = band.factorize()
    if factorization.lu.is_singular:
        raise np.linalg.LinAlgError("The augmented system is singular.")
    return factorization.solve, lambda: factorization.lu.pivots
