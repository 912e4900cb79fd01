"""The nodes of a curved path. A node with a face has a tangent, and can locate the next knot.

On a face where the objective has the Hessian H, and P is the varying penalty, the tangent of the path is

    db/dlam = -H⁻¹ grad P(b).
"""

from functools import cached_property

import numpy as np

from l1forms.optimality.optimum import Optimum
from l1forms.problem.penalties import GroupPenalty
from l1forms.problem.problem import Candidate
from l1forms.solvers import smoothing
from l1forms.utils.typing import Array


class Node:
    """A minimizer on the path, at the multiplier `lam` of the term that varies."""

    def __init__(self, optimum: Optimum, term_index: int, lam: float) -> None:
        self.optimum = optimum
        self.lam = lam
        self.radius = optimum.compute_norm(term_index)


class FaceNode(Node):
    """A node on a face of D b. Two nodes are on the same face if they have the same `face_key`.

    `summand_indices` are the terms of the face solution that add up to the term that varies.
    """

    def __init__(self, optimum: Optimum, term_index: int, lam: float, summand_indices: range) -> None:
        self.solution = optimum.get_face_solution()
        super().__init__(optimum, term_index, lam)
        self.iterate = self.solution.iterate
        self.summand_indices = summand_indices
        problem = self.solution.problem
        terms = zip(problem.penalties, self.iterate.subgradients)
        signs = [subgradient for penalty, subgradient in terms if not penalty.is_curved]
        # The norms of coupled groups range down to rounding error, so their zeros do not define knots.
        masks = [
            np.zeros_like(mask) if isinstance(block, GroupPenalty) and block.is_coupled else mask
            for block, mask in zip(problem.row_blocks, self.iterate.active_masks)
        ]
        self.face_key = np.concatenate([*masks, *signs]).astype(np.int8).tobytes()

    @cached_property
    def tangent(self) -> Array:
        """db/dlam"""
        indices = self.summand_indices
        if self.iterate.has_exact_subgradients:
            problem = self.solution.problem
            return np.sum([smoothing.compute_tangent(problem, self.iterate, j) for j in indices], axis=0)
        face = self.solution.build_face()
        gradient = np.sum([face.compute_norm_gradient(j) for j in indices], axis=0)
        return -face.basis.matvec(face.factorization.solve(gradient))

    def count_face_changes(self, other: FaceNode) -> int:
        """Return the number of entries in which the keys differ: up to two for each knot in between."""
        key, other_key = (np.frombuffer(node.face_key, np.int8) for node in (self, other))
        return int(np.count_nonzero(key != other_key))

    def count_active_rows(self) -> int:
        return sum(int(np.count_nonzero(mask)) for mask in self.iterate.active_masks)

    def predict_candidate(self, lam: float) -> Candidate:
        """Return a warm start for `lam`, extrapolated by the tangent where that is defined."""
        candidate = self.iterate.to_candidate()
        if not self.solution.is_provably_unique or self.solution.problem.constraints is not None:
            return candidate
        return candidate._replace(coef=candidate.coef + (lam - self.lam) * self.tangent)

    def estimate_knot_fraction(self, other: FaceNode) -> float:
        """Return the fraction of the step to `other` at which the tangent activates a row, or inf.

        Only rows that are active at `other`, or have crossed their kink there, are considered.
        """
        problem = self.solution.problem
        start = self.iterate
        end = other.iterate
        predicted_coef = start.coef + (other.lam - self.lam) * self.tangent
        min_fraction = np.inf
        for index, block in enumerate(problem.row_blocks):
            subgradient = (end if block is problem.constraints else start).subgradients[index]
            end_slack = block.compute_slack(block.operator.matvec(end.coef), subgradient)
            row_mask = ~start.active_masks[index] & (end.active_masks[index] | (end_slack < 0))
            slack = block.compute_slack(block.operator.matvec(start.coef), subgradient)[row_mask]
            predicted_slack = block.compute_slack(block.operator.matvec(predicted_coef), subgradient)[
                row_mask
            ]
            is_decreasing = predicted_slack < slack
            fractions = slack[is_decreasing] / (slack - predicted_slack)[is_decreasing]
            min_fraction = min(min_fraction, fractions.min(initial=np.inf))
        return float(min_fraction)
