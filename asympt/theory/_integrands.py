"""Functions of a row that a problem gives rise to, in the form that a law integrates."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from .._compiling.record import Record
from .._inputs.aliases import FlatParams, Row
from .._inputs.layout import Layout
from .._integration.landmarks import zeros_of
from .._laws.base import Law, RowFunction
from .._laws.density import turning_lines
from .._laws.model_law import table_of
from .._numerics.linalg import irregular
from .._solving.prepare import prepare
from .._solving.problems import Problem
from .._solving.program import Program
from .._solving.special_values import across_special_values


class Terms(Record):
    """A problem's term and score, as functions of flat θ and a whole row."""

    program: Program = eqx.field(static=True)
    captured: tuple[Array, ...]

    def inputs(self, row: Row) -> Any:
        leaves = jax.tree.leaves(row)
        return self.captured, [jnp.asarray(leaves[place]).astype(dtype) for place, dtype in self.program.trace.reads]

    def term(self, theta: Array, row: Row) -> Array:
        return self.program.term(theta, self.inputs(row))

    def score(self, theta: Array, row: Row) -> Array:
        """ψ: the gradient of a maximand, or the equations themselves."""
        if not self.program.maximises:
            return self.term(theta, row)
        inputs = self.inputs(row)
        return across_special_values(self.program, inputs, theta, lambda at: jax.grad(self.program.term)(at, inputs))

    def knots(self, theta: Array, row: Row, position: int) -> Array:
        read = [place for place, _ in self.program.trace.reads]
        if position not in read:
            return jnp.zeros(0)
        return zeros_of(turning_lines(self.program, read.index(position)), theta, self.inputs(row))


def terms_under(problem: Problem, layout: Layout, law: Law) -> Terms:
    return Terms(*prepare(problem, layout, table_of(law)))


class AtTheta(RowFunction):
    terms: Terms
    theta: FlatParams

    def knots(self, row: Row, position: int) -> Array:
        return self.terms.knots(self.theta, row, position)


class Scores(AtTheta):
    """Rows ψ, ψ², and the derivative of ψ along `direction`, which makes quadrature find the jumps in a Hessian."""

    direction: Any

    def __call__(self, row: Row) -> Array:
        psi, slope = jax.jvp(lambda theta: self.terms.score(theta, row), (self.theta,), (self.direction,))
        return jnp.stack([psi, psi * psi, slope])


class Meat(AtTheta):
    def __call__(self, row: Row) -> Array:
        psi = self.terms.score(self.theta, row)
        return jnp.outer(psi, psi)


class Influence(AtTheta):
    """`matrix`·ψ."""

    matrix: Any

    def __call__(self, row: Row) -> Array:
        return self.matrix @ self.terms.score(self.theta, row)


class Contrast(AtTheta):
    """The term at θ, less for a maximand the term at `reference` if `relative`."""

    reference: Any
    relative: Any

    def __call__(self, row: Row) -> Array:
        value = self.terms.term(self.theta, row)
        if not self.terms.program.maximises:
            return value
        # Two compiled copies of one term may round differently, and no quadrature can settle that noise.
        apart = jnp.any(self.theta != self.reference).astype(float)
        return jnp.where(self.relative, apart * (value - self.terms.term(self.reference, row)), value)

    def knots(self, row: Row, position: int) -> Array:
        return jnp.concatenate([self.terms.knots(theta, row, position) for theta in (self.theta, self.reference)])


def probe_direction(steps: Any) -> Any:
    return steps * irregular(len(steps))
