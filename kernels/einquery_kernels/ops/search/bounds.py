"""Why a pair that the screen rules out cannot be in the answer, and the constants of that argument.

Take `u` to be a row and `v` a probe, each less a fixed centre `c`, and for a cosine first scaled to length 1. Every
metric then rises or falls with the pair's *similarity*, `u . v + bias(u) + offset(v)`:

    metric      similarity        bias(u)       offset(v)
    INNER       x . y             u . c         v . c + c . c
    SQUARED     -|x - y|^2 / 2    -|u|^2 / 2    -|v|^2 / 2
    COSINE      the cosine        -|u|^2 / 2    1 - |v|^2 / 2

Biases and offsets come from float64. Only `u . v` is computed in low precision, and by Cauchy and Schwarz it is then
off by at most `error * |u| * |v|`. Any centre gives a true bound. One amid the rows gives a tight one, however far
from the origin they lie.

The screen is given a similarity that the answer's worst pair is known to reach: the threshold, or what `k` other rows
reach. It lowers that by a margin, so that a pair below it has a strictly worse score even after rounding, and keeps
every pair whose upper bound is not below it.

A vector that is not finite, or so long or short that this arithmetic could leave its range, is *irregular*. All of its
pairs are kept.
"""

LONGEST_SQUARED = 2.0**80  # the squared length of a regular vector. For a cosine, it is between these:
LONGEST_SQUARED_FOR_COSINE = 2.0**480
SHORTEST_SQUARED_FOR_COSINE = 2.0**-480
LEAST_LENGTH = 2.0**-40  # `|u|` and `|v|` count as at least this, which covers underflow
CENTRE_SHARE = 2.0**-20  # for INNER, `|v|` counts as at least this share of `|c|`, which covers the error of `u . c`

# The margin is the sum of three parts.
ROUNDING_MARGIN = 2.0**-21  # of the similarity, or of 1 for a cosine: more than the step between two float32 scores
FLOAT64_MARGIN = 2.0**-35  # of the size of the offset's terms: more than the error of a float64 sum of 2^16 products
LEAST_MARGIN = 2.0**-100

# On a GPU, `u` and `v` are scaled to length 1 and rounded to float16, which moves each element by 2^-11 of itself, or
# by 2^-25 near zero. Tensor cores multiply those exactly, and lose about 2^-23 of `|u| |v|` as they add each.
HALF_ERROR = 2.0**-10 + 2.0**-14
HALF_ERROR_PER_ELEMENT = 2.0**-22
BIAS_ERROR = 2.0**-20  # of the bias, which is held and added in float32


def float32_error(length: int) -> float:
    """For a float32 product in any order, of which the bias is one more term."""
    return (length + 8) * 2.0**-23
