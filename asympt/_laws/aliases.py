"""Names for the forms in which a law may be given."""

from typing import Any, TypeAlias

LawLike: TypeAlias = Any
"""A `Law`, or a data set whose rows are equally likely."""

Covariates: TypeAlias = Any
"""A regression's covariates: a data set, a `Law` of rows, or a dict of independent columns. Otherwise None."""
