"""cubit eval"""

import argparse
import json
from typing import Any

from cubit_jax.cli._options import positive, positives, table


def register(commands: Any) -> None:
    parser = commands.add_parser("eval", help="perplexity per sequence length")
    parser.add_argument("model", metavar="RUN", help="a run folder")
    parser.add_argument("--lengths", type=positives, help="such as 512,2048 (default: the training length)")
    parser.add_argument("--data", metavar="PATH", help="score all of this (default: the run's validation documents)")
    parser.add_argument("--last", type=positive, metavar="N", help="score only the last N targets of each span")
    parser.add_argument("--max-tokens", type=positive, metavar="N", help="keep the first N targets")
    parser.add_argument("--step", type=int, help="the checkpoint (default: the latest)")
    parser.add_argument("--batch-size", type=positive, metavar="N", help="default: from the length")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cubit_jax.evaluate.perplexity import perplexities, read_stream
    from cubit_jax.train import cluster, weights

    with cluster.job():
        trained = weights.load(args.model, args.step)
        stream = read_stream(trained, args.model, args.data, args.max_tokens)
        results = perplexities(
            trained, stream, args.lengths or [trained.config.data.seq_len], args.last, args.batch_size
        )
    if not cluster.is_leader():
        return
    formats = {
        "length": "d",
        "loss": ".4f",
        "perplexity": ".3f",
        "bits_per_byte": ".4f",
        "tokens": ",",
        "mean_context": ".1f",
    }
    rows = [[format(vars(result)[key] or 0, spec) for key, spec in formats.items()] for result in results]
    print(json.dumps([vars(result) for result in results], indent=2) if args.json else table(list(formats), rows))
