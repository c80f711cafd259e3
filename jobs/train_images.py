"""Train a small image classifier on random crops, and validate it on center crops."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import raydata_loaders as rl
from jobs import checkpoints, flags, training
from jobs.train_sentences import scores


class Classifier(nn.Module):
    """Strided convolutions, their mean over the image, and a linear layer."""

    def __init__(self, classes: int, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in zip((3, *widths), widths, strict=False):
            layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GELU()]
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        pixels = batch["image"] / 127.5 - 1  # They travel as uint8, and become floats on the model's device.
        return scores(self.head(self.body(pixels).mean((2, 3))), batch["label"], "label")


def main() -> None:
    parser = flags.parser(__doc__, batch_size=32)
    parser.add_argument("--valid", help="images to validate on; if not given, a tenth of the data")
    parser.add_argument("--size", type=flags.count, default=64, help="the side of a crop, in pixels")
    parser.add_argument(
        "--classes", type=flags.count, default=1000, help="how many classes there are, if the labels are numbers"
    )
    args = parser.parse_args()
    options = {"labels": checkpoints.latest(args).tables.get("labels"), **flags.loader_options(args)}
    train = rl.image_loader(args.data, args.size, **options)
    if "label" not in train.batch(0):
        raise rl.LoaderError("The images have no labels. Put each in a folder for its class, or add a column `label`.")
    labels = train.labels
    classes: dict[str, Any] = {"labels": labels}
    options |= {**classes, "crop": "center"}
    centered = rl.image_loader(args.valid or args.data, args.size, **options)
    valid = centered if args.valid else training.HoldOut(0.1, plain=centered)

    def dataset(**shared: Any) -> Any:
        return rl.read_images(args.data, args.size, **(classes | shared))

    make_model = functools.partial(Classifier, len(labels.get("label", range(args.classes))))
    training.fit(args, make_model, train, valid, dataset=dataset, tables=classes)


if __name__ == "__main__":
    flags.run(main)
