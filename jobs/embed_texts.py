"""Embed a column of text with an encoder of transformers, and write Parquet in the order of the input.

A row has its `file` and `row`, its `embedding` of length 1, and the columns that --keep names.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

import raydata_loaders as rl
from jobs import flags, inference, paths


class Embed:
    def __init__(self, model: str, device: str, column: str, pooling: str) -> None:
        from transformers import AutoModel

        self._model = AutoModel.from_pretrained(model, trust_remote_code=False).to(device).eval()
        self._device, self._column, self._pooling = device, column, pooling

    @torch.inference_mode()
    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        ids = torch.from_numpy(batch[self._column]).to(self._device)
        lengths = torch.from_numpy(batch[f"{self._column}_lengths"]).to(self._device)
        real = torch.arange(ids.shape[1], device=self._device) < lengths[:, None]
        states = self._model(input_ids=ids, attention_mask=real.long()).last_hidden_state.float()
        pooled = states[:, 0] if self._pooling == "first" else (states * real[:, :, None]).sum(1)
        return {"embedding": torch.nn.functional.normalize(pooled).cpu().numpy()}


def main() -> None:
    parser = inference.parser(__doc__, "sentence-transformers/all-MiniLM-L6-v2", batch_size=32)
    add = parser.add_argument
    add("--text", default="text", help="the column to embed (%(default)s)")
    add("--keep", nargs="+", default=[], metavar="COLUMN", help="columns of the input to write too, such as its key")
    add("--pooling", choices=("mean", "first"), default="mean", help="of the tokens' vectors (%(default)s)")
    add("--max-length", type=flags.count, default=256, help="tokens; a longer text is cut (%(default)s)")
    args = parser.parse_args()
    tokenizer = inference.pretrained(args, "AutoTokenizer")
    reading = {
        "text": args.text,
        "tokenizer": tokenizer,
        "max_length": min(args.max_length, tokenizer.model_max_length),
    }
    texts = rl.sentence_loader(args.data, args.batch_size, **reading | flags.reading_options(args))
    embedded = inference.in_pool(texts, Embed, args, args.text, args.pooling)
    done = rl.prepare(embedded, args.out, format="parquet", keep=args.keep, overwrite=args.overwrite)
    print(inference.summary(paths.shown(args.out), done, "texts"))


if __name__ == "__main__":
    flags.run(main)
