"""Hiding tokens for a masked language model, as BERT does."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import InitVar, dataclass, field
from typing import Any

import numpy as np

from raydata_loaders.arrays import NO_LABEL, Coding, Column, Ragged, bounds
from raydata_loaders.errors import LoaderError
from raydata_loaders.options import check_int
from raydata_loaders.transforms.draws import Drawing, column, hashes
from raydata_loaders.transforms.padding import ragged
from raydata_loaders.transforms.tokenizer import Tokenizer

_MASKED, _REPLACED = 0.8, 0.1  # of the chosen tokens. The rest stay as they are.
_MASK_NAMES = ("[MASK]", "<mask>")
# Columns beside the tokens, and the value by which each spares one.
_SPARED = {"attention_mask": 0, "label_mask": 0, "special_tokens_mask": 1, "labels": NO_LABEL}


def _facts(given: Any) -> tuple[int | None, int, set[int]]:
    """A tokenizer's id for the mask if that is known, its size, and its special ids."""
    own = Tokenizer(given)
    named = next((at for at in map(own.id_of, _MASK_NAMES) if at is not None), None)
    specials = {*own.specials.values(), *getattr(given, "all_special_ids", ())}
    return getattr(given, "mask_token_id", named), own.size, specials


def _flat(rows: np.ndarray) -> np.ndarray:
    return np.concatenate(list(rows)) if rows.dtype == object else rows.reshape(-1)


def _read_beside(key: str, names: Collection[str]) -> list[str]:
    return [name for name in ("id", f"{key}_lengths", *_SPARED) if name in names]


def _no_tokens(key: str) -> LoaderError:
    return LoaderError(f"MaskTokens needs rows of token ids in {key!r}. Tokenize them, or name others with key=.")


