"""Finds the few scalars through which the parameters act: linear predictors, and lone parameters."""

from dataclasses import dataclass

from .graph import FLOAT, THETA, Graph, Node, upstream


@dataclass(frozen=True)
class Predictor:
    """`node` = offset + Σ coefficients·θ[parameters], where neither offset nor coefficients involve θ."""

    node: Node
    parameters: tuple[int, ...]
    coefficients: tuple[Node, ...]
    offset: Node

    @property
    def is_parameter(self) -> bool:
        return self.node.op == "input"


def _moving(node: Node) -> list[Node]:
    return [arg for arg in node.args if arg.reads & THETA]


def _affine_forms(graph: Graph, outputs: list[Node], in_parameters: bool) -> dict[Node, dict[int | None, Node]]:
    """For each node that is affine in θ, its coefficients by parameter, and under None its offset."""
    forms: dict[Node, dict[int | None, Node]] = {}
    for node in upstream(outputs, _moving):
        moving = _moving(node)
        if not node.reads & THETA or node.dtype != FLOAT or any(arg not in forms for arg in moving):
            continue
        if node.length or (in_parameters and node.op != "input"):
            continue
        parts = [forms.get(arg) or {None: arg} for arg in node.args]
        if node.op == "input":
            forms[node] = {node.detail[-1]: graph.one}
        elif node.op == "mul" and len(moving) == 1:
            (factor,) = (arg for arg in node.args if arg not in forms)
            forms[node] = {key: graph.mul(factor, value) for key, value in forms[moving[0]].items()}
        elif node.op in ("add", "where"):
            *condition, a, b = parts
            given = [part[None] for part in condition]
            forms[node] = {
                key: graph.apply(node.op, *given, a.get(key, graph.zero), b.get(key, graph.zero)) for key in a | b
            }
    return forms


def find_predictors(graph: Graph, outputs: list[Node], in_parameters: bool = False) -> list[Predictor]:
    """Affine nodes that separate `outputs` from θ, with no sum of several parameters inside two of them."""
    forms = _affine_forms(graph, outputs, in_parameters)
    # For each node, the sums of several parameters that it is built from, as the bits of an integer.
    sums: dict[Node, int] = {}
    for node, form in forms.items():
        sums[node] = (1 << len(sums)) * (len(form.keys() - {None}) > 1)
        for arg in _moving(node):
            sums[node] |= sums[arg]

    waiting = {node for node in upstream(outputs, lambda n: () if n in forms else _moving(n)) if node in forms}
    kept: list[Node] = []
    while waiting:
        node = max(waiting, key=lambda n: n.id)
        waiting.remove(node)
        shared = any(sums[node] & sums[other] for other in waiting)
        if node.op == "input" or (sums[node] and len(_moving(node)) > 1 and not shared):
            kept.append(node)
        else:
            waiting.update(_moving(node))

    predictors = []
    for node in kept:
        parameters = tuple(sorted(key for key in forms[node] if key is not None))
        coefficients = tuple(forms[node][key] for key in parameters)
        predictors.append(Predictor(node, parameters, coefficients, forms[node].get(None, graph.zero)))
    return sorted(predictors, key=lambda predictor: predictor.parameters)
