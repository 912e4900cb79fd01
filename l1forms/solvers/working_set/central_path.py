"""A primal-dual interior-point method in the space of the rows, for a fit that nearly interpolates y.

There the blocks of the support are nearly dependent, and an active-set method exchanges them one at a time.
This method takes about 20 factorizations of an n x n matrix at any lam, and its result is a warm start.

Let A be the whitened X with each block divided by its weight, and z = A'r. The KKT conditions of
RSS/2 + lam sum_g ||v_g|| are

    r + A v = y,    x_g = (t_g, v_g) and s_g = (lam, -z_g) are in the second-order cone,    x_g's_g = 0.

With a radius, lam is an unknown and sum t = radius. The Newton equations dx + W² ds = u, for the
Nesterov-Todd scaling W with W² s = x, reduce to a system in dr with the matrix I + A (W²)_vv A'.

Reference: Vandenberghe (2010), "The CVXOPT linear and quadratic cone program solvers".
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import blas

from l1forms.linalg.basis import RayBasis
from l1forms.linalg.factorization import (
    FACTORIZATION_SPEEDUP,
    MAX_SPARSE_PRODUCT_DENSITY,
    Cholesky,
    factorize_cholesky,
    replace_zeros,
)
from l1forms.linalg.operator import scatter_values
from l1forms.problem.design import DesignMatrix
from l1forms.problem.least_squares import QuadraticModel
from l1forms.solvers.working_set.step_kernels import add_outer_products
from l1forms.utils.arrays import to_dense
from l1forms.utils.typing import Array, Matrix

MAX_ITERATIONS = 60
EXPECTED_ITERATIONS = 20
GAP_TOLERANCE = 1e-9  # relative to the penalty
STEP_FRACTION = 0.99  # of the distance to the boundary of the cones
MIN_STEP_LENGTH = 1e-3
DIAGONAL_SHIFT = 1e-14  # relative
WORK_PER_MATRIX_ENTRY = 20  # of X and of the n x n matrix, for scaling and centering
ITERATION_OVERHEAD = 5e6


class _ConeVector(NamedTuple):
    heads: Array  # one entry for each block
    tails: Array  # one entry for each column

    def add_scaled(self, factor: float, other: _ConeVector) -> _ConeVector:
        return _ConeVector(self.heads + factor * other.heads, self.tails + factor * other.tails)


class _Cones:
    """The Jordan algebra of one second-order cone for each block."""

    def __init__(self, starts: Array) -> None:
        self.starts = starts
        self.sizes = np.diff(starts)
        self.has_groups = len(self.sizes) < starts[-1]

    def sum_blocks(self, values: Array) -> Array:
        return np.add.reduceat(values, self.starts[:-1]) if self.has_groups else values

    def expand(self, values: Array) -> Array:
        return values.repeat(self.sizes) if self.has_groups else values

    def compute_tail_norms(self, x: _ConeVector) -> Array:
        return np.sqrt(self.sum_blocks(x.tails**2))

    def compute_determinants(self, x: _ConeVector) -> Array:
        norms = self.compute_tail_norms(x)
        return (x.heads - norms) * (x.heads + norms)

    def scale(self, factors: Array, x: _ConeVector) -> _ConeVector:
        return _ConeVector(factors * x.heads, self.expand(factors) * x.tails)

    def multiply(self, x: _ConeVector, y: _ConeVector) -> _ConeVector:
        heads = x.heads * y.heads + self.sum_blocks(x.tails * y.tails)
        return _ConeVector(heads, self.expand(x.heads) * y.tails + self.expand(y.heads) * x.tails)

    def divide(self, y: _ConeVector, x: _ConeVector) -> _ConeVector:
        """Return the u for which `multiply(x, u)` is `y`."""
        heads = (x.heads * y.heads - self.sum_blocks(x.tails * y.tails)) / self.compute_determinants(x)
        return _ConeVector(heads, (y.tails - self.expand(heads) * x.tails) / self.expand(x.heads))

    def rotate(self, w: _ConeVector, x: _ConeVector) -> _ConeVector:
        """Apply the hyperbolic rotation that maps (1, 0) to `w`, whose determinants are 1."""
        products = self.sum_blocks(w.tails * x.tails)
        factors = x.heads + products / (1 + w.heads)
        return _ConeVector(w.heads * x.heads + products, x.tails + self.expand(factors) * w.tails)

    def compute_max_step(self, x: _ConeVector, direction: _ConeVector) -> float:
        """Return the largest step that stays in the cones, up to 1 / STEP_FRACTION."""
        factors = self.compute_determinants(x) ** -0.5
        inverse = self.scale(factors, _ConeVector(x.heads, -x.tails))
        rotated = self.rotate(inverse, self.scale(factors, direction))
        return 1 / float(np.max(self.compute_tail_norms(rotated) - rotated.heads, initial=STEP_FRACTION))


def estimate_work(design: DesignMatrix) -> float:
    """Return the work of `follow_central_path`, in the units of `WorkBudget`."""
    density = design.matrix.size / (design.n * design.p)
    product_flops = design.p / 2 * min(density / MAX_SPARSE_PRODUCT_DENSITY, 1.0) ** 2
    entry_work = WORK_PER_MATRIX_ENTRY + (product_flops + design.n / 6) / FACTORIZATION_SPEEDUP
    iteration_work = design.n**2 * entry_work + WORK_PER_MATRIX_ENTRY * design.matrix.size
    return EXPECTED_ITERATIONS * (iteration_work + ITERATION_OVERHEAD)


def follow_central_path(
    quadratic: QuadraticModel, order: Array, starts: Array, weights: Array, lam: float, radius: float | None
) -> tuple[Array, float]:
    """Return an approximate b with exact zeros, and `lam`, which a `radius` replaces by its multiplier.

    The blocks are the columns `order` from each of `starts`. `weights` is positive, and constant in a block.
    """
    method = _InteriorPointMethod(quadratic, order, starts, weights, lam, radius)
    with np.errstate(all="ignore"):  # an iterate that reaches a boundary by rounding ends the iteration
        for _ in range(MAX_ITERATIONS):
            if not method.take_step():
                break
    x, s, cones = method.x, method.s, method.cones
    lam = float(s.heads[0])
    slacks = 1 - cones.compute_tail_norms(s) / lam
    is_nonzero = cones.compute_tail_norms(x) * quadratic.design.n > slacks * x.heads.sum()
    return scatter_values(x.tails * cones.expand(is_nonzero) / weights, order, quadratic.design.p), lam


class _InteriorPointMethod:
    def __init__(
        self,
        quadratic: QuadraticModel,
        order: Array,
        starts: Array,
        weights: Array,
        lam: float,
        radius: float | None,
    ) -> None:
        design = self.design = quadratic.design
        self.order = order
        self.weights = weights
        self.radius = radius
        self.cones = _Cones(starts)
        self.y = design.sqrt_weights * quadratic.y
        self.r = np.zeros(design.n)
        block_count = len(starts) - 1
        unit_norm = quadratic.y_norm * float(np.median(weights / replace_zeros(design.column_norms[order])))
        t = radius / block_count if radius else unit_norm
        lam = quadratic.y_norm**2 / unit_norm if radius else lam
        self.x = _ConeVector(np.full(block_count, t), np.zeros(len(order)))
        self.s = _ConeVector(np.full(block_count, lam), np.zeros(len(order)))

    def _multiply(self, v: Array) -> Array:
        """Return A v."""
        design = self.design
        return design.sqrt_weights * design.matvec(scatter_values(v / self.weights, self.order, design.p))

    def _multiply_adjoint(self, r: Array) -> Array:
        return self.design.multiply_whitened_adjoint(r)[self.order] / self.weights

    def _factorize(self, scales: Array, w: _ConeVector) -> Cholesky | None:
        """Factorize I + A diag(scales)² (I + 2 w w') A', in which w has one column for each block."""
        design = self.design
        cones = self.cones
        column_scales = cones.expand(scales) / self.weights
        rays = np.sqrt(2) * column_scales * w.tails
        is_single = cones.expand(cones.sizes == 1)
        column_scales = scatter_values(np.hypot(column_scales, rays * is_single), self.order, design.p)
        K = np.zeros((design.n, design.n))
        _add_row_gram(design.matrix * column_scales, K)
        if cones.has_groups:
            group_starts = np.append(0, cones.sizes[cones.sizes > 1].cumsum())
            basis = RayBasis(rays[~is_single], self.order[~is_single], group_starts, design.p)
            _add_row_gram(basis.restrict_columns(design.matrix), K)
        if design.weights is not None:
            K *= design.sqrt_weights
            K *= design.sqrt_weights[:, None]
        mean_eigenvalue = K.trace() / design.n
        if design.has_intercept:
            # Center K. No right-hand side has a component along its null vector u, which gets an eigenvalue.
            u = design.sqrt_weights / np.sqrt(design.weight_sum)
            product = K @ u
            product -= (product @ u + mean_eigenvalue) / 2 * u
            K = blas.dsyr2(-1.0, product, u, lower=True, a=K.T, overwrite_a=True).T
        K.flat[:: len(K) + 1] += 1 + DIAGONAL_SHIFT * mean_eigenvalue
        return factorize_cholesky(K, overwrite=True)

    def take_step(self) -> bool:
        """Take a predictor-corrector step, and return whether to continue."""
        cones, x, s = self.cones, self.x, self.s
        x_norms = np.sqrt(cones.compute_determinants(x))
        s_norms = np.sqrt(cones.compute_determinants(s))
        products = cones.multiply(x, s).heads
        scales = np.sqrt(x_norms / s_norms)
        w = cones.scale(1 / x_norms, x).add_scaled(
            1, cones.scale(1 / s_norms, _ConeVector(s.heads, -s.tails))
        )
        w = cones.scale((2 + 2 * products / (x_norms * s_norms)) ** -0.5, w)
        if not np.isfinite(w.heads).all() or (cholesky := self._factorize(scales, w)) is None:
            return False

        def apply_scaling(v: _ConeVector) -> _ConeVector:
            return cones.scale(scales, cones.rotate(w, v))

        def solve_at_fixed_lam(
            u: _ConeVector, errors: Array, lam_step: float
        ) -> tuple[Array, _ConeVector, _ConeVector]:
            """Return dr, dx and ds with dr + A dv = `errors`, dx + W² ds = `u` and dlam = `lam_step`."""
            ds = _ConeVector(np.full(len(scales), lam_step), np.zeros(len(w.tails)))
            dx = u.add_scaled(-1, apply_scaling(apply_scaling(ds))) if lam_step else u
            dr = cholesky.solve_vector(errors - self._multiply(dx.tails))
            ds = _ConeVector(ds.heads, -self._multiply_adjoint(dr))
            return dr, u.add_scaled(-1, apply_scaling(apply_scaling(ds))), ds

        errors = self.y - self.r - self._multiply(x.tails)
        zero = cones.scale(np.zeros(len(scales)), x)
        response = solve_at_fixed_lam(zero, np.zeros(len(errors)), 1.0) if self.radius else None

        def solve_newton(u: _ConeVector) -> tuple[Array, _ConeVector, _ConeVector, float]:
            dr, dx, ds = solve_at_fixed_lam(u, errors, 0.0)
            if response is not None:
                lam_step = (self.radius - np.sum(x.heads + dx.heads)) / response[1].heads.sum()
                dr = dr + lam_step * response[0]
                dx = dx.add_scaled(lam_step, response[1])
                ds = ds.add_scaled(lam_step, response[2])
            return (
                dr,
                dx,
                ds,
                STEP_FRACTION * min(cones.compute_max_step(x, dx), cones.compute_max_step(s, ds)),
            )

        _, dx, ds, step_length = solve_newton(zero.add_scaled(-1, x))
        scaled_point = apply_scaling(s)
        scaled_ds = apply_scaling(ds)
        # W⁻¹dx is -W s - W ds, so this is the target minus the second-order term.
        correction = cones.multiply(scaled_point.add_scaled(1, scaled_ds), scaled_ds)
        correction.heads[:] += (1 - step_length) ** 3 * products.mean()
        dr, dx, ds, step_length = solve_newton(
            apply_scaling(cones.divide(correction, scaled_point)).add_scaled(-1, x)
        )
        if not (step_length > MIN_STEP_LENGTH and np.isfinite(dr).all()):
            return False
        self.r = self.r + step_length * dr
        self.x = x.add_scaled(step_length, dx)
        self.s = s.add_scaled(step_length, ds)
        return cones.multiply(self.x, self.s).heads.sum() > GAP_TOLERANCE * self.x.heads @ self.s.heads


def _add_row_gram(columns: Matrix, out: Array) -> None:
    """Add `columns` times its transpose to `out`."""
    if sp.issparse(columns) and columns.nnz < MAX_SPARSE_PRODUCT_DENSITY * np.prod(columns.shape):
        columns = columns.tocsc()
        add_outer_products(
            columns.indptr.astype(np.uintp), columns.indices.astype(np.uintp), columns.data, out
        )
    else:
        columns = to_dense(columns)
        out += columns @ columns.T
