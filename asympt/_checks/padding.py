"""Refuses a function of grouped data whose result depends on the padding.

Each group's term is computed again with other numbers in its padded cells, and with one more such cell. The first
shows a sum or a softmax that takes them in, and the second a `mean` or a `len` that counts them.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.staging import is_traced, staged
from .._derivatives.tracing import Trace, trace
from .._inputs.aliases import FlatParams
from .._inputs.data import MASK, Column, PaddedGroups, Table, list_rows
from .._jaxprs.means import with_means_miscounted
from .._solving.goals import SQUARES
from .._solving.objective import Objective
from .._solving.program import Program
from .points import nearby

# A change of this share of a term is more than rounding, or an adaptive solver's other choice of steps, can explain.
_TOLERANCE = 1e-7
_REMEDY = (
    f"Sum a group's terms as jnp.sum(jnp.where(row[{MASK!r}], terms, 0)), take its size as row[{MASK!r}].sum() "
    f"and not from len or mean, and give where=row[{MASK!r}] to a softmax or logsumexp."
)


def _padded_columns(table: Table) -> tuple[int, set[int]] | None:
    """Where in `table` the mask and all the columns of the groups lie, if it has padding."""
    positions = table.treedef.unflatten(range(len(table.columns)))
    for node in jax.tree.leaves(positions, is_leaf=lambda node: isinstance(node, PaddedGroups)):
        if isinstance(node, PaddedGroups):
            shape = table.columns[node[MASK]].shape
            return node[MASK], {i for i in jax.tree.leaves(node) if table.columns[i].shape[:2] == shape}
    return None


def _mask_is_unread(program: Program, table: Table) -> bool:
    found = _padded_columns(table)
    return found is not None and found[0] not in dict(program.trace.reads)


def require_mask_read(program: Program, table: Table) -> None:
    if _mask_is_unread(program, table):
        raise ValueError(
            f"The groups differ in size, but the {program.role} does not read row[{MASK!r}], so it would count "
            f"the padding as data. {_REMEDY}"
        )


def _for_longer_groups(objective: Objective, grouped: set[int]) -> tuple[Trace, tuple[Any, ...]] | None:
    """The function traced for groups of one more cell, and what it captures, unless it is tied to their length."""
    program = objective.program
    source, blank = program.origin

    def longer(column: Column) -> Column:
        shape = (column.shape[0], column.shape[1] + 1, *column.shape[2:])
        return Column(column.name, np.broadcast_to(np.zeros((), column.exact_dtype), shape), shape)

    table = Table(blank.treedef, tuple(longer(c) if i in grouped else c for i, c in enumerate(blank.columns)))
    try:
        (now, _), (traced, captured) = (
            trace(source.function, program.layout, each, program.role, whole=program.whole_sample)
            for each in (blank, table)
        )
    except Exception:
        # The function may refuse the new length in any way, as it does if it has a parameter for each position.
        return None
    if now is not program.trace and now.identity != program.trace.identity:
        # The function has changed since the fit was made.
        return None
    same_terms = traced.shape == program.trace.shape or program.goal == SQUARES
    if not same_terms or traced.reads != program.trace.reads or len(captured) != len(objective.captured):
        return None
    # Captured values must come from the objective, which is passed anew at each call, unless they have grown too.
    pairs = list(zip(objective.captured, captured, strict=True))
    if any(old.shape != new.shape and is_traced(new) for old, new in pairs):
        return None
    return traced, tuple(old if old.shape == new.shape else new for old, new in pairs)


def _with_other_means(objective: Objective, mask_column: int) -> Trace:
    """For a function that is tied to one length: its trace, with its masked means taken as over one more cell."""
    traced, length = objective.program.trace, objective.columns[mask_column].shape[1]
    if length == 2:
        # A sum that is halved, as a normal log-density's is, cannot be told from a mean of two.
        return traced
    argument = len(traced.jaxpr.invars) - len(traced.reads) + mask_column
    return dataclasses.replace(traced, jaxpr=with_means_miscounted(traced.jaxpr, argument, length))


def _refilled(column: Array, sizes: Array, longer: bool) -> Array:
    """`column` with each group's padding, and if `longer` one more cell, copied from its last cell, not its first.

    Real cells keep the function finite, and a group's own leave its maximum, or a constant column's mean, as it was.
    """
    groups, steps = jnp.arange(len(column)), jnp.arange(column.shape[1] + longer)
    cells = jnp.minimum(steps[None, :], sizes[:, None] - 1)
    if longer:
        return column[groups[:, None], cells]
    # A group of one has no other cell, so it borrows one from the next group.
    borrows = (sizes[:, None] == 1) & (steps[None, :] > 0)
    return column[jnp.where(borrows, jnp.roll(groups, -1)[:, None], groups[:, None]), cells]


@staged
def _affected(objective: Objective, theta: Array) -> Array:
    """Which terms depend on the padding."""
    program = objective.program
    found = _padded_columns(program.origin[1])
    assert found is not None
    (mask_position, grouped), positions = found, [position for position, _ in program.trace.reads]
    longer = _for_longer_groups(objective, grouped)
    other_trace, captured = longer or (_with_other_means(objective, positions.index(mask_position)), objective.captured)
    other = dataclasses.replace(program, trace=other_trace, formula=None, derivatives=None)

    def of_part(part: Objective) -> Array:
        mask = jnp.asarray(part.columns[positions.index(mask_position)])
        sizes = jnp.sum(mask != 0, 1)

        def changed(position: int, column: Array) -> Array:
            if position == mask_position:
                return mask if longer is None else jnp.pad(mask, ((0, 0), (0, 1)))
            return _refilled(jnp.asarray(column), sizes, longer is not None) if position in grouped else column

        columns = tuple(map(changed, positions, part.columns))
        probe = dataclasses.replace(part, program=other, captured=captured, columns=columns)
        plain, moved = (each.terms(theta).reshape(part.length, -1) for each in (part, probe))
        # Where either is not finite, a masked term may have been multiplied by 0, and nothing can be concluded.
        finite = jnp.isfinite(plain) & jnp.isfinite(moved)
        typical = jnp.mean(jnp.where(finite, jnp.abs(plain), 0.0), 0)
        differs = jnp.any(finite & (jnp.abs(moved - plain) > _TOLERANCE * (jnp.abs(plain) + typical)), 1)
        return differs if program.whole_sample else differs & (sizes < mask.shape[1])

    affected = objective.rows_in_chunks(of_part, len(theta))
    return affected if objective.weights is None else affected & (objective.weights != 0)


def has_padding_in_result(objective: Objective, u: Array) -> Array | bool:
    """Whether the padding reaches the result at the point `u` of the box. It is plain False if there is none."""
    program, chart = objective.program, objective.program.chart
    if _padded_columns(program.origin[1]) is None:
        return False
    if _mask_is_unread(program, program.origin[1]):
        return jnp.array(True)
    # A variance of 0 hides from the value what its score still sees.
    return jnp.any(_affected(objective, nearby(chart, u, (u == chart.lower) | (u == chart.upper))))


@staged
def _affected_near(objective: Objective, theta: FlatParams) -> Array:
    chart = objective.program.chart
    return _affected(objective, nearby(chart, chart.coordinates(theta)))


def refuse_padding_in_result(objective: Objective, theta: FlatParams, n: int) -> None:
    """Raises, naming groups among the first `n`, if the padding reaches the result near a concrete `theta`."""
    program = objective.program
    if _padded_columns(program.origin[1]) is None:
        return
    require_mask_read(program, program.origin[1])
    if (bad := np.asarray(_affected_near(objective, np.asarray(theta)))).any():
        where = list_rows(bad, "term") if program.whole_sample else list_rows(bad[:n], "group")
        raise ValueError(
            f"The groups differ in size, and the {program.role} depends on their padding, in {where}. {_REMEDY}"
        )
