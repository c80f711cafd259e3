"""Fine-tune a published masked language model, such as BERT, on your own texts.

It needs the extra `trainer`. A new run has the learning rate 5e-05, unless --lr says otherwise.
"""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

import raydata_loaders as rl
from jobs import checkpoints, flags, training

_LEARNING_RATE = 5e-5


class Masked(nn.Module):
    """A row's loss is the mean over its hidden tokens."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32).train()

    def forward(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        width = max(1, int(batch["attention_mask"].sum(1).max()))  # The rest is padding in every row.
        ids, mask, labels = (batch[key][:, :width] for key in ("input_ids", "attention_mask", "labels"))
        logits = self.model(input_ids=ids, attention_mask=mask).logits
        summed = nn.functional.cross_entropy(logits.mT, labels, reduction="none").sum(1)
        hidden = (labels != -100).sum(1)
        right = (logits.argmax(2) == labels).sum(1)
        return {"loss": summed / hidden.clamp(min=1), "summed": summed, "hidden": hidden, "right": right}

    @staticmethod
    def summarise(means: Mapping[str, float]) -> dict[str, float]:
        """Over all hidden tokens."""
        hidden = means["hidden"] or float("nan")
        return {"loss": means["summed"] / hidden, "accuracy": means["right"] / hidden}


def _flags() -> argparse.Namespace:
    parser = flags.parser(__doc__, batch_size=16)
    add = parser.add_argument
    add("--model", default="distilbert/distilbert-base-uncased", help="a name on the hub, or a folder on every node")
    add("--valid", help="documents to validate on; if not given, a twentieth of the data")
    add("--text", default="text", help="the text column, if the data is a table")
    add("--seq-len", type=flags.count, default=128, help="tokens in a row; a longer document takes several")
    add("--share", type=float, default=0.15, help="of the tokens that are hidden")
    add("--out", help="a new folder on this machine, to save the model in for from_pretrained")
    args = parser.parse_args()
    if args.out and os.path.lexists(args.out):
        parser.error(f"--out: {args.out} exists. Name a new folder")
    if os.path.isdir(args.model):  # The workers have another working directory.
        args.model = os.path.abspath(args.model)
    return args


def _tokenizer(args: argparse.Namespace) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(args.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        raise rl.LoaderError(f"--model {args.model} cannot be loaded: {error}") from None
    if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or tokenizer.mask_token_id is None:
        raise rl.LoaderError(f"--model {args.model} is no masked language model. Name one such as BERT or RoBERTa.")
    most = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", args.seq_len))
    if args.seq_len > most:
        raise rl.LoaderError(f"--seq-len {args.seq_len} is more than {args.model} takes. Pass at most {most}.")
    return tokenizer


def main() -> None:
    args = _flags()
    tokenizer = _tokenizer(args)
    if args.lr is None and not checkpoints.latest(args).parts:
        args.lr = _LEARNING_RATE
    reading = {"seq_len": args.seq_len, "tokenizer": tokenizer, "text": args.text, "eos": tokenizer.sep_token_id}
    reading["packing"] = "none"  # Many encoders would let packed documents attend to each other.
    mask = rl.transforms.MaskTokens(tokenizer, share=args.share)

    def loader(paths: str) -> rl.Loader:
        return rl.token_loader(paths, **reading | flags.loader_options(args)).map_batches(mask)

    def dataset(**shared: Any) -> Any:
        return rl.read_tokens(args.data, **reading | shared).map_batches(mask)

    valid = loader(args.valid) if args.valid else training.HoldOut(0.05)
    make_model = functools.partial(Masked, args.model)
    result = training.fit(args, make_model, loader(args.data), valid, dataset=dataset, steps={"--share": args.share})
    if args.out and result.checkpoint:
        trained = make_model()
        trained.load_state_dict(checkpoints.read(result.checkpoint)["model"])
        trained.model.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)
        print(f"model: {args.out}")


if __name__ == "__main__":
    flags.run(main)
