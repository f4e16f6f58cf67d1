"""Names for the forms in which a law may be given."""

from typing import Any, TypeAlias

LawLike: TypeAlias = Any
"""A `Law`, or a data set whose rows are equally likely."""

Covariates: TypeAlias = Any
"""A regression's covariates: a data set, a `Law` of rows, or a dict of independent columns. Otherwise None."""

Support: TypeAlias = Any
"""The set that a response ranges over: a domain, or a function of θ, or of θ and the row, that gives one."""

Given: TypeAlias = Any
"""One row's values of the covariates that a density or a sampler reads, as a tuple; or columns of those."""
