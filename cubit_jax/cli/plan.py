"""cubit plan"""

import argparse
import json
from typing import Any

from cubit_jax.cli._options import add_config, positive


def register(commands: Any) -> None:
    parser = commands.add_parser("plan", help="parameters, FLOPs, memory and time, before any hardware is booked")
    add_config(parser)
    parser.add_argument("--devices", type=positive, default=8, metavar="N", help="default: 8")
    parser.add_argument("--device", type=str.lower, default="h100", metavar="KIND", help="h100, a100, tpu-v5p...")
    parser.add_argument("--utilisation", type=float, default=0.35, help="the share of peak FLOP/s to assume")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cubit_jax.config.schema import load_config
    from cubit_jax.train.plan import plan
    from cubit_jax.train.strategy import Strategy

    p = plan(load_config(args.config, args.overrides), args.devices, args.device, args.utilisation)
    mesh = ", ".join(f"{axis} {size}" for axis, size in p.mesh.items())
    strategy = Strategy(p.remat, p.micro_batches, p.unroll, p.gather_once)
    verdict = f"{'fits in' if p.memory < p.available else 'is over'} the {p.available / 1e9:.0f} that JAX takes"
    text = f"""Computed
  parameters       {p.parameters:,}
  FLOPs per token  {p.flops_per_token:.3e}, forward and backward, with nothing recomputed
  tokens           {p.tokens:,}
  mesh             {mesh}
  implementation   {p.implementation}
  a step           {strategy}
  state            {p.state / 1e9:.2f} GB a device: weights and optimizer
  gradients        {p.gradients / 1e9:.2f} GB
  activations      {p.activations / 1e9:.2f} GB
Assumed
  workspace        {p.workspace / 1e9:.2f} GB: one layer's intermediates, or the loss's
  utilisation      {p.utilisation:.0%} of {p.peak_flops / 1e12:.0f} TFLOP/s a device. A real run logs its own as mfu
Estimated for {args.devices} x {args.device}
  memory           {p.memory / 1e9:.1f} of {p.capacity / 1e9:.0f} GB a device, which {verdict}
  time             {p.hours:,.1f} hours, at {p.tokens_per_second:,.0f} tokens a second"""
    print(json.dumps(vars(p), indent=2) if args.json else text)
