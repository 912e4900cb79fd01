"""The homotopy for any X: a parametric active-set method that factorizes each face.

It follows a minimizer of Q(b) + sum c_i |d_i'b| as lam decreases, where c = fixed_lams + lam rates. The KKT
conditions are

    grad Q(b) + D'u = 0,    |u_i| <= c_i,    u_i = c_i sign(d_i'b)  if d_i'b != 0.

The active rows are kept linearly independent, and Q strictly convex on their null space, so that b and u are
unique and affine in lam. An inactive row has its dual at a bound, or at 0 while the active rows force it to
zero. A row that reaches zero is activated, and an active row whose dual reaches its bound is released. Ties
are broken by the smallest index, in steps of length 0. If releasing a row makes the Hessian singular, b
jumps in the null direction until another row reaches zero.

Reference: Best (1996), "An algorithm for the solution of the parametric quadratic programming problem", in
Applied Mathematics and Parallel Computing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from l1forms.errors import SolveError
from l1forms.linalg.basis import ClusterBasis
from l1forms.linalg.factorization import replace_zeros, run_inverse_iteration
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.paths.homotopy.problem import HomotopyProblem, StackedFace
from l1forms.paths.homotopy.segment import PathPoint, Segment
from l1forms.problem.tolerances import TARGET_TOLERANCE, compute_error_ratio
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array

MIN_RELATIVE_ERROR = 128 * EPS  # on a well-conditioned face
MAX_RELATIVE_ERROR = 1e-10
JUMP_RELATIVE_ERROR = 16 * MIN_RELATIVE_ERROR  # a smaller row blocks a jump immediately
DUAL_ERROR_FRACTION = 1 / 32  # for sums of duals, which have fewer terms than sums over the data
PROPAGATED_ERROR_FRACTION = 1 / 8  # of the duals of the two random gradients
MAX_VIOLATION = 1e10  # of a slack, in units of its error bound
MAX_END_VIOLATION = 8  # the same at lam_min, where a smaller violation is not a knot
CYCLING_TOLERANCE_FACTOR = 8  # by which the tolerances grow when a face repeats
MAX_TOLERANCE_SCALE = 1e7
MIN_RELATIVE_PROGRESS = 1e-9  # a smaller decrease of lam does not reset the detection of cycling
MAX_COLUMN_SCALE_RATIO = 100  # beyond it, the error bounds and the duals account for the column scales
MAX_REFINEMENT_STEPS = 4


class _Slacks(NamedTuple):
    """The slack of each row, which must stay nonnegative. It is affine in lam."""

    current: Array
    derivative: Array
    at_zero: Array  # extrapolated to lam = 0
    current_error: Array
    error_at_zero: Array

    def find_next_event(self, lam: float, lam_min: float, default_row: int) -> tuple[int, float, float]:
        """Return the first row whose slack reaches zero, the decrease of lam, and the new lam.

        If no row does so above `lam_min`, the step ends there and the row is `default_row`.
        """
        current, derivative, at_zero, current_error, error_at_zero = self
        blocking = np.flatnonzero((at_zero < -error_at_zero) & (derivative > 0))
        tight = blocking[current[blocking] <= current_error[blocking]]
        if len(tight):
            return tight[0], 0.0, lam
        if len(blocking):
            # The step is accurate for a close event, and the root for a distant one.
            steps = current[blocking] / derivative[blocking]
            roots = -at_zero[blocking] / derivative[blocking]
            first = steps.argmin() if steps.min() < lam / 2 else roots.argmax()
            row = blocking[first]
            step = steps[first]
            tolerance = min(error_at_zero[row], MAX_END_VIOLATION * current_error[row])
            if at_zero[row] + lam_min * derivative[row] < -tolerance or lam_min == 0:
                return row, step, max(lam - step if step < lam / 2 else roots[first], lam_min)
        return default_row, lam - lam_min, lam_min


class ActiveSetHomotopy:
    """The state of the method. `tolerance_scale` multiplies all rounding-error bounds."""

    def __init__(self, problem: HomotopyProblem, tolerance_scale: float) -> None:
        self.problem = problem
        self.tolerance_scale = tolerance_scale
        self.D = problem.D
        self.quadratic = problem.quadratic
        p = self.quadratic.design.p
        self.active_mask = problem.find_independent_rows()
        self.signs = np.zeros(len(self.active_mask))
        self.coef = np.zeros(p)
        self._random_vectors = np.random.default_rng(0).standard_normal((2, p))
        row_sums = self.D.abs_matvec(
            np.ones(p)
        )  # normalizes, so that no row's weight affects another's bound
        self._squared_row_scales = row_sums * self.D.abs_matvec(self.D.abs_rmatvec(1 / row_sums))
        scales = problem.column_scales
        has_scale_spread = scales.max() > MAX_COLUMN_SCALE_RATIO * scales.min()
        self._is_badly_scaled = has_scale_spread and not isinstance(self.D, SelectionOperator)

    def iter_segments(self, lam_min: float, start_signs: Array | None = None) -> Iterator[Segment]:
        """Yield the segments from above lam_max down to `lam_min`.

        `start_signs` are the rows' signs above lam_max. Without them, the other terms' lam values first
        descend from infinity.
        """
        fixed_lams = self.problem.fixed_lams
        other_terms_mask = ~self.problem.varying_mask & (fixed_lams < np.inf)
        if start_signs is not None:
            self.signs = start_signs.copy()
            self.active_mask = start_signs == 0
        elif other_terms_mask.any():
            rates = np.where(other_terms_mask, fixed_lams, 0.0)
            for _ in self._decrease_lam(np.where(other_terms_mask, 0.0, np.inf), rates, 1.0):
                pass
        return self._decrease_lam(fixed_lams, self.problem.varying_mask.astype(float), lam_min)

    def _decrease_lam(self, fixed_lams: Array, rates: Array, lam_min: float) -> Iterator[Segment]:
        finite_lams = np.where(fixed_lams < np.inf, fixed_lams, 0.0)
        self._factorize_face()
        _, duals = self._solve_kkt_system(self.coef, finite_lams * self.signs, 1.0)
        lam_max_bound = (np.abs(duals[rates > 0]) / rates[rates > 0]).max(initial=0)
        lam = 2 * max(lam_max_bound, lam_min) or 1.0
        visited_faces: set[bytes] = set()
        tolerance_scale = self.tolerance_scale
        has_jumped = False
        row = 0
        while tolerance_scale < MAX_TOLERANCE_SCALE:
            face_key = self.active_mask.tobytes() + self.signs.astype(np.int8).tobytes()
            if face_key in visited_faces:  # only rounding error can cause cycling
                visited_faces.clear()
                tolerance_scale *= CYCLING_TOLERANCE_FACTOR
            visited_faces.add(face_key)
            if self._factorization.is_singular():
                has_jumped |= self._jump_in_null_direction(row)
                self._factorize_face()
                continue
            projected = self.problem.project_onto_face(self.active_mask, self.coef)
            b, u = self._solve_kkt_system(projected, (finite_lams + lam * rates) * self.signs, 1.0)
            db, du = self._solve_kkt_system(None, rates * self.signs, 0.0)
            start = PathPoint(lam, b, u)
            relative_error = tolerance_scale * self._estimate_relative_error()
            row_errors = self._bound_row_errors(b, relative_error)
            bound_sides, slacks = self._compute_slacks(
                start, db, du, fixed_lams, rates, relative_error, row_errors
            )
            row, step, next_lam = slacks.find_next_event(lam, lam_min, row)
            if step == 0 and slacks.current[row] < -MAX_VIOLATION * slacks.current_error[row]:
                break  # an earlier pivot was wrong, and the smallest-index rule need not terminate
            if step > 0:
                self.coef = b - step * db
                duals = u - step * du
                if step > lam / 2:  # a long step loses relative accuracy
                    inactive_duals = (finite_lams + next_lam * rates) * self.signs
                    self.coef, duals = self._solve_kkt_system(self.coef, inactive_duals, 1.0)
                # Active rows whose dual stays at its bound could be nonzero in another minimizer.
                tied_mask = self.active_mask & (fixed_lams + lam * rates - np.abs(u) <= slacks.current_error)
                tied_mask &= np.abs(fixed_lams - np.sign(u) * (u - lam * du)) <= slacks.error_at_zero
                yield Segment(
                    start=start,
                    end=PathPoint(next_lam, self.coef, duals),
                    signs=np.where(tied_mask, np.sign(u), self.signs),
                    error_bounds=np.maximum(row_errors, self._bound_row_errors(self.coef, relative_error)),
                    basis=self._face.basis,
                    operator=self._face.operator,
                    is_unique=not tied_mask.any(),
                    starts_with_jump=has_jumped,
                )
                if next_lam == lam_min:
                    return
                if next_lam < lam * (1 - MIN_RELATIVE_PROGRESS):
                    visited_faces.clear()
                    tolerance_scale = self.tolerance_scale
                lam = next_lam
                has_jumped = False
            self.signs[row] = bound_sides[row] * self.active_mask[row]
            self.active_mask[row] ^= True
            self._factorize_face()
        raise SolveError(
            "The path could not be followed through a tie. Rescale the columns, or raise lam_min."
        )

    def _compute_slacks(
        self,
        start: PathPoint,
        db: Array,
        du: Array,
        fixed_lams: Array,
        rates: Array,
        relative_error: float,
        row_errors: Array,
    ) -> tuple[Array, _Slacks]:
        """Return each row's bound side and slack: of the dual if it is active, and otherwise of its value."""
        lam, b, u = start
        active_mask = self.active_mask
        v = self._face.operator.matvec(b)
        dv = self._face.operator.matvec(db)
        u_at_zero = u - lam * du
        sides = np.where(active_mask, np.sign(u_at_zero), np.where(self.signs, self.signs, np.sign(dv)))
        current = np.where(active_mask, fixed_lams + lam * rates - sides * u, self.signs * v)
        derivative = np.where(active_mask, rates - sides * du, sides * dv)
        at_zero = np.where(active_mask, fixed_lams - sides * u_at_zero, current - lam * derivative)
        dual_errors, dual_errors_at_zero = self._bound_dual_errors(b, u, lam * db, lam * du, relative_error)
        row_errors_at_zero = self._bound_row_errors(np.abs(b) + lam * np.abs(db), relative_error)
        current_error = np.where(active_mask, dual_errors, row_errors)
        error_at_zero = np.where(active_mask, dual_errors_at_zero, row_errors_at_zero)
        return sides, _Slacks(current, derivative, at_zero, current_error, error_at_zero)

    def _factorize_face(self) -> None:
        self._face = self.problem.get_face(self.active_mask)
        self._factorization = self.problem.factorize_hessian(self._face.basis)

    def _apply_inverse_hessian(self, gradient: Array) -> Array:
        basis = self._face.basis
        return basis.matvec(self._factorization.solve(basis.rmatvec(gradient)))

    def _solve_kkt_system(
        self, start: Array | None, inactive_duals: Array, response_scale: float
    ) -> tuple[Array, Array]:
        """Solve grad Q(b) + D'u = 0 on the face for (b, u), by Newton's method from `start`.

        u equals `inactive_duals` outside the active rows. `response_scale` = 0 gives the derivatives in lam.
        """
        problem = self.problem
        D = self._face.operator
        basis = self._face.basis
        penalty_gradient = D.rmatvec(inactive_duals)
        if start is None:
            start = -self._apply_inverse_hessian(penalty_gradient)
        start_gradient = problem.compute_gradient(start, response_scale) + penalty_gradient
        b = start
        gradient = start_gradient
        is_ill_conditioned = self._factorization.is_ill_conditioned
        is_guarded = is_ill_conditioned and response_scale != 0
        for _ in range(MAX_REFINEMENT_STEPS if is_ill_conditioned else 1):
            if is_guarded:  # a step on a gradient that is only rounding error would amplify it
                data_tolerance = TARGET_TOLERANCE.data * problem.compute_gradient_scale(b)
                tolerance = data_tolerance + TARGET_TOLERANCE.penalty * np.abs(penalty_gradient)
                if compute_error_ratio(basis.rmatvec(gradient), basis.abs_rmatvec(tolerance)) <= 1:
                    break
            b = b - self._apply_inverse_hessian(gradient)
            gradient = problem.compute_gradient(b, response_scale) + penalty_gradient
        if is_guarded and (self.signs * D.matvec(b) < -self._bound_row_errors(b, MAX_RELATIVE_ERROR)).any():
            b = start  # the Hessian is so nearly singular that rounding error changed a sign
            gradient = start_gradient
        if isinstance(D, StackedFace):
            return b, self._solve_spline_duals(D, penalty_gradient - gradient, inactive_duals)
        duals = self._solve_active_duals(-gradient)
        if not isinstance(self.D, GraphOperator | SelectionOperator) or self._is_badly_scaled:
            duals = duals + self._solve_active_duals(-gradient - self.D.rmatvec(duals))
        return b, inactive_duals + duals

    def _solve_spline_duals(self, D: StackedFace, g: Array, inactive_duals: Array) -> Array:
        """Return the u with D'u = g that equals `inactive_duals` outside the active rows."""
        duals = inactive_duals
        if len(duals) > D.spline.shape[0]:  # the component in the spline space determines the other duals
            duals = duals + self._solve_active_duals(g - D.rmatvec(duals))
        return D.solve_spline_duals(g, duals)

    def _solve_active_duals(self, g: Array) -> Array:
        """Solve D'u = g on the active rows.

        The tangent component of `g` is rounding error, and is assigned to the columns of largest scale.
        """
        if self._is_badly_scaled:
            basis = self._face.basis
            scales = self.problem.column_scales
            g = g - scales * basis.matvec(basis.factorize_gram(scales).solve(basis.rmatvec(g)))
        return self._face.solve_duals(g)

    def _estimate_relative_error(self) -> float:
        """Estimate the rounding error on this face from the inverse Hessian's gain on a random gradient."""
        scales = self.problem.column_scales
        gain = np.abs(self._apply_inverse_hessian(scales * self._random_vectors[0]) * scales).max()
        return min(MIN_RELATIVE_ERROR * max(gain, 1.0), MAX_RELATIVE_ERROR)

    def _bound_row_errors(self, b: Array, relative_error: float) -> Array:
        """Return a bound on the rounding error of each row of D b."""
        quadratic = self.quadratic
        basis = self._face.basis
        coef_scales = quadratic.compute_coefficient_scale(b)
        if self.problem.ridge is None:  # a squared term can shrink b far below its reference scale
            coef_scales = coef_scales + quadratic.reference_scale
        if self._is_badly_scaled and isinstance(basis, ClusterBasis):
            # The value of a cluster is determined by all its columns together.
            column_scales = self.problem.column_scales
            fit_scale = (np.abs(b) * column_scales).max() + quadratic.y_norm
            cluster_scales = basis.matvec(fit_scale / basis.rmatvec(column_scales))
            coef_scales = np.where(cluster_scales > 0, np.minimum(coef_scales, cluster_scales), coef_scales)
        return relative_error * self._face.operator.abs_matvec(coef_scales)

    def _bound_dual_errors(
        self, b: Array, u: Array, db: Array, du: Array, relative_error: float
    ) -> tuple[Array, Array]:
        """Return bounds on the rounding error of `u`, and of its extrapolation by the steps `db` and `du`."""
        gradient_scale = self.problem.compute_gradient_scale(b)
        extrapolated_scale = self.problem.compute_gradient_scale(np.abs(b) + np.abs(db))
        propagated: Array | float = 0.0  # from the columns outside each row
        if not isinstance(self.D, SelectionOperator):
            samples = (self._solve_active_duals(gradient_scale * vector) for vector in self._random_vectors)
            propagated = PROPAGATED_ERROR_FRACTION * sum(np.abs(sample) for sample in samples)
        growth = extrapolated_scale.max() / gradient_scale.max() if gradient_scale.any() else 1.0
        local = self._compute_local_dual_scale(gradient_scale, np.abs(u))
        extrapolated_local = self._compute_local_dual_scale(extrapolated_scale, np.abs(u) + np.abs(du))
        dual_error = np.sqrt(relative_error * MIN_RELATIVE_ERROR)
        return dual_error * (local + propagated), dual_error * (extrapolated_local + growth * propagated)

    def _compute_local_dual_scale(self, gradient_scale: Array, dual_scale: Array) -> Array:
        """Return the magnitude of the terms that each dual takes from its own row's columns."""
        D = self.D
        if isinstance(self._face.operator, StackedFace):
            return D.abs_matvec(gradient_scale) / self._squared_row_scales + DUAL_ERROR_FRACTION * dual_scale
        column_scales = gradient_scale + DUAL_ERROR_FRACTION * D.abs_rmatvec(dual_scale)
        if self._is_badly_scaled and isinstance(D, GraphOperator):
            # `_solve_active_duals` sums from the endpoint with the smaller scale.
            return 1 / D.abs_matvec(1 / replace_zeros(column_scales))
        return D.abs_matvec(column_scales) / self._squared_row_scales

    def _jump_in_null_direction(self, released_row: int) -> bool:
        """Move in the Hessian's null direction until a row reaches zero, and activate that row.

        Returns whether b changed.
        """
        scales = self.problem.column_scales
        scaled_direction = run_inverse_iteration(self._apply_inverse_hessian, scales)
        direction = scaled_direction / np.abs(scaled_direction).max() / scales
        D = self._face.operator
        row_changes = D.matvec(direction)
        if row_changes[released_row] * self.signs[released_row] < 0:
            direction = -direction
            row_changes = -row_changes
        decrease_rates = (
            np.where(self.signs, -self.signs * row_changes, np.abs(row_changes)) * ~self.active_mask
        )
        min_rates = MAX_RELATIVE_ERROR * D.abs_matvec(self.quadratic.compute_coefficient_scale(direction))
        blocking = np.flatnonzero(decrease_rates > min_rates)
        row = released_row
        step = 0.0
        if len(blocking):
            slacks = self.signs * D.matvec(self.coef)
            slacks = np.where(slacks > self._bound_row_errors(self.coef, JUMP_RELATIVE_ERROR), slacks, 0.0)
            steps = slacks[blocking] / decrease_rates[blocking]
            row = blocking[steps.argmin()]
            step = steps.min()
        self.coef = self.coef + step * direction
        self.active_mask[row] = True
        self.signs[row] = 0.0
        return step > 0
