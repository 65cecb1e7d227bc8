"""cubit eval"""

import argparse
from typing import Any

from cubit_jax.cli._options import add_model, picture, positive, positives, show
from cubit_jax.util.errors import UserError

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
    parser = commands.add_parser("eval", help="perplexity per sequence length, or accuracy on a probe")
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
    parser.add_argument("--needle", action="store_true", help="score the retrieval of a planted code, by depth")
    parser.add_argument("--batch-size", type=positive, metavar="N", help="default: from the length")
    parser.add_argument("--plot", type=picture, metavar="FILE", help="draw the results in a .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print JSON, which also has the loss by position")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cubit_jax.evaluate.applied import apply
    from cubit_jax.evaluate.perplexity import check_lengths
    from cubit_jax.parallel import cluster
    from cubit_jax.run import weights

    with cluster.job():
        trained, applied = apply(weights.load(args.model, args.step), args.window, args.rope_scaling)
        args.lengths = args.lengths or [trained.config.data.seq_len]
        check_lengths(args.lengths)
        path = args.data or trained.config.data.probe or ""
        if path.startswith("probe://"):
            _refuse(args, "a probe", "needle", "last", "max_tokens", "text_field")
            _probe(args, trained, applied, path)
        elif args.needle:
            _refuse(args, "--needle", "last")
            _needle(args, trained, applied)
        else:
            _perplexity(args, trained, applied)


def _refuse(args: argparse.Namespace, what: str, *options: str) -> None:
    if given := [option for option in options if getattr(args, option)]:
        raise UserError(f"--{given[0].replace('_', '-')} does not apply to {what}")


def _probe(args: argparse.Namespace, trained: Any, applied: dict[str, Any], path: str) -> None:
    from cubit_jax.evaluate.probes import accuracies, keep_accuracies
    from cubit_jax.parallel.cluster import is_leader

    results = accuracies(trained, path, args.lengths)
    if is_leader():
        keep_accuracies(args.model, trained, path, results, applied)
        shares = dict.fromkeys(["accuracy", "standard_error", "chance", "best"], ".4f")
        _show_grid(
            args,
            results,
            {"length": "d", "difficulty": "d"} | shares,
            f"Accuracy, where chance is {results[0].chance:.3f}",
        )


def _needle(args: argparse.Namespace, trained: Any, applied: dict[str, Any]) -> None:
    from cubit_jax.evaluate.needle import TRIALS, keep_retrievals, retrievals
    from cubit_jax.evaluate.perplexity import read_stream
    from cubit_jax.parallel.cluster import is_leader

    enough = args.max_tokens or TRIALS * max(args.lengths)
    stream = read_stream(trained, args.model, args.data, enough, args.text_field).tokens
    results = retrievals(trained, stream, args.lengths)
    if is_leader():
        settings = {"data": args.data or "validation", "lengths": args.lengths, "filler": enough, "applied": applied}
        keep_retrievals(args.model, trained, settings, results)
        nats = dict.fromkeys(["gain", "standard_error", "loss"], ".2f")
        _show_grid(args, results, {"length": "d", "depth": ".2f"} | nats, "Nats gained from the planted code")


def _show_grid(args: argparse.Namespace, results: list[Any], columns: dict[str, str], title: str) -> None:
    """The plot has the first two columns on its axes, and the third in its cells."""
    show(rows := [vars(result) for result in results], columns, args.json)
    if args.plot:
        from cubit_jax.compare.plots import plot_grid

        plot_grid(rows, list(columns)[:3], title, args.plot)


def _perplexity(args: argparse.Namespace, trained: Any, applied: dict[str, Any]) -> None:
    from cubit_jax.evaluate.perplexity import keep_perplexities, perplexities, read_stream
    from cubit_jax.parallel.cluster import is_leader

    stream, ends = read_stream(trained, args.model, args.data, args.max_tokens, args.text_field)
    results = perplexities(trained, stream, args.lengths, args.last, args.batch_size, ends)
    if not is_leader():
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
