"""Refuses a function of grouped data that counts the padding as data."""

from .._inputs.data import MASK, Table
from .._inputs.grouped import Mask
from .._solving.program import Program


def require_mask_read(program: Program, table: Table) -> None:
    read = [position for position, _ in program.trace.reads]
    for position, column in enumerate(table.columns):
        if isinstance(column, Mask) and column.padded and position not in read:
            raise ValueError(
                f"The groups differ in size, but the {program.role} does not read row[{MASK!r}], so it would count "
                f"the padding as data. Sum a group's terms as jnp.sum(jnp.where(row[{MASK!r}], terms, 0))."
            )
