"""Solver statuses and signal handling."""

import signal
import subprocess
import sys
import time

import cvxpy as cp
import highspy
import numpy as np
import pytest

import l1forms as lf
from l1forms.solvers import backends


@pytest.mark.parametrize("status", ["kUnknown", "kSolveError", "kMemoryLimit"])
def test_inconclusive_highs_status_falls_back_to_clarabel(monkeypatch, status):
    monkeypatch.setattr(highspy.Highs, "getModelStatus", lambda _: getattr(highspy.HighsModelStatus, status))
    x = cp.Variable(2)
    program = cp.Problem(cp.Maximize(x[0] + 2 * x[1]), [x >= 0, cp.sum(x) <= 3])
    assert backends.run_backend(program, "highs")
    assert x.value == pytest.approx([0, 3], abs=1e-9)
    unbounded_program = cp.Problem(cp.Maximize(cp.sum(x)), [x >= 0])
    assert not backends.run_backend(unbounded_program, "highs")
    assert unbounded_program.status == cp.UNBOUNDED


def test_clarabel_receives_each_cone_in_order():
    x = cp.Variable(4)
    program = cp.Problem(cp.Maximize(cp.sum(x)), [cp.norm(x) <= 5, x[0] == 4, x[1] <= 1])
    assert backends.run_backend(program, "clarabel")
    assert x.value == pytest.approx([4, 1, 2, 2], abs=1e-5)


THREADED_OSQP_SCRIPT = """
import signal, threading, time
import cvxpy as cp, numpy as np, osqp
from l1forms.solvers import backends

signal.signal(signal.SIGINT, signal.default_int_handler)

def solve_program(iteration_count):
    x = cp.Variable(2000)
    y = np.random.default_rng(0).normal(size=2000).cumsum()
    program = cp.Problem(cp.Minimize(cp.sum_squares(x - y)), [cp.norm1(cp.diff(x, 4)) <= 1e-6])
    backends.run_backend(program, "osqp", max_iter=iteration_count, eps_abs=1e-300, eps_rel=1e-300)
"""
AFTER_SOLVES_SCRIPT = """
threads = [threading.Thread(target=solve_program, args=[2000]) for _ in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print("ready", flush=True)
time.sleep(600)
"""
DURING_SOLVE_SCRIPT = """
original_solve = osqp.OSQP.solve

def announce_solve(*args, **options):
    print("ready", flush=True)
    return original_solve(*args, **options)

osqp.OSQP.solve = announce_solve
threading.Thread(target=solve_program, args=[10**9]).start()
time.sleep(600)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize("script", [AFTER_SOLVES_SCRIPT, DURING_SOLVE_SCRIPT], ids=["after", "during"])
def test_sigint_reaches_the_main_thread_with_osqp_in_worker_threads(script):
    command = [sys.executable, "-c", THREADED_OSQP_SCRIPT + script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            time.sleep(0.7)
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=20)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT


def test_clarabel_resolves_the_smallest_radii_of_a_long_trend():
    y = np.random.default_rng(0).standard_normal(2000).cumsum()
    model = lf.generalized_lasso(None, y, lf.trend())
    fit = model.solve(radius=0, solver="clarabel")
    assert np.abs(fit.solution.unrefined_coef - fit.solution.coef).max() < 1e-4 * y.std()
    fit = model.solve(radius=model.solve(lam=model.lam_max() / 2).norm, solver="clarabel")
    assert fit.dual_value == pytest.approx(model.lam_max() / 2, rel=1e-6)
