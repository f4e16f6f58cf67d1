"""The thresholds of the solvers for smooth functions, each with its reason.

A *distance* is the squared length of a step in standard errors. A *magnitude* is the sum of the terms' absolute
values, of which the value's rounding error is a small multiple of ε. An *inflation* is a variance inflation factor.
"""

# Where large terms cancel, as they do for counts of 10⁹, rounding keeps the gradient from vanishing. A definite maximum
# is then accepted with a Newton step of up to this many standard errors.
NOISY_STEP = 1e-3

# The fast solver (newton.py).

# Regular problems take 4 to 12 passes. One that needs more is better served by the fallback solver.
MAX_PASSES = 40
# For this many passes an indefinite Hessian is replaced by its diagonal, and that step shortened by this factor.
CAUTIOUS_PASSES, CAUTIOUS_STEP = 10, 0.7
# The longest step in the log or logit of a bounded parameter, beyond which the quadratic model says little.
MAX_BOUNDED_STEP = 2.5
# Above this inflation the Hessian has too few digits to tell a maximum from a ridge.
FAST_INFLATION = 1e7
# The share by which the inverse bread may change between two points for the curvature to count as steady. A bread
# that comes from part of the rows need only be of the same size.
STEADY_DRIFT, SUBSAMPLE_DRIFT = 0.02, 0.5
# A step from within the first distance to within the second is a gain, even if rounding in the value hides it.
NEAR_TOP, NEARER_TOP = 1e-2, 1e-4
# Within this distance every step is taken, and a Hessian that is not sound will not become so.
AT_TOP = 1e-8
# A point within this distance whose curvature has been seen only once is compared with another, this many standard
# errors away, plus this share of its size in case the errors are nothing.
UNPROVEN, PROBE_ERRORS, PROBE_SHARE = 1e-12, 1e-5, 1e-13
# The least standard error of an equation's root, as a share of its size, since an exact fit has none.
LEAST_ERROR = 1e-6
# The last step must be within this distance by the sandwich too.
SANDWICH_DISTANCE = 1e-12
# Broyden's update is skipped if it would stretch the inverse bread tenfold.
SECANT_CURVATURE = 0.1
# Anderson's correction needs this much curvature along the last move, and goes at most this many moves.
ANDERSON_CURVATURE, ANDERSON_REACH = 0.05, 3
# A subsample has at least this many rows, and this many for each parameter, which gives its bread to about 15%.
SUBSAMPLE_ROWS, SUBSAMPLE_ROWS_EACH = 4096, 40
# It takes every k-th row, for an odd k in this range, and repays its compilation from this many rows times parameters.
MIN_STRIDE, MAX_STRIDE, LARGE_SAMPLE = 5, 31, 2**19
# Its solution is only a start, so this distance for each parameter is near enough.
SUBSAMPLE_DISTANCE = 0.3
# From this many parameters on, the bread costs several times as much as the score.
MANY_PARAMETERS = 12

# The trust region (trust_region.py).

# Narrow curved valleys take some hundreds of trials.
MAX_TRIALS = 1000
# Ratios of the gain to the expected gain at which a step is accepted, keeps the radius, and widens it: the usual ones,
# as in Moré (1978).
ACCEPT_RATIO, KEEP_RATIO, GROW_RATIO = 1e-4, 0.25, 0.75
# A gain below this share of the magnitude is lost in rounding.
LOST_GAIN = 1e-11
# Values that differ by less than this share of the magnitude count as equal. It allows for rounding in long sums.
SAME_VALUE = 1e-9
# A step that is expected to gain this share of one row's term, and loses no more, is judged by whether the gradient
# falls by the second factor. Terms that cancel inside have more rounding error than their magnitude shows.
SMALL_GAIN, GRADIENT_FALL = 1e-3, 0.1
# A climb ends when it expects this share of the magnitude, which is about the square of the gradient's rounding error.
NO_GAIN = 1e-29
# An eigenvalue below the first share of the largest is rounding error, and none is taken as less than the second.
FLAT_EIGENVALUE, LEAST_EIGENVALUE = 1e-13, 1e-15
# Along a flat direction, a slope below this multiple of the root of the magnitude is rounding error too.
FLAT_SLOPE = 1e-9
# One step leaves at least this share of the way to a bound, where the function may not be finite.
BOUND_MARGIN = 1e-3
# The least factor by which the remembered scales shrink in one step, squared.
FASTEST_FADE = 1e-4

# The fallback solver (search.py, restarts.py).

# From the start, from a point near the first end, and from a point near the start.
ATTEMPTS = 3
# The last attempt begins with steps this much shorter, in case the first steps were what led astray.
LAST_CAUTION = 1e-2
# A curvature whose root is below this share of the largest that was met has vanished, and gives no scale.
VANISHED_SCALE = 1e-9
# A parameter is on a bound if reaching it would change the value by this share of the magnitude, and it has come
# this close, as a share of the way that it has gone, or this close in the function's own scale.
BOUND_GAIN, BOUND_SHARE, BOUND_SCALE = 1e-10, 1e-4, 1e-10
# It is held there unless its slope inwards, in its own scale, exceeds this multiple of the root of the magnitude.
PULL = 1e-4
# A search ends once whitening, by at most this stretch, has made the curvature the identity within this factor, and the
# squared slope is below this share of the magnitude. For equations the merit function must also be within this of 0.
CLEAR_STRETCH, CLEAR_CURVATURE, CLEAR_SLOPE, CLEAR_ROOT = 1e5, 2, 1e-16, 1e-12
# A parameter has no effect if a move of its own size changes the value by this share of the magnitude.
IDLE = 1e-12
# A weight may have switched others off if it has this share of its way to a bound left.
EMPTIED = 1e-6
# Parameters without effect are given new values only if that takes at most this many values of the function a round.
MAX_REVIVAL_VALUES = 2000
# A copied value is set off by this share of what one row can tell apart, because an exact copy would be a saddle.
COPY_OFFSET = 0.4
# Rounding error beside a bound is measured over this share of the gap, too little for any true third difference, at
# up to this many gaps, each a tenth of the last.
NOISE_STEP, NOISE_LEVELS = 1e-5, 16
# The function has levelled off there if the last tenth changed it by this share of its magnitude.
LEVELLED = 1e-3

# The verdict (verdict.py).

# Inflations: from the first, rounding could pass for curvature; from the second, it does.
SUSPECT_INFLATION, SINGULAR_INFLATION = 1e10, 1e24
# Newton's step at a stationary point is below this many standard errors.
STATIONARY_STEP = 1e-5
# The function is probed this many standard errors away, and is quadratic if it drops as predicted within this factor.
PROBES, QUADRATIC_FACTOR = (0.02, 0.5), 5
# A curved valley fails that. Its maximum is still definite if the Hessian predicts the gradient within the first share,
# over this many of Newton's steps and at least `STATIONARY_STEP`. Kantorovich's theorem asks the same.
DEFINITE_ERROR, DEFINITE_STEPS = 0.05, 30
# The same test over this many standard errors serves where rounding spoils the values, and the gradient nearby.
DEFINITE_REACH = 0.1
# A fall of this share of the magnitude is more than rounding error.
REAL_DROP = 1e-12
# Standard errors are taken as at least this share of the parameters' size, since an exact fit has none.
LEAST_REACH = 1e-10
# A parameter collapses on a bound if it has this share of its way left, and that still promises this gain.
COLLAPSE_SHARE, COLLAPSE_GAIN = 1e-8, 1e-3
# At a root each equation is below this many of its standard errors.
ROOT_ERRORS = 1e-5
