"""What runs in an actor of a pool: the model, made once, and the chain of maps that comes with each block."""

from __future__ import annotations

import time

import numpy as np

from raydata_loaders.batches.blocks import Block
from raydata_loaders.batches.maker import Chain
from raydata_loaders.runtime.failure import Failure
from raydata_loaders.runtime.pacer import make_until_error
from raydata_loaders.runtime.ray import pickles

_KEPT = 16


class ModelStage:
    """Ray's dashboard shows this class's name."""

    def __init__(self) -> None:
        self._chains: dict[str, Chain] = {}  # The most recently used is last.
        self._first = True

    def started(self) -> None:
        """It returns once the actor has a node."""

    def construct(self, pickled: np.ndarray) -> Failure | None:
        try:
            self._model = pickles.loads(pickled.data)
            self._model.function  # noqa: B018
        except Exception as error:
            return Failure(error)
        return None

    def _chain(self, key: str, pickled: np.ndarray) -> Chain:
        if (chain := self._chains.pop(key, None)) is None:
            chain = pickles.loads(pickled.data)
            chain = chain.led_by(chain.maps[0].with_model(self._model))
        self._chains[key] = chain
        if len(self._chains) > _KEPT:
            del self._chains[next(iter(self._chains))]
        return chain

    def _advance(self, chain: Chain, block: Block) -> list[Block | Failure]:
        block.first = block.first or self._first
        self._first = False
        whole = slice(0, len(block))
        return make_until_error(lambda span: chain.advance(block if span == whole else block.at(span)), 0, len(block))

    def run(
        self, key: str, pickled: np.ndarray, blocks: list[Block | Failure] | Failure
    ) -> tuple[list[Block | Failure], float]:
        """A task's result after this stage, and the seconds that the stage took. Nothing follows a `Failure`."""
        began = time.perf_counter()
        made: list[Block | Failure] = []
        try:
            for block in blocks if isinstance(blocks, list) else [blocks]:
                made += [block] if isinstance(block, Failure) else self._advance(self._chain(key, pickled), block)
                if isinstance(made[-1], Failure):
                    break
        except Exception as error:
            made.append(Failure(error))
        return made, time.perf_counter() - began
