"""The base of this package's immutable pytree classes."""

from typing import TYPE_CHECKING

import equinox as eqx


class Record(eqx.Module):
    """A module whose bound methods are plain ones, not pytrees. Making those was a third of a small fit's time."""

    if not TYPE_CHECKING:
        __getattribute__ = object.__getattribute__
