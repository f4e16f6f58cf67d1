"""Local alternatives θ₀ + h/√n: reading h, and moving a law there."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from .._inputs.aliases import FlatParams, Params
from .._inputs.arguments import parameter_grid
from .._inputs.chart import Chart
from .._inputs.layout import Layout, ravel
from .._laws.aliases import Covariates
from .._laws.model import Model, require_model
from .._laws.model_law import ModelLaw, drawn_at, law_of, law_without_draws
from ._geometry import is_inside, require_tangent

Source = Callable[[Array, int, Any], Any]


def one_shift(layout: Layout, h: Any, what: str = "h") -> np.ndarray:
    """A flat shift from a tree like θ, a flat vector, or a dict of some names, the others being 0."""
    if isinstance(h, Mapping):
        flat = np.zeros(layout.size)
        positions, values = layout.select(h, what)
        flat[positions] = values
    else:
        flat, form = ravel(h, what)
        shapes = [shape for _, shape, _ in form.blocks]
        own = [shape for _, shape, _ in layout.blocks]
        if shapes != own and shapes != ([(layout.size,)] if layout.size > 1 else [()]):
            raise ValueError(
                f"`{what}` must be shaped like the parameters {list(layout.names)[:9]}, or be a dict of some of them."
            )
    if not np.isfinite(flat).all():
        raise ValueError(f"`{what}` must hold finite numbers.")
    return flat


def shifts(layout: Layout, h: Any) -> tuple[np.ndarray, bool]:
    """Flat shifts as rows, from one shift or from a list of them; and whether it was one."""
    try:
        return one_shift(layout, h)[None], True
    except ValueError as error:
        try:
            grid, form = parameter_grid(h, "h")
            return np.array([one_shift(layout, form.unravel(point)) for point in grid]), False
        except (TypeError, ValueError):
            raise error from None


def alternatives(chart: Chart, theta: FlatParams, steps: np.ndarray, n: float, rate: float = 0.5) -> np.ndarray:
    """θ + h/n^rate for each row h of `steps`."""
    require_tangent(chart, theta, steps)
    points = theta + steps / float(n) ** rate
    for step, point in zip(steps, points, strict=True):
        if not is_inside(chart, point):
            raise ValueError(f"At n = {n:g}, h = {step.tolist()} takes the parameters outside their domain.")
    return points


def moved(law: ModelLaw, theta: np.ndarray) -> ModelLaw:
    """The law at another θ, fit for expectations."""
    if law.density is None:
        return law_of(law.model, law.program.layout.unravel(theta), law.covariates)
    return dataclasses.replace(law, theta=theta)


def sampling_law(model: Model, theta: Params, covariates: Covariates) -> ModelLaw:
    """The law to draw from."""
    require_model(model)
    return law_without_draws(model, theta, covariates)


def traced_source(law: ModelLaw) -> Source:
    """`draw(key, n, theta)`, which does not refer to the law's own θ."""
    family = drawn_at(law, None)
    return lambda key, n, theta: drawn_at(family, theta).draw(key, n)
