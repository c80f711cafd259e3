"""What the jobs share that run a model over a corpus and write its results."""

from __future__ import annotations

import argparse
import os
from typing import Any

import ray.data

import raydata_loaders as rl
from jobs import flags


def parser(description: str | None, model: str, batch_size: int) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = made.add_argument
    add("data", help="a file, folder, glob or URI")
    add("out", help="a folder or URI that all nodes share, outside the data; a rerun computes only what is missing")
    add("--model", default=model, help="its name on the hub, or a folder that all nodes share (%(default)s)")
    add("--gpu", action="store_true", help="give each actor a GPU")
    add("--actors", type=flags.count, help="the most copies of the model; by default, as many as fit")
    add("--batch-size", type=flags.count, default=batch_size, help="samples in a batch (%(default)s)")
    add("--overwrite", action="store_true", help="compute all again, as for new weights under an old name")
    add("--cache-dir", help="a folder or URI that all nodes share")
    add("--skip-bad", action="store_true", help='on_error="skip"')
    add("--set", action="append", type=flags.keyword, default=[], metavar="NAME=VALUE", help="a keyword of the loader")
    return made


def _model_name(args: argparse.Namespace) -> str:
    return os.path.abspath(args.model) if os.path.isdir(args.model) else args.model


def pretrained(args: argparse.Namespace, kind: str) -> Any:
    """A small part of the model, by the name of its class in `transformers`, such as "AutoTokenizer"."""
    try:
        import transformers
    except ImportError:
        raise rl.LoaderError('This job needs transformers. In the checkout, run: pip install ".[trainer]"') from None
    try:
        return getattr(transformers, kind).from_pretrained(_model_name(args), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise rl.LoaderError(f"{args.model}: the model cannot be loaded. Check --model. {error}") from None


def in_pool(loader: rl.Loader, step: type, args: argparse.Namespace, *more: Any) -> rl.Loader:
    """Each actor makes `step(model, device, *more)` once."""
    return loader.map_batches(
        step,
        fn_constructor_args=[_model_name(args), "cuda" if args.gpu else "cpu", *more],
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=args.actors),
        num_gpus=1 if args.gpu else None,
    )


def summary(out: str, done: dict[str, int], what: str) -> str:
    return f"{out}: {done['samples']:,} {what} in {done['shards']:,} parts, of which {done['reused']:,} were reused"
