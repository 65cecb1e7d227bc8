"""The models of cubit-jax, for transformers. This file needs only PyTorch and transformers.

Every mixer is causal attention over coefficients U:

    attention      U = V
    cubit          (P + λI) U = s ⊙ V, where P is the causal softmax of c r_i · r_j / |r_j|
    deltaformer    (I + βP) U = V, where P is attention's own softmax without its diagonal
    local_linear   U = V and its products with a few coordinates, from whose averages a plane is fitted

Arrays are [batch, heads, time, dim]. Rows are taken in blocks, so the memory for inference is linear in the length.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

BLOCK = 128
LEAST_LOCAL_RIDGE = 1 / 16


class CubitConfig(PretrainedConfig):
    """`cubit` is the `model` section of a cubit-jax config. `mixers` and `windows` have an entry for each layer."""

    model_type = "cubit"
    keys_to_ignore_at_inference: ClassVar = ["cache", "past_key_values"]


class View(NamedTuple):
    """Which tokens see which. Its tensors are [batch, time], over the cached tokens and then the new ones."""

    real: Tensor  # False for padding.
    begins: Tensor  # True where a document starts.
    past: int  # The number of cached tokens.
    window: int | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.past or self.window or self.begins[:, 1:].any()) and bool(self.real.all())

    def blocks(self, strict: bool = False) -> Iterator[tuple[slice, slice, Tensor]]:
        """For each block of new tokens: their rows, the columns that they may see, and the mask between them."""
        place, time = self.real.cumsum(1), torch.arange(self.real.shape[1], device=self.real.device)
        start = (place * self.begins).cummax(1).values
        if self.window:
            start = torch.maximum(start, place + 1 - self.window)
        for first in range(self.past, len(time), BLOCK):
            last = min(first + BLOCK, len(time))
            i = slice(first, last)
            j = slice(int((place[:, :first] < start[:, first, None]).sum(1).min()), last)
            seen = self.real[:, None, j] & (place[:, None, j] >= start[:, i, None]) & (time[j] < time[i, None])
            yield (
                slice(first - self.past, last - self.past),
                j,
                (seen if strict else seen | (time[j] == time[i, None]))[:, None],
            )


def attend(q: Tensor, k: Tensor, u: Tensor, view: View) -> Tensor:
    attention = partial(F.scaled_dot_product_attention, enable_gqa=q.shape[1] != k.shape[1])
    if view.is_plain and u.shape == k.shape:
        return attention(q, k, u, is_causal=True)
    return torch.cat([attention(q[:, :, i], k[:, :, j], u[:, :, j], mask) for i, j, mask in view.blocks()], 2)


def solve(q: Tensor, k: Tensor, rhs: Tensor, u: Tensor, view: View, ridge: Any, beta: Tensor | None = None) -> Tensor:
    """Continues the cached `u` with the solution of (P + ridge I) u = rhs, or else of (beta P + ridge I) u = rhs."""
    dtype = rhs.dtype
    q, k, rhs, u = (x.float() for x in (q, k, rhs, u))
    with torch.autocast(q.device.type, enabled=False):
        for i, j, mask in view.blocks(strict=beta is not None):
            p = (q[:, :, i] @ k[:, :, j].mT).masked_fill(~mask, torch.finfo(q.dtype).min).softmax(-1)
            p = p if beta is None else p * mask * beta[:, :, i]
            known = u[:, :, j.start :]
            left, own = p[..., : known.shape[2]], p[..., known.shape[2] :]
            system = own + ridge * torch.eye(own.shape[-1], device=own.device)
            u = torch.cat([u, torch.linalg.solve_triangular(system, rhs[:, :, i] - left @ known, upper=False)], 2)
    return u.to(dtype)


def rotate(x: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
    (cos, sin), (first, second) = rope, x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def norm(config: Any) -> nn.Module:
    kind = nn.LayerNorm if config.cubit["norm"] == "layer" else nn.RMSNorm
    return kind(config.hidden_size, eps=config.cubit["norm_epsilon"])


class Attention(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.settings, self.layer, self.window, self.dim = config.cubit, layer, config.windows[layer], config.head_dim
        self.heads, self.key_heads = config.num_attention_heads, config.num_key_value_heads
        self.project = partial(nn.Linear, config.hidden_size, bias=False)
        self.q_proj = self.project(self.heads * self.dim, bias=self.settings["qkv_bias"])
        self.k_proj = self.project(self.key_heads * self.dim, bias=self.settings["qkv_bias"])
        self.v_proj = self.project(self.key_heads * self.dim, bias=self.settings["qkv_bias"])
        self.o_proj = nn.Linear(self.heads * self.dim, config.hidden_size, bias=False)
        head_norm = (
            partial(nn.RMSNorm, self.dim, self.settings["norm_epsilon"]) if self.settings["qk_norm"] else nn.Identity
        )
        self.q_norm, self.k_norm = head_norm(), head_norm()

    def split(self, x: Tensor, size: int | None = None) -> Tensor:
        return x.unflatten(-1, (-1, size or self.dim)).transpose(1, 2)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], view: View, cache: Any) -> Tensor:
        q = rotate(self.q_norm(self.split(self.q_proj(x))), rope)
        k = rotate(self.k_norm(self.split(self.k_proj(x))), rope)
        v, view = self.split(self.v_proj(x)), view._replace(window=self.window)
        keys, earlier = self.keys(x, k, rope), v[:, :, :0]
        if view.past:
            held = cache.layers[self.layer]
            keys, earlier = torch.cat([held.keys[..., :-1], keys], 2), held.values
        u = self.coefficients(x, q, keys, v, earlier, rope, view)
        if cache is not None:  # The cached keys have one more channel, which says where documents start.
            marked = torch.cat([keys, view.begins[:, None, :, None].expand(*keys.shape[:3], 1)], -1)
            cache.update(marked[:, :, view.past :], u[:, :, view.past :], self.layer)
        z = self.combine(x, attend(q, keys[..., : self.dim], u, view))
        return self.o_proj(z.transpose(1, 2).flatten(2))

    def keys(self, x: Tensor, k: Tensor, rope: Any) -> Tensor:
        """What later tokens need of each token, besides its coefficients. Attention's keys come first."""
        return k

    def coefficients(
        self, x: Tensor, q: Tensor, keys: Tensor, v: Tensor, earlier: Tensor, rope: Any, view: View
    ) -> Tensor:
        """Those of the cached tokens, `earlier`, and then of the new ones."""
        return torch.cat([earlier, v], 2) if view.past else v

    def combine(self, x: Tensor, averages: Tensor) -> Tensor:
        return averages


