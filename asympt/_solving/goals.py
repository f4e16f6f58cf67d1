"""What is solved for: a maximum, least squares, a root, or moments that are as near zero as they can be.

A goal says what a row's term is, and how scores and breads behave. How rows enter is the business of `Objective`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._derivatives.graph import Graph, Node
from .._numerics.linalg import diagonal, positive_inverse, with_identity


@dataclass(frozen=True)
class Goal:
    """If it `maximises`, the scores are the gradient of a value. Otherwise they are the function's own output."""

    maximises: ClassVar[bool]

    def check_shape(self, shape: Sequence[int], size: int, role: str) -> None:
        """Raises if a row's output has the wrong shape for `size` parameters."""

    def term(self, output: Array) -> Array:
        """A row's term of the maximand, or its vector of equations, from the function's flat output."""
        return output

    def term_nodes(self, graph: Graph, outputs: list[Node]) -> list[Node]:
        """`term` in a graph of scalars."""
        return outputs

    def scores_along(self, scores: Array, jacobian: Array) -> Array:
        """Scores, on the last axis, for coordinates in which θ has this Jacobian."""
        raise NotImplementedError

    def invert(self, bread: Array, free: Array | None, whitener: Array | None) -> tuple[Array, Array]:
        """The map from scores to Newton's step in the `free` coordinates, and its worst variance inflation."""
        raise NotImplementedError


class Maximum(Goal):
    maximises = True

    def check_shape(self, shape: Sequence[int], size: int, role: str) -> None:
        if math.prod(shape) != 1:
            raise ValueError(
                f"The {role} gets one row and must return one number, but it returns shape {shape}. Sum over "
                "the parts of a row if it has several, and do not refer to the whole data set inside it."
            )

    def term(self, output: Array) -> Array:
        return output[0]

    def scores_along(self, scores: Array, jacobian: Array) -> Array:
        return scores @ jacobian

    def invert(self, bread: Array, free: Array | None, whitener: Array | None) -> tuple[Array, Array]:
        bread = with_identity(bread, free)
        inverse, definite = positive_inverse(bread)
        return inverse, jnp.where(definite, jnp.max(diagonal(bread) * diagonal(inverse)), np.inf)


class SmallestSquares(Maximum):
    """The maximum of −½ of the squared residuals, of which a row may have any number."""

    def check_shape(self, shape: Sequence[int], size: int, role: str) -> None:
        pass

    def term(self, output: Array) -> Array:
        return -0.5 * jnp.sum(output * output)

    def term_nodes(self, graph: Graph, outputs: list[Node]) -> list[Node]:
        return [graph.mul(graph.constant(-0.5), graph.reduce("add", [graph.mul(r, r) for r in outputs]))]


def _inflation(inverse: Array, bread: Array) -> Array:
    return jnp.max(jnp.sum(jnp.abs(inverse * bread.T), 1))


class Root(Goal):
    maximises = False

    def check_shape(self, shape: Sequence[int], size: int, role: str) -> None:
        if (count := math.prod(shape)) != size:
            advice = " For more equations than parameters, use ap.Moments." if count > size else ""
            raise ValueError(f"The {role} returns {count} equations for {size} parameters.{advice}")

    def scores_along(self, scores: Array, jacobian: Array) -> Array:
        return scores

    def invert(self, bread: Array, free: Array | None, whitener: Array | None) -> tuple[Array, Array]:
        bread = with_identity(bread, free)
        inverse = jnp.linalg.inv(bread)
        return inverse, _inflation(inverse, bread)


class SmallestMoments(Root):
    """The minimum of ‖`whitener`·Σψ‖². Without a whitener there must be a root."""

    def check_shape(self, shape: Sequence[int], size: int, role: str) -> None:
        if (count := math.prod(shape)) < size:
            raise ValueError(f"The {role} returns {count} moments, too few for {size} parameters.")

    def invert(self, bread: Array, free: Array | None, whitener: Array | None) -> tuple[Array, Array]:
        if whitener is None:
            return super().invert(bread, free, None)
        tall = whitener @ bread
        if free is not None:
            tall = jnp.concatenate([jnp.where(free[None, :], tall, 0.0), jnp.diag((~free).astype(float))])
        q, r = jnp.linalg.qr(tall)
        inverse = jax.scipy.linalg.solve_triangular(r, q[: len(whitener)].T @ whitener)
        return inverse, _inflation(inverse, bread)


MAXIMUM, SQUARES, ROOT, MOMENTS = Maximum(), SmallestSquares(), Root(), SmallestMoments()
