"""The result of a method that solves the points of a grid together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from l1forms.problem.problem import Candidate
from l1forms.utils.typing import Array


@dataclass(frozen=True, eq=False)
class GridSolutions:
    """An iterable of a candidate, or None, for each point. A fold reads only `coefs`, and builds none."""

    coefs: Array  # with a row for each point
    is_solved: Array
    build_candidate: Callable[[int], Candidate]

    def __iter__(self) -> Iterator[Candidate | None]:
        for index, is_solved in enumerate(self.is_solved.tolist()):
            yield self.build_candidate(index) if is_solved else None
