"""The flags that the training jobs share, and errors in terms of them."""

from __future__ import annotations

import argparse
import ast
import math
import re
import sys
from collections.abc import Callable
from typing import Any

import raydata_loaders as rl

LEARNING_RATE = 3e-3

_AS_FLAGS = {'on_error="skip"': "--skip-bad", "strict=False": "--new-data", "cache_dir=": "--cache-dir"}


def keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


def _between(kind: Callable[[str], float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not least <= value < most:
            below = f" and below {most}" if math.isfinite(most) else ""
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} up{below}")
        return value

    return number


def _name(text: str) -> str:
    """Ray Train makes a folder of it, and puts it in the headers of its messages, which take only ASCII."""
    if not (text.strip(". ") and text.isascii() and text.isprintable()) or "/" in text or len(text) > 200:
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder's name of up to 200 ASCII characters")
    return text


def plain_parser(description: str | None, batch_size: int, gpu_for: str = "worker") -> argparse.ArgumentParser:
    """For a job with no checkpoints."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("data", help="a file, folder, glob, URI or store")
    add("--workers", type=count, default=2, help="training workers")
    add("--gpu", action="store_true", help=f"give each {gpu_for} a GPU")
    add("--cpus", type=_between(float, 0), help="CPUs for each worker; if not given, a share of one, or 0 with --gpu")
    add("--epochs", type=count, default=2, help="epochs in all, counting those before a resume")
    add("--batch-size", type=count, default=batch_size, help="for each worker")
    add("--lr", type=_between(float, 0), help=f"learning rate; if not given, the resumed run's, or {LEARNING_RATE}")
    add("--seed", type=_between(int, 0, 2**63), default=0, help="of the model, and of the data's order and draws")
    add("--storage", default="~/ray_results", help="a folder or URI that all nodes share")
    add("--max-failures", type=_between(int, -1), default=3, help="restarts after a failure; -1 for any number")
    add("--cache-dir", help="a folder or URI that all nodes share")
    add("--skip-bad", action="store_true", help='on_error="skip"')
    add("--set", action="append", type=keyword, default=[], metavar="NAME=VALUE", help="a keyword of the recipe")
    parser.set_defaults(name=None)
    return parser


def parser(description: str | None, batch_size: int, gpu_for: str = "worker") -> argparse.ArgumentParser:
    """For a job that calls `training.fit`."""
    made = plain_parser(description, batch_size, gpu_for)
    add = made.add_argument
    add(
        "--route",
        choices=("loader", "dataset"),
        help="what a new run puts in the trainer's datasets=; if not given, a Ray Dataset where the job has one",
    )
    add("--checkpoint-every", type=count, default=500, help="steps; there is also one after each epoch")
    add("--name", type=_name, help="the run's name; the name of an earlier run resumes it")
    add("--new-data", action="store_true", help="resume although files were added or removed")
    add("--split-seed", type=int, help="of the held-out data; if not given, the first that leaves no part empty")
    return made


def reading_options(args: argparse.Namespace) -> dict[str, Any]:
    """For a `read_*` function."""
    return {"cache_dir": args.cache_dir, "on_error": "skip" if args.skip_bad else "raise", **dict(args.set)}


def loader_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"batch_size": args.batch_size, "seed": args.seed, **reading_options(args)}


def run(main: Callable[[], Any], has_set: bool = True) -> None:
    """Run a job, which on bad input exits with the message and no traceback. `has_set` says that it takes --set."""
    has_keywords = any(argument.startswith("--set") for argument in sys.argv)
    try:
        main()
    except (rl.LoaderError, TypeError) as error:
        if isinstance(error, TypeError) and not has_keywords:
            raise
        message = f"--set: {error}" if isinstance(error, TypeError) else str(error)
        for text, flag in _AS_FLAGS.items():
            message = message.replace(text, flag)
        if has_set and re.search(r" [a-z_]+=", message):
            message += "\nGive a keyword by its flag, or if --help shows none, as --set NAME=VALUE."
        sys.exit(f"error: {message}")
