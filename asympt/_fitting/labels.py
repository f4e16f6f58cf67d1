"""Names coefficients after the columns that they multiply."""

from collections.abc import Iterator
from typing import Any

from .._derivatives.graph import ROW
from .._inputs.data import Column, Table
from .._solving.program import Program


def _from_predictors(program: Program, table: Table) -> Iterator[tuple[int, str]]:
    for predictor in program.formula.predictors if program.formula else ():
        for position, node in zip(predictor.parameters, predictor.coefficients, strict=True):
            if node.op == "input" and node.reads == ROW:
                parts = table.columns[program.trace.reads[node.detail[1]][0]].parts
                if parts:
                    yield position, parts[node.detail[2] % len(parts)].name


def _from_products(program: Program, table: Table) -> Iterator[tuple[int, str]]:
    """Without a formula: where the trace multiplies a gathered column by a stretch of θ."""
    jaxpr, reads = program.trace.jaxpr, program.trace.reads
    gathered = {id(var): table.columns[i].parts for var, (i, _) in zip(jaxpr.invars[-len(reads) :], reads, strict=True)}
    stretches: dict[int, Any] = {id(jaxpr.invars[0]): range(program.layout.size)}
    for eqn in jaxpr.eqns:
        ids = [id(var) for var in eqn.invars]
        if eqn.primitive.name == "slice" and ids[0] in stretches and eqn.params["strides"] is None:
            first, last = eqn.params["start_indices"][0], eqn.params["limit_indices"][0]
            stretches[id(eqn.outvars[0])] = stretches[ids[0]][first:last]
        elif eqn.primitive.name == "dot_general":
            for side, axes in enumerate(eqn.params["dimension_numbers"][0]):
                last_axis = tuple(axes) == (eqn.invars[side].aval.ndim - 1,)
                if gathered.get(ids[side]) and ids[1 - side] in stretches and last_axis:
                    yield from zip(stretches[ids[1 - side]], (part.name for part in gathered[ids[side]]), strict=True)


def parameter_labels(program: Program, table: Table) -> tuple[str, ...]:
    """The parameters' names, with `beta[1]` as `beta[age]` where it multiplies just that named column."""
    found: dict[int, set[str]] = {}
    # Case weights are read as one more column, which the table does not have.
    table = Table(None, (*table.columns, Column("weights", None, (table.n,))))
    for position, name in (_from_predictors if program.formula else _from_products)(program, table):
        found.setdefault(position, set()).add(name)
    labels = list(program.layout.names)
    for position, columns in found.items():
        stem, _, index = labels[position].rpartition("[")
        if len(columns) == 1 and stem and index.endswith("]"):
            labels[position] = f"{stem}[{','.join([*columns, *index[:-1].split(',')[1:]])}]"
    return tuple(labels) if len(set(labels)) == len(labels) else program.layout.names