class Cubit(Attention):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__(config, layer)
        self.log_scale, self.log_ridge = (nn.Parameter(torch.zeros(self.key_heads)) for _ in range(2))
        if self.settings["reference"] == "separate":
            self.r_proj = self.project(self.key_heads * self.dim)
        if self.settings["lrr"]:
            self.rescale_proj = self.project(self.key_heads)
            self.log_lower, self.log_range = (nn.Parameter(torch.zeros(self.key_heads)) for _ in range(2))

    def keys(self, x: Tensor, k: Tensor, rope: Any) -> Tensor:
        return (
            k if self.settings["reference"] == "key" else torch.cat([k, rotate(self.split(self.r_proj(x)), rope)], -1)
        )

    def coefficients(
        self, x: Tensor, q: Tensor, keys: Tensor, v: Tensor, earlier: Tensor, rope: Any, view: View
    ) -> Tensor:
        r = keys[..., -self.dim :].float()
        if self.settings["lrr"]:
            s = self.log_lower.exp() + self.log_range.exp() * self.rescale_proj(x).sigmoid()
            v = (self.split(s, 1) * v).to(v.dtype)
        scale, ridge = (value.exp()[:, None, None] for value in (self.log_scale, self.log_ridge))
        return solve(r[:, :, view.past :], scale * F.normalize(r, dim=-1, eps=1e-6), v, earlier, view, ridge)


class DeltaFormer(Attention):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__(config, layer)
        self.beta_proj = self.project(self.heads, bias=True)

    def coefficients(
        self, x: Tensor, q: Tensor, keys: Tensor, v: Tensor, earlier: Tensor, rope: Any, view: View
    ) -> Tensor:
        return solve(q * self.dim**-0.5, keys, v, earlier, view, 1, self.split(self.beta_proj(x), 1))


