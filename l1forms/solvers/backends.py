"""Clarabel, OSQP and HiGHS through CVXPY: with no warm start or output, and interruptible by SIGINT."""

import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Lock, current_thread, main_thread
from typing import Any

import clarabel
import cvxpy as cp
import numpy as np
import osqp
import scipy.sparse as sp

from l1forms.utils import limits
from l1forms.utils.typing import Array, Matrix

OPTIONS: dict[str, dict[str, Any]] = {
    "clarabel": {"tol_gap_abs": 1e-12, "tol_gap_rel": 1e-12, "tol_feas": 1e-12, "accept_unknown": True},
    # The active-set refinement replaces polishing, which would print to stdout.
    "osqp": {"eps_abs": 1e-10, "eps_rel": 1e-10, "max_iter": 20_000, "polishing": False},
    "highs": {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
}
MAX_BLOCKING_NONZEROS = 20_000  # of a problem that Clarabel solves too quickly to need interruption
CONCLUSIVE_STATUSES = frozenset(cp.settings.SOLUTION_PRESENT + cp.settings.INF_OR_UNB)

# OSQP replaces the SIGINT handler during a solve and saves the previous one in a single global variable.
# After two overlapping solves it would restore its own handler, and Python would never see SIGINT again.
_OSQP_LOCK = Lock()


def run_backend(problem: cp.Problem, solver: str, **options: Any) -> bool:
    """Solve `problem`, and return whether its variables have values. Inaccurate values are accepted.

    If HiGHS fails or returns an inconclusive status, such as UNKNOWN, Clarabel solves the problem instead.
    """
    nonzero_count = sum(np.size(constant.value) for constant in problem.constants())
    variable_count = sum(variable.size for variable in problem.variables())
    limits.check_form_bytes(limits.estimate_form_bytes(nonzero_count, variable_count))
    options = OPTIONS[solver] | options
    data, chain, inverse_data = problem.get_problem_data(solver.upper(), solver_opts=options)
    try:
        if solver == "clarabel":
            raw_result = _solve_with_clarabel(data, options)
        elif solver == "osqp":
            raw_result = _solve_with_osqp(problem, chain, data, options)
        else:
            raw_result = chain.solve_via_data(problem, data, solver_opts=options)
        solution = chain.invert(raw_result, inverse_data)
    except cp.SolverError:
        solution = None
    if solution is None or solution.status not in CONCLUSIVE_STATUSES:
        return solver == "highs" and run_backend(problem, "clarabel")
    problem.unpack(solution)
    return solution.status in cp.settings.SOLUTION_PRESENT


def _solve_with_osqp(problem: cp.Problem, chain: Any, data: dict[str, Any], options: dict[str, Any]) -> Any:
    """Run one OSQP solve at a time, and raise KeyboardInterrupt if it consumed a SIGINT."""
    with _OSQP_LOCK:
        result = chain.solve_via_data(problem, data, solver_opts=options)
        if result.info.status_val == osqp.SolverStatus.OSQP_SIGINT:
            if current_thread() is not main_thread():
                _interrupt_main_thread()
            raise KeyboardInterrupt
    return result


def _interrupt_main_thread() -> None:
    """Deliver SIGINT to the main thread. Where available, pthread_kill also ends a blocking call."""
    if hasattr(signal, "pthread_kill") and (thread_id := main_thread().ident):
        signal.pthread_kill(thread_id, signal.SIGINT)
    else:
        signal.raise_signal(signal.SIGINT)


def _build_clarabel_cones(dimensions: Any) -> list[Any]:
    """Return the cones in CVXPY's row order: zero, nonnegative, second-order."""
    cones = [clarabel.ZeroConeT(dimensions.zero), clarabel.NonnegativeConeT(dimensions.nonneg)]
    return cones + [clarabel.SecondOrderConeT(size) for size in dimensions.soc]


def _build_clarabel_settings(options: dict[str, Any]) -> Any:
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    for name, value in options.items():
        if name != "accept_unknown":  # an option of CVXPY, read when it inverts the result
            setattr(settings, name, value)
    return settings


def _solve_with_clarabel(data: dict[str, Any], options: dict[str, Any]) -> Any:
    P = data["P"] if "P" in data else sp.csc_array((len(data["c"]),) * 2)
    return run_clarabel(P, data["c"], data["A"], data["b"], _build_clarabel_cones(data["dims"]), options)


def run_clarabel(P: Matrix, c: Array, A: Matrix, b: Array, cones: list[Any], options: dict[str, Any]) -> Any:
    """Minimize x'P x / 2 + c'x subject to b - A x in `cones`, and return Clarabel's result.

    A large solve runs in a worker thread, because Python handles no signal while Clarabel runs.
    """
    stop_event = Event() if A.nnz > MAX_BLOCKING_NONZEROS else None

    def run_solver() -> Any:
        settings = _build_clarabel_settings(options)
        hessian = P.tocsc()
        hessian.sort_indices()  # Clarabel takes the upper triangle, as the leading entries of each column
        solver = clarabel.DefaultSolver(hessian, c, A.tocsc(), b, cones, settings)
        if stop_event is not None:
            solver.set_termination_callback(lambda _: stop_event.is_set())
        return solver.solve()

    if stop_event is None:
        return run_solver()
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(run_solver).result()
    finally:
        stop_event.set()
        pool.shutdown(wait=False)
