"""What is known to be smooth: JAX's operations by name, and whole functions by the place of their source.

Anything that is not listed here is not taken for smooth. So a list that is out of date costs time, and no more.
"""

import os
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from .interpreter import opened

# These only move the elements of their operands about.
REARRANGEMENTS = frozenset(
    {"broadcast_in_dim", "concatenate", "copy", "device_put", "name", "optimization_barrier", "pad", "reshape", "rev"}
    | {"slice", "split", "squeeze", "stack", "stage", "tile", "transpose", "unstack"}
)
# These do so too, at positions that their other operands give.
LOOKUPS = frozenset({"dynamic_slice", "dynamic_update_slice", "gather", "scatter"})
SUMS = frozenset({"add", "add_any", "cumsum", "reduce_sum", "scatter-add"})
DIFFERENCES = frozenset({"neg", "scatter-sub", "sub"})
PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "mul"})
CURVES = frozenset(
    {"acos", "acosh", "acospi", "asin", "asinh", "asinpi", "atan", "atanh", "atanpi", "cos", "cosh", "cospi", "sin"}
    | {"sinh", "sinpi", "tan", "tanh", "tanpi", "exp", "exp2", "exp2m1", "expm1", "log", "log1p", "log2", "log2p1"}
    | {"logistic", "cumlogsumexp", "cumprod", "reduce_prod", "scatter-mul", "div", "fma", "fmuladd", "integer_pow"}
    | {"one_minus_square", "polynomial", "square", "complex", "conj", "imag", "real", "fft", "digamma", "erf", "erfc"}
    | {"erf_inv", "igamma", "igamma_grad_a", "igammac", "lgamma", "polygamma", "regularized_incomplete_beta", "zeta"}
    | {"cholesky", "cholesky_update", "custom_linear_solve", "triangular_solve", "tridiagonal_solve"}
)
SMOOTH = REARRANGEMENTS | LOOKUPS | SUMS | DIFFERENCES | PRODUCTS | CURVES

_JAX = os.path.join(os.path.dirname(jax.__file__), "_src", "")
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")

# Functions that are pieced together from branches, and have a continuous derivative all the same. Each entry is the
# start of a file's path, and parts of the names of such functions in it, or "" for all of them.
_SMOOTH_FUNCTIONS = [
    (os.path.join(root, *path.split("/")), names)
    for root, path, names in [
        (_JAX, "scipy/special.py", [""]),
        (_JAX, "ops/special.py", ["logsumexp", "softmax"]),
        (_JAX, "nn/functions.py", ["softmax", "log1mexp", "squareplus"]),
        (_JAX, "lax/other.py", ["logaddexp"]),
        (_JAX, "numpy/ufuncs.py", ["logaddexp", "sinc"]),
        (_JAX, "numpy/linalg.py", ["solve", "det", "inv", "cholesky"]),
        (_JAX, "scipy/linalg.py", ["solve", "det", "inv", "cholesky", "expm"]),
        (_PACKAGE, "_functions/", [""]),
        (_PACKAGE, "_integration/", [""]),
        (_PACKAGE, "models/_robust.py", [""]),
        (_PACKAGE, "theory/_optimal_robust.py", [""]),
        (_PACKAGE, "", ["_smooth_"]),
    ]
]


def _library_frames(eqn: JaxprEqn) -> list[tuple[str, str]]:
    """The files and functions of JAX and of this package that made `eqn` or that it calls, innermost first."""
    frames = []
    if eqn.primitive.name == "custom_jvp_call":
        function, _, place = str(opened(eqn.params["call_jaxpr"]).debug_info.func_src_info).partition(" at ")
        frames.append((place, function))
    traceback: Any = eqn.source_info.traceback
    for frame in [] if traceback is None else traceback.frames:
        # Beyond the start of a trace lies whichever caller came first, because JAX reuses traces.
        if not frame.file_name.startswith((_JAX, _PACKAGE)) or "trace_to_jaxpr" in frame.function_name:
            break
        frames.append((frame.file_name, frame.function_name))
    return frames


def is_part_of_smooth_function(eqn: JaxprEqn) -> bool:
    return str(eqn.params.get("name")).startswith("_smooth_") or any(
        file.startswith(path) and any(name in function for name in names)
        for file, function in _library_frames(eqn)
        for path, names in _SMOOTH_FUNCTIONS
    )


def is_ours(eqn: JaxprEqn) -> bool:
    """Whether this package, and not the user, called the operation."""
    callers = (file for file, _ in _library_frames(eqn) if not file.startswith(_JAX))
    return next(callers, "").startswith(_PACKAGE)


def is_interpolation(eqn: JaxprEqn) -> bool:
    """Whether this is `jnp.interp(x, xp, fp)`, which takes the nearest `fp` outside the range of `xp`."""
    return eqn.params.get("name") == "_interp" and len(eqn.invars) == 3


def is_search(eqn: JaxprEqn) -> bool:
    """Whether this is `jnp.searchsorted(edges, x)`, which `jnp.digitize` also calls."""
    return eqn.params.get("name") == "searchsorted" and len(eqn.invars) == 2


def is_known_whole(eqn: JaxprEqn) -> bool:
    """Whether this is a call that is recognised by its name, and so must not be opened."""
    name = str(eqn.params.get("name"))
    return name.startswith("_smooth_") or name in ("expm", "hypot") or is_interpolation(eqn) or is_search(eqn)


def is_hypotenuse(eqn: JaxprEqn) -> bool:
    return eqn.params.get("name") == "hypot" and len(eqn.outvars) == 1
