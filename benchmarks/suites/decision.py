"""Minimax rules on 200 parameters, 200 actions and 26 outcomes, beside the whole linear program given to HiGHS."""

import numpy as np
from scipy import optimize, sparse, stats

import asympt as ap

from ..timing import Row, best_seconds

_GRID = np.linspace(0, 1, 200)


def _binomial():
    return stats.binom.pmf(np.arange(26), 25, _GRID[:, None]), (_GRID[:, None] - _GRID) ** 2


def _unstructured():
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.ones(26), 200), rng.random((200, 200))


def _whole_program(probs, loss, method, presolve):
    (count, outcomes), actions = probs.shape, loss.shape[1]
    risks = np.column_stack([(probs[:, :, None] * loss[:, None, :]).reshape(count, -1), -np.ones(count)])
    sums = sparse.hstack([sparse.kron(sparse.eye_array(outcomes), np.ones((1, actions))), np.zeros((outcomes, 1))])
    cost = np.append(np.zeros(outcomes * actions), 1.0)
    return optimize.linprog(
        cost, risks, np.zeros(count), sums, np.ones(outcomes), method=method, options={"presolve": presolve}
    ).fun


def _measure(name, probs, loss):
    settings = [(method, presolve) for method in ("highs-ds", "highs-ipm") for presolve in (False, True)]
    best = min(settings, key=lambda chosen: best_seconds(lambda: _whole_program(probs, loss, *chosen), 1))
    found = ap.decision.minimax(probs, loss)
    return Row(
        f"minimax, {name}, 200 x 200 x 26",
        "SciPy linprog",
        best_seconds(lambda: ap.decision.minimax(probs, loss)),
        best_seconds(lambda: _whole_program(probs, loss, *best)),
        abs(found.risk - _whole_program(probs, loss, *best)),
        {"settings": f"{best[0]}, presolve={best[1]}", "certified_gap": found.upper - found.lower},
    )


def run(options):
    for name, tables in {"binomial": _binomial, "unstructured": _unstructured}.items():
        if not options.only or name in options.only:
            yield _measure(name, *tables())
