import sys
import time

import pytest

import l1forms as lf
from l1forms.optimality.newton.iteration import NewtonIteration
from l1forms.optimality.routes import LeastSquaresRoute
from l1forms.utils import progress

TIMEOUT_SECONDS = 30


@pytest.fixture(autouse=True)
def _disable_delay(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0.0)
    monkeypatch.setattr(progress, "REFRESH_INTERVAL", 0.001)


def simulate_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)


def wait_for_output(text):
    """Return standard error once it contains `text`."""
    output = ""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while text not in output:
        assert time.monotonic() < deadline, output
        time.sleep(0.001)
        output += sys.stderr.getvalue()
    return output


def test_nothing_is_written_to_a_pipe(capsys):
    for _ in progress.track_progress("ab", "Working", 2):
        time.sleep(0.02)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_shows_the_outermost_task_with_a_total(capsys, monkeypatch):
    simulate_terminal(monkeypatch)
    with (
        progress.show_progress("Uncounted", None),
        progress.show_progress("[bold]Outer", 4) as report_progress,
        progress.show_progress("Inner", 2),
    ):
        report_progress(3)
        output = wait_for_output("75%")
    assert ("[bold]Outer" in output, "Inner" in output) == (True, False)


def test_a_long_solve_shows_its_elapsed_time(capsys, monkeypatch):
    simulate_terminal(monkeypatch)
    solve_problem = LeastSquaresRoute.solve_problem

    def solve_slowly(*arguments):
        wait_for_output("Solving (")
        return solve_problem(*arguments)

    monkeypatch.setattr(LeastSquaresRoute, "solve_problem", solve_slowly)
    assert lf.lasso(None, [4, 2], loss="rss").solve(radius=4).lam == pytest.approx(2)


def test_short_work_shows_no_bar(capsys, monkeypatch):
    simulate_terminal(monkeypatch)
    monkeypatch.setattr(progress, "DELAY", 1e6)
    list(progress.track_progress("ab", "Working", 2))
    assert capsys.readouterr() == ("", "")


def test_an_error_releases_the_bar(monkeypatch):
    simulate_terminal(monkeypatch)
    with pytest.raises(KeyboardInterrupt), progress.show_progress("Working"):
        raise KeyboardInterrupt
    assert not progress._bar_lock.locked()
    assert not progress._tasks


@pytest.mark.parametrize(
    "read_result",
    [lambda cv, path: cv.best, lambda cv, path: cv.table(), lambda cv, path: path.at(lam=0.123)],
    ids=["best", "table", "at"],
)
def test_a_solve_that_a_result_starts_runs_as_a_task(read_result, monkeypatch):
    model = lf.lasso([[0], [1], [2], [3]], [1, 1, 2, 5], loss="poisson")
    results = lf.cross_validate(model, cv=2, grid=3), model.path()
    task_counts = []
    run = NewtonIteration.run

    def record_task_count(*arguments):
        task_counts.append(len(progress._tasks))
        return run(*arguments)

    monkeypatch.setattr(NewtonIteration, "run", record_task_count)
    read_result(*results)
    assert min(task_counts) > 0
