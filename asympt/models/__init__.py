"""Ready models. Each function returns a problem with a start: `ap.fit(model, data, model.start)`."""

from ._causal import aipw, ipw, iv
from ._continuous import beta, cauchy, gamma, gev, laplace, linear, normal, student_t, weibull
from ._dependent import ar, cox, garch
from ._discrete import logistic, multinomial, negative_binomial, ordinal, poisson, probit
from ._formulas import design, fit_formula
from ._limited import censored, tobit, truncated
from ._mixture import normal_mixture
from ._quantile import Ker, Nid, quantile
from ._robust import huber, leverage_weights, mallows, tukey

__all__ = [
    "Ker",
    "Nid",
    "aipw",
    "ar",
    "beta",
    "cauchy",
    "censored",
    "cox",
    "design",
    "fit_formula",
    "gamma",
    "garch",
    "gev",
    "huber",
    "ipw",
    "iv",
    "laplace",
    "leverage_weights",
    "linear",
    "logistic",
    "mallows",
    "multinomial",
    "negative_binomial",
    "normal",
    "normal_mixture",
    "ordinal",
    "poisson",
    "probit",
    "quantile",
    "student_t",
    "tobit",
    "truncated",
    "tukey",
    "weibull",
]
