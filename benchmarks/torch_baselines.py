"""Other ways to compute Cubit, in PyTorch. timing.PyTorch calls these; each returns seconds, forward plus backward."""

import json
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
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


def row_strip(r: Tensor, b: Tensor, lo: int, hi: int) -> Tensor:
    scores = r[..., lo:hi, :] @ b[..., :hi, :].mT
    scores[..., lo:].masked_fill_(torch.ones(hi - lo, hi - lo, dtype=torch.bool).triu(1), -torch.inf)
    return scores


class ThreePass(torch.autograd.Function):
    """The fastest public port's method: a solve by row strips, its transpose by column strips, then gradients."""

    @staticmethod
    def forward(ctx: Any, r: Tensor, b: Tensor, rhs: Tensor, size: int) -> Tensor:
        u, lse = torch.zeros_like(rhs), torch.empty_like(r[..., :1])
        ctx.ridge, ctx.strips = RIDGE * torch.eye(size), [(lo, lo + size) for lo in range(0, r.shape[-2], size)]
        for lo, hi in ctx.strips:
            scores = row_strip(r, b, lo, hi)
            lse[..., lo:hi, :] = scores.logsumexp(-1, keepdim=True)
            p = (scores - lse[..., lo:hi, :]).exp()
            known = p[..., :lo] @ u[..., :lo, :]
            u[..., lo:hi, :] = solve_triangular(p[..., lo:] + ctx.ridge, rhs[..., lo:hi, :] - known, upper=False)
        ctx.save_for_backward(r, b, u, lse)
        return u

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (r, b, u, lse), size = ctx.saved_tensors, len(ctx.ridge)
        y, dr, db = (torch.zeros_like(r) for _ in range(3))
        for lo, hi in reversed(ctx.strips):
            pt = (b[..., lo:hi, :] @ r[..., lo:, :].mT - lse[..., lo:, :].mT).exp()
            known = pt[..., size:] @ y[..., hi:, :]
            y[..., lo:hi, :] = solve_triangular(pt[..., :size].triu() + ctx.ridge, g[..., lo:hi, :] - known, upper=True)
        for lo, hi in ctx.strips:
            p = (row_strip(r, b, lo, hi) - lse[..., lo:hi, :]).exp()
            dp = y[..., lo:hi, :] @ u[..., :hi, :].mT
            ds = p * ((p * dp).sum(-1, keepdim=True) - dp)
            dr[..., lo:hi, :] = ds @ b[..., :hi, :]
            db[..., :hi, :] += ds.mT @ r[..., lo:hi, :]
        return dr, db, y, None


def three_passes(r: Tensor, b: Tensor, rhs: Tensor, g: Tensor, size: int) -> list[Tensor]:
    u = ThreePass.apply(r, b, rhs, size)
    return [u, *torch.autograd.grad(u, (r, b, rhs), g)]


def three_pass(shape: list[int]) -> float:
    """At its best block size, in float32, once it has agreed with autograd."""
    r, rhs, g = operands([1, 1, 128, shape[-1]])
    b = F.normalize(r, dim=-1).detach().requires_grad_()
    u = dense_solve(r, b, rhs, RIDGE)
    for got, want in zip(three_passes(r, b, rhs, g, 32), [u, *torch.autograd.grad(u, (r, b, rhs), g)], strict=True):
        assert (got - want).norm() < 1e-2 * want.norm()
    r, rhs, g = operands(shape)
    sizes = [size for size in ((64, 128, 256, 512) if GPU else (64, 128, 256)) if shape[2] % size == 0]
    b = F.normalize(r, dim=-1).detach().requires_grad_()
    return min(timed(partial(three_passes, r, b, rhs, g, size), 1) for size in sizes)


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


@torch.compiler.disable  # Its loops unroll into a graph that takes minutes to compile.
def solve(r: Tensor, b: Tensor, rhs: Tensor, *_: Any) -> Tensor:
    return ThreePass.apply(r.contiguous(), b.contiguous(), rhs.contiguous(), 128)


def stepper(compiled: bool, keys: dict[str, Any], batch: int) -> Any:
    """The model that exports carry, from its config.json, for one document a row and with the three-pass solve."""
    sys.path.append(str(Path(__file__).parents[1] / "cubit_jax" / "convert"))
    import modeling_cubit as modeling

    modeling.solve, modeling.View.is_plain = solve, True
    torch.compiler.reset()  # Or shapes that differ from the last model's would be compiled as dynamic.
    model, length = modeling.CubitForCausalLM(modeling.CubitConfig(**keys)), keys["max_position_embeddings"]
    blocks, embed, head = model.model.layers, model.model.embed_tokens, nn.Sequential(model.model.norm, model.lm_head)
    params, tokens = list(model.parameters()), torch.randint(keys["vocab_size"], (batch, length + 1))
    optimizer = torch.optim.AdamW(params, 6e-4, fused=True)
    rope, view = modeling.rope_tables(model.config, torch.arange(length)[None]), modeling.View(None, None, 0)

    def loss(x: Tensor) -> Tensor:
        return F.cross_entropy(head(x).flatten(0, 1), tokens[:, 1:].flatten())

    *stages, last = (torch.compile(part) if compiled else part for part in (*blocks, loss))

    def step() -> None:
        x = embed(tokens[:, :-1])
        for stage in stages:
            x = stage(x, rope, view)
        optimizer.zero_grad()
        last(x).backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


def step(compiled: bool, *model: Any) -> float:
    """A whole AdamW step, with fused attention and the three-pass solve."""
    return timed(stepper(compiled, *model))


if __name__ == "__main__":
    for line in sys.stdin:
        name, *args = json.loads(line)
        result = globals()[name](*args)
        torch.cuda.empty_cache()
        print(json.dumps(result), flush=True)
