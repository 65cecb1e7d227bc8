"""A transformer block whose constructed weights make it execute one update.

The stream has a token for each variable and a last, flagged token for the controls. A group of p channels holds a
matrix, a row to a token. With E the one-hot group, a head with queries, keys and values (A, E, B) gives A B, and one
with (E, A, E) gives the transpose of A.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from cubit_jax.dag.update import Controls, State, squarings

# x, y, z and the names that start with `my_` are scratch: zero between blocks.
MATRICES = "index", "covariance", "mask", "weights", "x", "y", "z"
SCALARS = "flag", "alpha", *Controls._fields, "my_alpha", "my_rho", "my_gamma", "my_shrink", "my_diagonal", "my_h"
SCRATCH = "x", "y", "z", *(name for name in SCALARS if name.startswith("my_"))


def channels(p: int) -> dict[str, slice]:
    sizes = dict.fromkeys(MATRICES, p) | dict.fromkeys(SCALARS, 1)
    ends = np.cumsum(list(sizes.values())).tolist()
    return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def width(p: int) -> int:
    return len(MATRICES) * p + len(SCALARS)


def _side_by_side(matrices: Sequence[np.ndarray]) -> nnx.Param:
    return nnx.Param(jnp.asarray(np.hstack(matrices)))


class Head(nnx.Module):
    """(X Q)(X K)ᵀ(X V) Oᵀ: no softmax, normalisation or mask."""

    def __init__(self, *matrices: np.ndarray):
        self.query, self.key, self.value, self.out = (_side_by_side([matrix]) for matrix in matrices)

    def __call__(self, x: Array) -> Array:
        return (x @ self.query[...]) @ (x @ self.key[...]).T @ (x @ self.value[...]) @ self.out[...].T


class LinearAttention(nnx.Module):
    """Each head is (query, key, value, out)."""

    def __init__(self, *heads: tuple[np.ndarray, ...]):
        self.heads = nnx.List([Head(*head) for head in heads])

    def __call__(self, x: Array) -> Array:
        return sum((head(x) for head in self.heads[1:]), self.heads[0](x))


class Bilinear(nnx.Module):
    """(X L ⊙ X R) Oᵀ. Each group of hidden units is (left, right, out); a single column is repeated to fit."""

    def __init__(self, *units: tuple[np.ndarray, ...]):
        groups = zip(*(np.broadcast_arrays(*unit) for unit in units), strict=True)
        self.left, self.right, self.out = map(_side_by_side, groups)

    def __call__(self, x: Array) -> Array:
        return ((x @ self.left[...]) * (x @ self.right[...])) @ self.out[...].T


class Relu(nnx.Module):
    """relu(X U) Oᵀ. Each group of hidden units is (up, out)."""

    def __init__(self, *units: tuple[np.ndarray, ...]):
        self.up, self.out = map(_side_by_side, zip(*units, strict=True))

    def __call__(self, x: Array) -> Array:
        return jax.nn.relu(x @ self.up[...]) @ self.out[...].T


def construct(p: int) -> list[nnx.Module]:
    """The layers of a block. Each name is the matrix that selects its channels, so sums of names are weights too."""
    eye = np.eye(width(p), dtype=np.float32)  # Every weight is exact in float32.
    c = SimpleNamespace(**{name: eye[:, where] for name, where in channels(p).items()})
    e, w, x, y, z = c.index, c.weights, c.x, c.y, c.z
    variable = e.sum(1, keepdims=True)  # 1 on the variables' tokens, as c.flag is on the control token.
    copies = np.hstack([c.my_alpha, c.my_rho, c.my_gamma, c.my_shrink])
    rounds = squarings(p)

    def clear(*groups: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        """a − relu(a) + relu(−a) is exactly zero in floating point."""
        return [(sign * group, -sign * group) for group in groups for sign in (1, -1)]

    square = Bilinear((w, w, x / 2**rounds))  # x = B − I
    diagonal = Bilinear((x, e, c.my_diagonal))
    # x <- 2x + x², and y <- y + x + xy, so that in the end x = B^N − I and y = B^(N−1) − I.
    double_both = LinearAttention((x, e, np.hstack([e + x, e + y]), np.hstack([x, y])))
    double = LinearAttention((x, e, e + x, x))
    return [
        # Each variable copies the controls, and z = S W − S.
        LinearAttention(
            (variable, c.flag, np.hstack([c.alpha, c.rho, c.gamma, c.shrink]), copies), (c.covariance, e, w - e, z)
        ),
        square,
        *[double_both] * rounds,
        diagonal,
        Relu(*clear(x)),
        # my_h = h(W), and x = (B^(N−1))ᵀ.
        LinearAttention((variable, variable, c.my_diagonal, c.my_h), (e, e + y, e, x)),
        Relu(*clear(y)),
        Bilinear((w, x, 2 * y), (c.my_rho, c.my_h, c.my_alpha)),  # y = ∇h, and my_alpha = α + ρ h.
        Bilinear((c.my_alpha, y, z)),  # z is the whole gradient.
        Bilinear((c.my_gamma, z, -w)),
        Relu(*clear(x, y, z)),
        Relu((w - c.my_shrink, z), (-w - c.my_shrink, -z), *clear(w, copies, c.my_diagonal, c.my_h)),  # z = soft(W)
        Bilinear((c.mask, z, w), (c.gate, c.rho, c.my_rho)),  # W', and gate · ρ on the control token.
        square,
        *[double] * rounds,
        diagonal,
        LinearAttention((c.flag, variable, c.my_diagonal, c.my_h)),  # h(W') on the control token.
        Bilinear((c.my_rho, c.my_h, c.alpha)),
        Relu(*clear(x, z, c.my_rho, c.my_diagonal, c.my_h)),
    ]


class Executor(nnx.Module):
    """One block for p variables, from stream to stream, in the stream's type. Its weights depend on p alone."""

    def __init__(self, p: int):
        self.layers = nnx.List(construct(p))

    def __call__(self, stream: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            for layer in self.layers:
                stream = stream + layer(stream)
        return stream


def encode(state: State, controls: Controls) -> Array:
    """The stream, of shape [p + 1, width(p)]."""
    p = len(state.weights)
    where = channels(p)
    stream = jnp.zeros((p + 1, width(p)), state.weights.dtype)
    rows = {"index": jnp.eye(p), "covariance": state.covariance, "mask": state.mask, "weights": state.weights}
    for name, matrix in rows.items():
        stream = stream.at[:p, where[name]].set(matrix.astype(stream.dtype))
    return steer(stream.at[p, where["flag"]].set(1).at[p, where["alpha"]].set(state.alpha), controls)


def steer(stream: Array, controls: Controls) -> Array:
    """Writes ρ, γ, b and the gate into the control token. A controller writes nothing else."""
    where = channels(len(stream) - 1)
    return stream.at[-1, where["rho"].start : where["gate"].stop].set(jnp.array(controls, stream.dtype))


def decode(stream: Array) -> State:
    where = channels(len(stream) - 1)
    covariance, mask, weights = (stream[:-1, where[name]] for name in ("covariance", "mask", "weights"))
    return State(covariance, mask, weights, stream[-1, where["alpha"].start])


@jax.jit
def stack(block: Executor, stream: Array, schedule: Controls) -> Array:
    """The stream after each of a stack of tied blocks. Each field of `schedule` has one entry for each block."""
    return jax.lax.scan(lambda stream, controls: (block(steer(stream, controls)),) * 2, stream, schedule)[1]
