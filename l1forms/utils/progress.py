"""A progress bar for long computations. It appears only on a terminal or in a notebook.

A thread draws the bar, so that a computation with no steps to count still shows its elapsed time.
Every public computation runs as a task, so the tasks also delimit the limit in `blas_threads`.
"""

import html
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from threading import Event, Lock, Thread
from time import monotonic

from l1forms.utils.blas_threads import limit_scipy_threads, restore_scipy_threads

DELAY = 1.0  # seconds before a bar appears
REFRESH_INTERVAL = 0.25  # seconds

type ProgressCallback = Callable[[float], None]
type _BarUpdate = Callable[[str, float | None], None]  # takes the text and the completed fraction


class _Task:
    """A context manager that returns `report_progress`, and a decorator that runs each call as a new task."""

    def __init__(self, description: str, total: float | None) -> None:
        self.description = description
        self.total = total
        self.completed = 0.0
        self._bar: AbstractContextManager[None] | None = None

    def report_progress(self, completed: float) -> None:
        self.completed = completed

    def __enter__(self) -> ProgressCallback:
        _tasks.append(self)
        try:
            limit_scipy_threads()
            if (_is_notebook() or _is_terminal()) and _bar_lock.acquire(blocking=False):
                self._bar = _draw_in_background()
                self._bar.__enter__()
        except BaseException:
            self._unregister()
            raise
        return self.report_progress

    def __exit__(self, *_: object) -> None:
        try:
            if self._bar:
                self._bar.__exit__(None, None, None)
        finally:
            self._unregister()

    def _unregister(self) -> None:
        _tasks.remove(self)
        if not _tasks:
            restore_scipy_threads()

    def __call__[**Parameters, Result](
        self, function: Callable[Parameters, Result]
    ) -> Callable[Parameters, Result]:
        @wraps(function)
        def run_task(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            with _Task(self.description, self.total):
                return function(*args, **kwargs)

        return run_task


_tasks: list[_Task] = []  # the running computations, outermost first
_bar_lock = Lock()  # nested and concurrent computations show no second bar


def show_progress(description: str, total: float | None = 1.0) -> _Task:
    """Return a context manager for a callback, to be called with the completed amount, from 0 to `total`.

    With `total` = None the amount is unknown, and the result can also decorate a function.
    """
    return _Task(description, total)


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yield the `total` items. Each counts as completed when the next is requested.

    Do not assign the result to a variable: a traceback would keep it, and its bar, alive.
    """
    with show_progress(description, total) as report_progress:
        for completed, item in enumerate(items, 1):
            yield item
            report_progress(completed)


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except AttributeError, ValueError:  # the stream may be None, closed, or only writable
        return False


@contextmanager
def _draw_in_background() -> Iterator[None]:
    """Draw the bar until the block ends, and then release `_bar_lock`."""
    finished = Event()
    thread = Thread(target=_draw_until, args=(finished,), daemon=True)
    try:
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
    finally:
        _bar_lock.release()


def _draw_until(finished: Event) -> None:
    """Show the outermost task whose total is known, or else the outermost task."""
    start_time = monotonic()
    if finished.wait(DELAY):
        return
    with ExitStack() as stack:
        update_bar = _open_notebook_bar(stack) if _is_notebook() else _open_terminal_bar(stack)
        while not finished.is_set():
            task = min(_tasks.copy(), key=lambda task: not task.total)
            fraction = task.completed / task.total if task.total else None
            update_bar(f"{task.description} ({monotonic() - start_time:.0f} s)", fraction)
            finished.wait(REFRESH_INTERVAL)


def _open_terminal_bar(stack: ExitStack) -> _BarUpdate:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    columns = "{task.description}", BarColumn(), TaskProgressColumn()
    console = Console(stderr=True)
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    task_id = stack.enter_context(bar).add_task("")

    def update_bar(text: str, fraction: float | None) -> None:
        bar.tasks[0].total = None if fraction is None else 1.0  # `update` ignores a total of None
        bar.update(task_id, description=escape(text), completed=fraction or 0.0, refresh=True)

    return update_bar


def _open_notebook_bar(stack: ExitStack) -> _BarUpdate:
    """Display an HTML progress element, since rich's bar requires ipywidgets."""
    from IPython.display import HTML, display

    handle = display(HTML(""), display_id=True)
    stack.callback(handle.update, {"text/plain": ""}, raw=True)

    def update_bar(text: str, fraction: float | None) -> None:
        value = "" if fraction is None else f' value="{fraction:.2f}"'
        handle.update(HTML(f"{html.escape(text)} <progress{value}></progress>"))

    return update_bar
