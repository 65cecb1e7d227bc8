"""A stand-in for an H100 that runs on the CPU."""

import jax
import jax.numpy as jnp


def _emulated_cudnn(mask_type, query, key, value, bias=None, q_seqlen=None, kv_seqlen=None, **backward):
    """What cuDNN documents for `private.cudnn`'s arguments, with NaN wherever it promises nothing."""
    q, k, v = (x.astype("float32") for x in (query, key, value))
    rows, columns = (jnp.ones(x.shape[:2], bool) for x in (q, k))
    scores = jnp.einsum("bihd,bjhd->bhij", q, k) + (0 if bias is None else bias)
    if mask_type == "CAUSAL":
        scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf)
    if mask_type == "PADDING":
        assert q_seqlen.dtype == kv_seqlen.dtype == "int32"
        rows, columns = jnp.arange(q.shape[1]) < q_seqlen[:, None], jnp.arange(k.shape[1]) < kv_seqlen[:, None]
        scores = jnp.where(rows[:, None, :, None] & columns[:, None, None], scores, -jnp.inf)

    def result(spec, a, b, defined):
        return jnp.where(defined[..., None, None], jnp.einsum(spec, a, b), jnp.nan).astype(query.dtype)

    if not backward:
        return result("bhij,bjhd->bihd", jax.nn.softmax(scores), v, rows), jax.nn.logsumexp(scores, axis=-1)
    p, dout = jnp.exp(scores - backward["activation"][..., None]), backward["grad_output"].astype("float32")
    offset = jnp.einsum("bihd,bihd->bhi", dout, backward["fwd_output"])[..., None]
    ds = p * (jnp.einsum("bihd,bjhd->bhij", dout, v) - offset)
    dk, dv = (result("bhij,bihd->bjhd", *pair, columns) for pair in ((ds, q), (p, dout)))
    return result("bhij,bjhd->bihd", ds, k, rows), dk, dv


def pretend_h100(patch):
    """Make the CPU take an H100's path, with cuDNN emulated. `patch` is `setattr`, or monkeypatch's."""
    from cubit_jax.ops import backends, choice, devices, private
    from cubit_jax.train import memory, strategy

    class H100(devices.Target):
        local = jax.local_devices()[0]

    for module in backends, choice, memory, strategy:
        real = module.target

        def target(*mesh, real=real):
            for_sizes_only = mesh and mesh[0].axis_names == ("any",)
            return real(*mesh) if for_sizes_only else H100("gpu", "NVIDIA H100 80GB HBM3")

        patch(module, "target", target)
    patch(private, "cudnn", _emulated_cudnn)
