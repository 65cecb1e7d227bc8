"""Other ways to compute Cubit, in PyTorch. timing.PyTorch calls these; each returns seconds, forward plus backward."""

import json
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from timing import queued_seconds, seconds
from torch import Tensor, nn
from torch.linalg import solve_triangular
from torch.nn import functional as F

GPU = torch.cuda.is_available()
RIDGE = 1e-3
torch.set_default_device("cuda" if GPU else "cpu")
torch.backends.cuda.matmul.allow_tf32 = True


def timed(run: Callable[[], Any], budget: float = 2.0) -> float:
    return queued_seconds(run, lambda _: torch.cuda.synchronize()) if GPU else seconds(run, budget)


def operands(shape: list[int], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [(0.55 * torch.randn(shape, dtype=dtype)).requires_grad_() for _ in range(3)]


def dense_solve(r: Tensor, b: Tensor, rhs: Tensor, ridge: Any) -> Tensor:
    eye = torch.eye(r.shape[-2])
    p = (r @ b.mT + torch.full_like(eye, -torch.inf).triu(1)).softmax(-1)
    return solve_triangular(p + ridge * eye, rhs, upper=False)


@torch.no_grad()
def three_passes(r: Tensor, b: Tensor, rhs: Tensor, g: Tensor, size: int) -> list[Tensor]:
    """The fastest public port's method: a solve by row strips, its transpose by column strips, then gradients."""
    length, ridge = r.shape[-2], RIDGE * torch.eye(size)
    future = torch.ones(size, size, dtype=torch.bool).triu(1)
    u, y, dr, db = (torch.zeros_like(r) for _ in range(4))
    lse, strips = torch.empty_like(r[..., :1]), [(lo, lo + size) for lo in range(0, length, size)]

    def row_strip(lo: int, hi: int) -> Tensor:
        scores = r[..., lo:hi, :] @ b[..., :hi, :].mT
        scores[..., lo:].masked_fill_(future, -torch.inf)
        return scores

    for lo, hi in strips:
        scores = row_strip(lo, hi)
        lse[..., lo:hi, :] = scores.logsumexp(-1, keepdim=True)
        p = (scores - lse[..., lo:hi, :]).exp()
        known = p[..., :lo] @ u[..., :lo, :]
        u[..., lo:hi, :] = solve_triangular(p[..., lo:] + ridge, rhs[..., lo:hi, :] - known, upper=False)
    for lo, hi in reversed(strips):
        pt = (b[..., lo:hi, :] @ r[..., lo:, :].mT - lse[..., lo:, :].mT).exp()
        known = pt[..., size:] @ y[..., hi:, :]
        y[..., lo:hi, :] = solve_triangular(pt[..., :size].triu() + ridge, g[..., lo:hi, :] - known, upper=True)
    for lo, hi in strips:
        p = (row_strip(lo, hi) - lse[..., lo:hi, :]).exp()
        dp = y[..., lo:hi, :] @ u[..., :hi, :].mT
        ds = p * ((p * dp).sum(-1, keepdim=True) - dp)
        dr[..., lo:hi, :] = ds @ b[..., :hi, :]
        db[..., :hi, :] += ds.mT @ r[..., lo:hi, :]
    return [u, dr, db, y]


def three_pass(shape: list[int]) -> float:
    """At its best block size, in float32, once it has agreed with autograd."""
    r, rhs, g = operands([1, 1, 128, shape[-1]])
    b = F.normalize(r, dim=-1).detach().requires_grad_()
    u = dense_solve(r, b, rhs, RIDGE)
    for got, want in zip(three_passes(r, b, rhs, g, 32), [u, *torch.autograd.grad(u, (r, b, rhs), g)], strict=True):
        assert (got - want).norm() < 1e-2 * want.norm()
    r, rhs, g = operands(shape)
    sizes = [size for size in ((64, 128, 256, 512) if GPU else (64, 128, 256)) if shape[2] % size == 0]
    return min(timed(partial(three_passes, r, F.normalize(r, dim=-1), rhs, g, size), 1) for size in sizes)


def flash(shape: list[int]) -> float:
    """Fused causal attention: cuDNN's in bfloat16 on a GPU."""
    qkv, kernels = operands(shape, torch.bfloat16 if GPU else torch.float32), nn.attention.SDPBackend
    with nn.attention.sdpa_kernel(kernels.CUDNN_ATTENTION if GPU else kernels.FLASH_ATTENTION):
        return timed(lambda: torch.autograd.grad(F.scaled_dot_product_attention(*qkv, is_causal=True), qkv, qkv[0]))


def fla_deltaformer(shape: list[int]) -> float | None:
    """The solve alone, from fla-core, which needs a GPU."""
    if not (GPU and find_spec("fla")):
        return None
    from fla.ops.deltaformer.parallel import ParallelDeltaformerFunction as Solve

    qkv = operands([shape[0], shape[2], shape[1], shape[3]], torch.bfloat16)
    inputs = *qkv, torch.rand_like(qkv[0][..., 0]).requires_grad_()
    return timed(lambda: torch.autograd.grad(Solve.apply(*inputs, 512, None), inputs, qkv[0]))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.norm, self.qkvr, self.rescale = nn.LayerNorm(width), linear(width, 4 * width), linear(width, heads)
        self.out, self.heads = linear(width, width), heads
        self.logs = nn.Parameter(torch.tensor([1, 1e-10, 0.5, 1.5]).log().view(4, 1, 1, 1).repeat(1, heads, 1, 1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), linear(width, 4 * width), nn.GELU("tanh"), linear(4 * width, width)
        )

    def forward(self, x: Tensor, turn: Tensor) -> Tensor:
        h, (scale, ridge, lower, span) = self.norm(x), self.logs.exp()
        q, k, v, r = self.qkvr(h).unflatten(-1, (4, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k, r = (
            torch.view_as_real(torch.view_as_complex(a.unflatten(-1, (-1, 2))) * turn).flatten(-2) for a in (q, k, r)
        )
        s = lower + span * self.rescale(h).mT[..., None].sigmoid()
        u = dense_solve(r, scale * F.normalize(r, dim=-1), s * v, ridge).contiguous()
        x = x + self.out(F.scaled_dot_product_attention(q, k, u, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def dense_step(layers: int, width: int, heads: int, length: int, vocab: int) -> float:
    """A whole AdamW step on one sequence, with the dense solve and fused attention."""
    blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
    embed, head = nn.Embedding(vocab, width), nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab, bias=False))
    params = list(nn.ModuleList([embed, blocks, head]).parameters())
    optimizer, tokens = torch.optim.AdamW(params, 6e-4, fused=True), torch.randint(vocab, (1, length + 1))
    angles = torch.arange(length)[:, None] * 1e4 ** -(torch.arange(0, width // heads, 2) / (width // heads))
    turn = torch.polar(torch.ones_like(angles), angles)

    def step() -> None:
        x = embed(tokens[:, :-1])
        for block in blocks:
            x = block(x, turn)
        optimizer.zero_grad()
        F.cross_entropy(head(x)[0], tokens[0, 1:]).backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return timed(step)


if __name__ == "__main__":
    for line in sys.stdin:
        name, *args = json.loads(line)
        result = globals()[name](*args)
        torch.cuda.empty_cache()
        print(json.dumps(result), flush=True)
