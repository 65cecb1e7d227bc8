"""cubit generate"""

import argparse
import json
from typing import Any

from cubit_jax.cli._options import add_model, positive
from cubit_jax.util.errors import UserError


def register(commands: Any) -> None:
    parser = commands.add_parser("generate", help="sample text")
    add_model(parser)
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="repeat it for a batch (default: empty)")
    parser.add_argument("--max-tokens", type=positive, default=256, metavar="N", help="new tokens (default: 256)")
    parser.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    parser.add_argument("--top-k", type=positive, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="or from the likeliest that sum to P")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--json", action="store_true", help="print a list of {prompt, continuation} at the end")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cubit_jax.evaluate.generation import generate
    from cubit_jax.model.sampling import Sampling
    from cubit_jax.parallel import cluster
    from cubit_jax.run import weights

    prompts = args.prompt or [""]
    if not 0 <= args.seed < 2**32:
        raise UserError(f"--seed must be from 0 to {2**32 - 1}")
    try:
        "".join(prompts).encode()
        sampling = Sampling(args.temperature, args.top_k, args.top_p)
    except ValueError as error:
        raise UserError("--prompt is not UTF-8 text" if isinstance(error, UnicodeError) else str(error)) from None
    steps: list[list[str]] = []
    with cluster.job():
        trained = weights.load(args.model, args.step)
        for pieces in generate(trained, prompts, args.max_tokens, sampling, args.seed):
            if not args.json:  # The first row is shown as it comes, and the others follow it.
                print(pieces[0] if steps else prompts[0] + pieces[0], end="", flush=True)
            steps.append(pieces)
    pairs = list(zip(prompts, map("".join, zip(*steps, strict=True)), strict=True))
    if args.json:
        print(json.dumps([{"prompt": prompt, "continuation": text} for prompt, text in pairs], indent=2))
    else:
        print("".join(f"\n\n---\n\n{prompt}{text}" for prompt, text in pairs[1:]))
