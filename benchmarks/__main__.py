"""Run a benchmark, print its figures, and save them in the scratch folder."""

import argparse
import json
from pathlib import Path

from benchmarks import (
    chats,
    choosing,
    cluster,
    endurance,
    gpu,
    growth,
    images,
    layout,
    light,
    masks,
    rehearsal,
    release,
    results,
    scale,
    speech,
    speed,
    storage,
    tables,
    tokens,
    train,
)
from benchmarks.workloads import WORKLOADS

SUITES = {
    "speed": speed.run,
    "scale": scale.run,
    "endurance": endurance.run,
    "cluster": cluster.run,
    "rehearsal": rehearsal.run,
    "release": release.run,
    "storage": storage.run,
    "layout": layout.run,
    "growth": growth.run,
    "light": light.run,
    "train": train.run,
    "tables": tables.run,
    "tokens": tokens.run,
    "chats": chats.run,
    "masks": masks.run,
    "choosing": choosing.run,
    "speech": speech.run,
    "results": results.run,
    "images": images.run,
    "gpu": gpu.run,
}

parser = argparse.ArgumentParser(
    "benchmarks", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
)
parser.add_argument("suite", nargs="?", choices=list(SUITES), default="speed")
parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), help="speed and scale")
parser.add_argument("--only", default="", help="run only what has this in its label; storage and layout take a|b")
parser.add_argument("--repeats", type=int, default=3, help="speed: alternating repeats")
parser.add_argument("--seconds", type=float, default=5, help="to time a peer; ours on Ray gets longer")
parser.add_argument("--against", default="568d1e4", help="release: the commit to compare with")
parser.add_argument("--pause", type=float, default=20, help="endurance: seconds for which the trainer pauses")
parser.add_argument("--outage", type=float, default=180, help="rehearsal: seconds for which S3 is away")
parser.add_argument("--audio", type=Path, help="a folder of 16 kHz FLAC files, in place of synthetic clips")
parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json for tokens, or a model's folder for chats")
parser.add_argument("--texts", type=Path, help="results: a file with a text on each line, in place of synthetic ones")
parser.add_argument("--scratch", type=Path, default=Path(".bench"), help="for about 25 GB of files")
args = parser.parse_args()
args.scratch = args.scratch.resolve()
figures = SUITES[args.suite](args)
(args.scratch / f"{args.suite}.json").write_text(json.dumps(figures, indent=1))
if args.suite == "speed":
    speed.chart(figures, args.scratch / "speed.png")
