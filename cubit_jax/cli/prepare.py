"""`cubit prepare`."""

import argparse
import json
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser("prepare", help="tokenize a corpus into a token store", description=run.__doc__)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="files, folders, globs, URLs, tfds://NAME, or a corpus preset")
    add("--out", required=True, metavar="DIR", help="a new folder for the store")
    add("--tokenizer", default="bytes", metavar="NAME", help="bytes (the default), a hub name or a tokenizer.json")
    add("--text-field", metavar="FIELD", help="the field of a record that holds its text (default: text)")
    add("--filter", metavar="FIELD=VALUE", help="keep only these records, as in meta.pile_set_name=ArXiv")
    add("--skip-bad", action="store_true", default=None, help="skip and count bad records instead of stopping")
    add("--validation-fraction", type=float, metavar="F", help="the share of the text held out (default: 0.01)")
    add("--validation-path", action="append", metavar="PATH", help="the validation set, instead of a share")
    add("--workers", type=int, metavar="N", help="cores to tokenize on (default: all)")
    add("--hosts", type=int, default=1, metavar="N", help="machines that share the work and the folder")
    add("--host", type=int, default=0, metavar="I", help="which of them this is, from 0")
    add("--json", action="store_true", help="print the counts as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    """Tokenizes a corpus into a token store. The same command again resumes, or checks a finished store."""
    from cubit_jax.config.data import Reading, named_source
    from cubit_jax.data.encoders import limit_threads
    from cubit_jax.data.prepare import prepare
    from cubit_jax.data.tokenizer import load_tokenizer

    if args.workers and args.workers > 0:
        limit_threads(args.workers)
    source = named_source(args.sources, args.out, **{key: getattr(args, key) for key in Reading.model_fields})
    store = prepare(source, args.out, load_tokenizer(args.tokenizer), args.workers, args.host, args.hosts)
    counts = "documents", "tokens", "validation_documents", "validation_tokens", "skipped"
    if args.json:
        print(json.dumps({"complete": bool(store), **{key: store and store[key] for key in counts}}))
    elif store:
        for key in counts:
            print(f"{key.replace('_', ' '):<21}{store[key]:>16,}")
    else:
        print(f"Host {args.host} has done its share. The last host to finish completes {args.out}.")
