"""`raydata-loaders`: its commands and their flags."""

from __future__ import annotations

import argparse
import ast
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import raydata_loaders
from raydata_loaders.cli import choice, report
from raydata_loaders.cli.plot import plot
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.location import resolve
from raydata_loaders.index import cache
from raydata_loaders.index.store.manifest import MEND, is_store, read_manifest
from raydata_loaders.index.store.verify import problems
from raydata_loaders.kinds.recognise import recognise
from raydata_loaders.kinds.registry import KINDS
from raydata_loaders.options import shared
from raydata_loaders.recipes.prepare import prepare
from raydata_loaders.runtime.calls import runner
from raydata_loaders.terminal import printable, say, show_warning


def _keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("raydata-loaders", description="Reproducible PyTorch data loaders on Ray Data.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {raydata_loaders.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        sub.set_defaults(run=run)
        sub.add_argument("--cache-dir", metavar="DIR", help="the cache (default: ~/.cache/raydata_loaders)")
        return sub

    def data_flags(sub: argparse.ArgumentParser, engine: str | None) -> None:
        sub.add_argument("path", metavar="PATH", help="a file, folder, glob, URI or store")
        recipes = sorted(name for name, kind in KINDS.items() if kind.loader)
        sub.add_argument("--recipe", choices=recipes, help="the kind of data (default: recognise it)")
        sub.add_argument(
            "--set",
            action="append",
            type=_keyword,
            default=[],
            metavar="NAME=VALUE",
            help="a keyword of the recipe, as in --set text=question --set \"columns=['label']\"",
        )
        default = engine or "ray for over 1 GB, else inline"
        sub.add_argument("--engine", choices=("ray", "inline"), default=engine, help=f"default: {default}")

    demo = command("demo", _demo, "train a small byte model on two workers")
    demo.add_argument("data", nargs="?", metavar="FOLDER", help="files to train on (default: Python's own library)")
    demo.add_argument("--steps", type=_count, default=1500, help="steps for each worker (default: 1500)")

    inspect = command("inspect", _inspect, "show what some data holds, and the Python line that loads it")
    data_flags(inspect, None)
    inspect.add_argument("--batch-size", type=_count, metavar="N", help="samples in a batch, for each rank")
    inspect.add_argument("--world-size", type=_count, default=1, metavar="N", help="ranks to count steps for")
    inspect.add_argument(
        "--choose",
        metavar="CALLS",
        help="members of the loader, as in \"filter(col('length') < 50).resample('label')\"",
    )
    inspect.add_argument("--batch", type=int, metavar="K", help="list the samples of step K on each rank")
    start = inspect.add_mutually_exclusive_group()
    start.add_argument("--epoch", type=int, default=0, metavar="E", help="count steps from the top of this epoch")
    start.add_argument("--state", metavar="FILE", help="count steps from a loader's state, saved as JSON")
    inspect.add_argument(
        "--loop", choices=("epochs", "repeat"), help="past an epoch's end: whether the run had repeat=True"
    )
    inspect.add_argument("--plot", metavar="OUT.png", help="draw a batch: the first, or rank 0's at step K")
    inspect.add_argument("--json", action="store_true", help="print JSON, for scripts")

    store = command("prepare", _prepare, "preprocess once on the cluster, into a store that the same recipe opens")
    data_flags(store, "ray")
    store.add_argument("out", metavar="OUT", help="a new folder or URI, or an earlier store to bring up to date")
    store.add_argument("--shuffle", action="store_true", help="shuffle the rows, and lay them out for few requests")

    verify = command("verify", _verify, "check every shard of a store against its checksum")
    verify.add_argument("store", metavar="STORE", help="a folder or URI")
    verify.add_argument("--engine", choices=("ray", "inline"), default="inline", help="default: inline")

    command("cache", _cache, "list or clear the cache").add_argument("action", choices=("list", "clear"))
    return parser


def _keywords(args: argparse.Namespace) -> dict[str, Any]:
    return dict(args.set) | ({"cache_dir": args.cache_dir} if args.cache_dir else {})


def _demo(args: argparse.Namespace) -> None:
    from raydata_loaders.cli.demo import demo

    demo(args.data, args.steps, args.cache_dir)


def _inspect(args: argparse.Namespace) -> None:
    keywords = _keywords(args) | ({"batch_size": args.batch_size} if args.batch_size else {})
    state, stream = choice.read_state(args.state) if args.state else (None, {})
    recipe: Any = args.recipe or stream.get("recipe")
    guess = recognise(args.path, recipe, (choice.keywords_in(stream, KINDS[recipe]) if state else {}) | keywords)
    if found := guess.kind.conversion(guess):
        if args.plot or args.batch is not None or args.choose:
            guess.notes.append("No plot was written and no batch is listed, as games have none. Inspect the shards.")
    else:
        guess, loader = guess.kind.inspect(guess, args.engine)
        chosen, calls = choice.chosen(loader, args.choose, state)
        step = report.Step.find(chosen, args.world_size, args.batch or 0, args.epoch, args.loop)
        found = report.of_loader(guess, loader, step)
        found["python"] += "".join(f".{call}" for call in calls)
        found |= {"chosen": choice.what_was_kept(loader, chosen)} if calls else {}
        found |= {"batch": step.samples()} if args.batch is not None or state else {}
        if args.plot:
            found["notes"] += plot(guess, chosen, step.shown_batch(), args.plot)
    say(*(json.dumps(found, indent=1).splitlines() if args.json else report.render(guess.kind, found)))


def _prepare(args: argparse.Namespace) -> None:
    guess = recognise(args.path, args.recipe, _keywords(args))
    for note in guess.notes:
        say(f"note: {note}")
    done = prepare(loader := guess.load(engine=args.engine), args.out, shuffle=args.shuffle)
    guess.kind.fit(guess, loader)
    say(
        f"{done['samples']:,} samples in {done['shards']:,} shards, {report.size(done['bytes'])}; "
        f"{done['written']:,} shards written now. Load it with:",
        f"  {guess.line(args.out)}",
    )


def _verify(args: argparse.Namespace) -> None:
    folder = resolve(args.store)
    if not is_store(folder):
        raise LoaderError(f"{folder}: this is not a store. Name the folder that prepare wrote.")
    manifest = read_manifest(folder)
    with runner(shared({"engine": args.engine})) as run:
        found = problems(folder, manifest, run)
    if found:
        raise LoaderError(*(f"{problem}." for problem in found), MEND)
    size = report.size(sum(shard.bytes for shard in manifest.shards))
    say(f"{folder}: all {len(manifest.shards):,} shards are sound ({size}, store version {manifest.version}).")


def _cache(args: argparse.Namespace) -> None:
    options = shared({"cache_dir": args.cache_dir})
    entries = cache.entries(options)
    for folder, about, size in entries:
        if args.action == "clear":
            folder.delete_folder()
        say(f"{report.size(size):>10}  {about.get('recipe', '?'):<10} {about.get('path', '?')}")
    total = report.size(sum(size for _, _, size in entries))
    say(f"{total:>10}  {'cleared from' if args.action == 'clear' else 'in'} {cache.cache_root(options)}")


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names and text may be in any script.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            args.run(args)
    except (LoaderError, TypeError) as error:  # A wrong --set is a TypeError.
        lines = error.lines() if isinstance(error, LoaderError) else [str(error)]
        if hasattr(args, "set") and re.search(r" [a-z_]+=", str(error)):
            lines.append("On this command line, give a keyword as --set NAME=VALUE.")
        sys.exit(f"error: {printable(lines)}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