class LocalLinear(Attention):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__(config, layer)
        self.m = int(self.settings.get("options", {}).get("coordinates", 2))
        self.f_proj, self.g_proj = self.project(self.key_heads * self.m), self.project(self.heads * self.m)
        self.log_ridge = nn.Parameter(torch.zeros(self.heads))

    def coefficients(
        self, x: Tensor, q: Tensor, keys: Tensor, v: Tensor, earlier: Tensor, rope: Any, view: View
    ) -> Tensor:
        f = self.split(self.f_proj(x).tanh(), self.m)
        products = F.pad(f, (1, 0), value=1)[..., None] * torch.cat([f, v], -1)[..., None, :]  # (1, f) times (f, v).
        return super().coefficients(x, q, keys, products.flatten(-2), earlier, rope, view)

    def combine(self, x: Tensor, averages: Tensor) -> Tensor:
        m, moments = self.m, averages.float().unflatten(-1, (self.m + 1, -1))
        mean = moments[..., 0, :]
        covariance = moments[..., 1:, :] - mean[..., :m, None] * mean[..., None, :]
        ridge = (LEAST_LOCAL_RIDGE + self.log_ridge.exp())[:, None, None, None] * torch.eye(m, device=x.device)
        offset = self.split(self.g_proj(x).tanh(), m) - mean[..., :m]
        weights = torch.linalg.solve(covariance[..., :m] + ridge, offset[..., None])
        return (mean[..., m:] + (weights * covariance[..., m:]).sum(-2)).to(averages.dtype)


MIXERS = {"attention": Attention, "cubit": Cubit, "deltaformer": DeltaFormer, "local_linear": LocalLinear}


class Mlp(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        widen = partial(nn.Linear, config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj, self.gate_proj = widen(), widen() if config.cubit["mlp"] == "swiglu" else None
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        up = self.up_proj(x)
        return self.down_proj(
            F.gelu(up, approximate="tanh") if self.gate_proj is None else F.silu(self.gate_proj(x)) * up
        )


class Block(GradientCheckpointingLayer):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = norm(config), norm(config)
        self.self_attn, self.mlp = MIXERS[config.mixers[layer]](config, layer), Mlp(config)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], view: View, cache: Any = None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rope, view, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Stack(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embed_tokens, self.norm = nn.Embedding(config.vocab_size, config.hidden_size), norm(config)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))


def rope_tables(config: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
    angles = positions[:, None, :, None] * torch.tensor(config.rope_frequencies, device=positions.device)
    return config.rope_gain * angles.cos(), config.rope_gain * angles.sin()


class CubitForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = CubitConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _no_split_modules: ClassVar = ["Block"]
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}
    _keep_in_fp32_modules_strict: ClassVar = ["log_scale", "log_ridge", "log_lower", "log_range"]

    def __init__(self, config: CubitConfig) -> None:
        super().__init__(config)
        self.model = Stack(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int = 0,
        past_key_values: Any = None,  # The name of `cache` in earlier versions of transformers.
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`attention_mask` is [batch, time], and covers the cached tokens too. The cache is a `DynamicCache`."""
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache and not (self.training and self.is_gradient_checkpointing):
            cache = DynamicCache()
        if not isinstance(cache, DynamicCache | None):
            raise ValueError(f"this model needs a DynamicCache, not a {type(cache).__name__}")
        x = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        view = self._view(x, input_ids, attention_mask, cache)
        positions = (view.real.cumsum(1) - 1)[:, view.past :] if position_ids is None else position_ids
        rope, states = rope_tables(self.config, positions), []
        for block in self.model.layers:
            states += [x] if output_hidden_states else []
            x = block(x, rope, view, cache)
        x = self.model.norm(x)
        logits = self.lm_head(x[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss, logits, cache, (*states, x) if output_hidden_states else None)

    def _view(self, x: Tensor, ids: Tensor | None, mask: Tensor | None, cache: Any) -> View:
        past = 0 if cache is None else cache.get_seq_length()
        begins = torch.zeros_like(x[..., 0], dtype=torch.bool)
        if ids is not None and self.config.cubit["mask_documents"]:
            begins = ids == self.config.bos_token_id
        if past:
            begins = torch.cat([cache.layers[0].keys[:, 0, :, -1].bool(), begins], 1)
        real = torch.ones_like(begins) if mask is None else mask.bool()
        if real.shape != begins.shape:
            raise ValueError(f"attention_mask must be {tuple(begins.shape)}, not {tuple(real.shape)}")
        return View(real, begins & real, past)