@dataclass(frozen=True)
class MaskTokens(Drawing):
    """Choose a `share` of the tokens in `key`: 80% of them become `mask_id`, 10% a random id, and 10% stay.

    It adds `labels`, which are the original ids where chosen and -100 elsewhere. `key` is `input_ids`, or else `text`.
    It never chooses padding, special tokens, ids from `vocab_size` up, or tokens that the batch leaves without a label.
    `mask_id` and `vocab_size` default to those of the `tokenizer`, which also says which tokens are special.

        loader = token_loader("corpus/", 128, 32, tokenizer, packing="none").map_batches(MaskTokens(tokenizer))
    """

    tokenizer: InitVar[Any] = None
    mask_id: int | None = None
    vocab_size: int | None = None
    share: float = 0.15
    key: str | None = None
    _specials: tuple[int, ...] = field(default=(), init=False, repr=False)

    def __post_init__(self, tokenizer: Any) -> None:
        super().__post_init__()
        mask_id, size, specials = (None, None, set[int]()) if tokenizer is None else _facts(tokenizer)
        mask_id = mask_id if self.mask_id is None else self.mask_id
        size = size if self.vocab_size is None else self.vocab_size
        if mask_id is None or size is None:
            raise LoaderError("MaskTokens needs a tokenizer that has a mask token, or else mask_id= and vocab_size=.")
        if not 0 < self.share <= 1:
            raise LoaderError(f"share={self.share} must be above 0, and at most 1.")
        object.__setattr__(self, "mask_id", check_int("mask_id", mask_id, 0))
        object.__setattr__(self, "vocab_size", check_int("vocab_size", size, 2))
        object.__setattr__(self, "_specials", tuple(sorted({*specials, mask_id})))

    @functools.cached_property
    def _ordinary(self) -> np.ndarray:
        """The ids that are not special."""
        return np.setdiff1d(np.arange(self.vocab_size or 0), self._specials)

    @functools.cached_property
    def _is_ordinary(self) -> np.ndarray:
        """By id. Its last entry stands for all ids outside the vocabulary."""
        return np.isin(np.arange(1 + (self.vocab_size or 0)), self._ordinary)

    def _chosen(self, seeds: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the places in them, below `lengths`. A hash has 16 bits for each of four tokens."""
        hashed = hashes(seeds[:, None], np.tile(np.arange(-(-int(lengths.max()) // 4)), (len(seeds), 1)))
        draws = hashed.astype("<u8", copy=False).view("<u2")
        rows, places = np.divmod(np.flatnonzero(draws < round(self.share * (1 << 16))), max(1, draws.shape[1]))
        real = places < lengths[rows]
        return rows[real], places[real]

    def _key_among(self, names: Collection[str]) -> str:
        if "cu_seq_lens_q" in names:
            raise LoaderError("MaskTokens draws for each row, and this batch's rows are joined. Drop flatten=True.")
        return self.key or ("text" if "text" in names and "input_ids" not in names else "input_ids")

    def _allowed(self, flat: Mapping[str, np.ndarray], at: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Which of the `tokens` at those places may be learned."""
        ids = tokens[at]
        allowed = self._is_ordinary[ids.clip(-1, self.vocab_size)]
        for name in _SPARED.keys() & flat.keys():
            values = flat[name][at] if len(flat[name]) == len(tokens) else None
            if values is None or (name == "labels" and ((values != ids) & (values != NO_LABEL)).any()):
                raise LoaderError(
                    f"The batch's {name!r} is not that of its tokens. Drop or rename it before MaskTokens."
                )
            allowed &= values != _SPARED[name]
        return allowed

    def _mask(self, tokens: np.ndarray, widths: np.ndarray, key: str, flat: Mapping[str, np.ndarray]) -> np.ndarray:
        """Change `tokens`, which are rows of these `widths` end to end, and give their labels.

        `flat` has the batch's other columns in the same way.
        """
        seeds = (self._draw(flat, len(widths), "mask tokens") * 2.0**53).astype(np.uint64)
        rows, places = self._chosen(seeds, np.minimum(widths, flat.get(f"{key}_lengths", widths)))
        at = bounds(widths)[rows] + places
        allowed = self._allowed(flat, at, tokens)
        at = at[allowed]
        labels = np.full_like(tokens, NO_LABEL)
        labels[at] = tokens[at]
        draws = hashes(~seeds[rows[allowed]], places[allowed])
        fate = (draws >> np.uint64(32)) * 2.0**-32
        np.put(tokens, at[fate < _MASKED], self.mask_id or 0)
        replaced = fate >= 1 - _REPLACED
        tokens[at[replaced]] = self._ordinary[draws[replaced].astype(np.uint32) % len(self._ordinary)]
        return labels

    def __call__(
        self, batch: Mapping[str, np.ndarray], generator: np.random.Generator | None = None
    ) -> dict[str, np.ndarray]:
        """It draws by each sample's id and not from a `generator`, so that its masks do not depend on the batch."""
        key = self._key_among(batch)
        given = np.asarray(column(batch, key))
        if np.ndim(given[0]) != 1 or (tokens := _flat(given)).dtype.kind not in "iu":
            raise _no_tokens(key)
        is_ragged = given.dtype == object
        widths = np.array(list(map(len, given))) if is_ragged else np.full(len(given), given.shape[1])
        tokens = tokens.astype(np.int64)
        labels = self._mask(tokens, widths, key, {name: _flat(batch[name]) for name in _read_beside(key, batch)})

        def shaped(values: np.ndarray) -> np.ndarray:
            return ragged(Ragged(values, widths).split()) if is_ragged else values.reshape(given.shape)

        return {**batch, key: shaped(tokens), "labels": shaped(labels)}

    def columns(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        """The same for many padded batches at once, whose ids stay narrow."""
        key = self._key_among(columns)
        given = column(columns, key)
        values = given.values if given.coding.codec == "plain" else given.wide()
        shapes = given.shapes or [values.shape]
        if len(shapes[0]) != 2 or not given.coding.dtype.startswith(("int", "uint")):
            raise _no_tokens(key)
        widths = np.repeat([shape[1] for shape in shapes], [shape[0] for shape in shapes])
        tokens = values.astype(np.int32 if np.can_cast(values.dtype, np.int32) else np.int64, order="C")
        flat = {name: columns[name].wide().reshape(-1) for name in _read_beside(key, columns)}
        labels = self._mask(tokens.reshape(-1), widths, key, flat).reshape(tokens.shape)
        wide = Coding("int64")
        return {**columns, key: Column(tokens, wide, given.shapes), "labels": Column(labels, wide, given.shapes)}
