"""A computed number that carries its error."""

from typing import Any


class Number(float):
    """A float with the `error` that quadrature or Monte Carlo has left in it."""

    error: float

    def __new__(cls, value: Any, error: Any = 0.0) -> "Number":
        number = super().__new__(cls, value)
        number.error = float(error)
        return number
