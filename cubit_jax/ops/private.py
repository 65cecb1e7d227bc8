"""The calls of JAX's private functions, but for Mosaic's. tests/ops/test_flash.py fails if their signatures change.

JAX's public attention neither returns a float32 log-sum-exp nor takes one.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array


def _cudnn(backward: bool) -> Callable[..., Any]:
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    return cudnn._dot_product_attention_bwd_impl if backward else cudnn._dot_product_attention_fwd_impl


def cudnn(mask_type: str, **arrays: Array | None) -> list[Array]:
    """One call of cuDNN's attention on one device: backward if it is given `grad_output`. Arrays go by JAX's names."""
    from jax._src.cudnn.fused_attention_stablehlo import AttentionLayout, MaskType

    function = _cudnn(backward="grad_output" in arrays)
    optional = "bias", "q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets", "page_table_k", "page_table_v"
    defaults: dict[str, Any] = dict.fromkeys(optional, jnp.zeros(0, jnp.bfloat16))
    defaults |= {"scale": 1.0, "seed": 0, "dropout_rate": 0.0, "sliding_window_length": None, "is_training": True}
    defaults |= {"score_mod": None, "score_mod_args": ()}  # From jax 0.12.
    return function(
        **{name: defaults[name] for name in inspect.signature(function).parameters if name in defaults}
        | {name: x for name, x in arrays.items() if x is not None},
        variadic_args=(arrays.get("bias") is not None, False),  # Whether there is a bias, and a gradient for it.
        mask_type=MaskType[mask_type],
        layout=AttentionLayout.BTNH.value,
    )


def _splash() -> Callable[..., Any]:
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel

    return splash_attention_kernel._splash_attention_bwd


def splash_backward(kernel: Any, q: Array, k: Array, v: Array, ids: Any, out: Array, lse: Array, dout: Array) -> Any:
    """dq, dk and dv of a `SplashAttentionKernel`, for one batch row."""
    residuals = q, k, v, ids, None, out, lse, kernel.dq_mask_info, kernel.dkv_mask_info
    return _splash()(**kernel.kwargs, res=residuals, do=dout)[3:6]


def cuda_versions() -> dict[str, int]:
    """Of the libraries that JAX has loaded. It needs a working GPU."""
    from jax._src.lib import cuda_versions as loaded

    assert loaded is not None
    return {
        "cuda driver": loaded.cuda_driver_get_version(),
        "cuda runtime": loaded.cuda_runtime_get_version(),
        "cudnn": loaded.cudnn_get_version(),
    }
