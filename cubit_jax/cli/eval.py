"""cubit eval"""

import argparse
from typing import Any

from cubit_jax.cli._options import add_model, picture, positive, positives, show

COLUMNS = {
    "length": "d",
    "loss": ".4f",
    "standard_error": ".4f",
    "perplexity": ".3f",
    "bits_per_byte": ".4f",
    "tokens": ",",
    "mean_context": ".1f",
}


def register(commands: Any) -> None:
    parser = commands.add_parser("eval", help="perplexity per sequence length")
    add_model(parser)
    parser.add_argument("--lengths", type=positives, help="such as 512,2048 (default: the training length)")
    parser.add_argument("--data", metavar="PATH", help="score all of this (default: the run's validation documents)")
    parser.add_argument("--text-field", metavar="NAME", help="of --data's records (default: the run's)")
    parser.add_argument("--last", type=positive, metavar="N", help="score only the last N targets of each span")
    parser.add_argument("--max-tokens", type=positive, metavar="N", help="keep the first N targets")
    parser.add_argument(
        "--window", metavar="N", help="apply this window: a number, a list as for model.window, or null"
    )
    parser.add_argument("--rope-scaling", metavar="TYPE:FACTOR", help="apply this scaling, such as yarn:4, or null")
    parser.add_argument("--batch-size", type=positive, metavar="N", help="default: from the length")
    parser.add_argument("--plot", type=picture, metavar="FILE", help="draw the results in a .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print JSON, which also has the loss by position")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cubit_jax.evaluate.applied import apply
    from cubit_jax.evaluate.perplexity import keep_perplexities, perplexities, read_stream
    from cubit_jax.parallel import cluster
    from cubit_jax.run import weights

    with cluster.job():
        trained, applied = apply(weights.load(args.model, args.step), args.window, args.rope_scaling)
        stream, ends = read_stream(trained, args.model, args.data, args.max_tokens, args.text_field)
        lengths = args.lengths or [trained.config.data.seq_len]
        results = perplexities(trained, stream, lengths, args.last, args.batch_size, ends)
    if not cluster.is_leader():
        return
    keep_perplexities(args.model, trained, args.data, stream, args.last, results, applied)
    show([vars(result) for result in results], COLUMNS, args.json)
    if ends and not args.json:
        print()
        rows = [{"corpus": name, "length": x.length, **own} for x in results for name, own in x.by_corpus.items()]
        show(rows, {"corpus": "", **{key: COLUMNS[key] for key in ("length", "loss", "perplexity", "tokens")}}, False)
    if args.plot:
        from cubit_jax.compare.plots import plot_perplexities

        plot_perplexities(results, trained.config.data.seq_len, args.plot)
