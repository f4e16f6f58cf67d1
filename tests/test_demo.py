import re

import jax.numpy as jnp
import numpy as np

import asympt as ap
from asympt._demo import main


def test_tour(capsys):
    main()
    text = capsys.readouterr().out
    # Kennan's Weibull fit: a production surprise of 0.01 shortens a strike by about 9%.
    assert -9.5 < float(re.search(r"(?m)^iprod\s+(\S+)", text)[1]) < -9.1
    assert all(word in text for word in ("one-step", "MLE", "coverage", "Device", "fits per second"))


def test_a_million_cauchy_replicates():
    cauchy = ap.Model(lambda theta, y: -jnp.log(jnp.pi * (1 + (y - theta) ** 2)), support=ap.real)
    estimators = {
        "median": jnp.median,
        "one-step": lambda y: ap.one_step(cauchy, y, jnp.median(y)),
        "mle": lambda y: ap.fit(cauchy, y, jnp.median(y)),
    }
    study = ap.simulate(lambda key: cauchy.simulate(key, 0.0, 200), estimators, truth=0.0, reps=1_000_000)
    table = study.summary().set_index("estimator")
    variance, error = 200 * table["emp_se"] ** 2, 400 * table["emp_se"] * table["emp_se_mcse"]
    # The expected values are given to two decimals.
    assert np.all(np.abs(variance[["median", "one-step", "mle"]] - [2.49, 2.02, 2.02]) < 4 * error.max() + 0.005)
    assert table["failed"].max() < 10
