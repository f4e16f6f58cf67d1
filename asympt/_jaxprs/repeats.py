"""Whether a function traces the same way twice. It does not if it draws from NumPy or Python, whose random numbers
become constants of the trace."""

from collections.abc import Callable, Hashable

from .digest import lasting_digest
from .interpreter import AnyJaxpr

# How often a function that has changed once must then stay the same. Even a coin is caught 15 times in 16.
_CONFIRMATIONS = 4


def fingerprint(jaxpr: AnyJaxpr) -> str:
    return lasting_digest(jaxpr, lambda value: type(value).__name__)


def is_repeatable(first: Hashable, again: Callable[[], Hashable]) -> bool:
    """Whether new traces have the fingerprint `first`, or else, as when the first has filled a cache, one another's."""
    second = again()
    return second == first or all(again() == second for _ in range(_CONFIRMATIONS))
