"""Models that several test files share, so that each is compiled once."""

import jax.numpy as jnp
import numpy as np

import asympt as ap

cauchy = ap.Model(lambda theta, y: -jnp.log(jnp.pi * (1 + (y - theta) ** 2)), support=ap.real)
normal = ap.Model(lambda t, y: -0.5 * (y - t) ** 2 - 0.5 * np.log(2 * np.pi), support=ap.real)
cells = ap.Model(lambda p, y: jnp.log(p[y]), constraints=ap.simplex, support=ap.finite([0, 1, 2]))
