"""Turn PGN games into chess shards on the cluster. There is a row for the position before each move.

    all_inps [448]   seven 8 x 8 planes of 0 and 1, each from a1, b1, ... to h8: pawns, knights, bishops,
                     rooks, queens, kings, and then the pieces of the side to move
    all_outs [4096]  1 at 64 * from + to for each legal move
    all_vals []      the game's result for the side to move: 1, 0 or -1

All are float32. A game is left out, and counted, for the first of these that applies: a variant, Chess960
among them, whether a tag says so or only the FEN; unknown notation, such as German or lower-case piece
letters; an error, such as an illegal move, in any of its lines; no moves; a null move in its main line;
no result. Other games that start from a FEN are kept. Files may be compressed, as Lichess's .pgn.zst are.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import logging
import re
import sys
from collections.abc import Iterator

import chess
import chess.pgn
import numpy as np

import raydata_loaders as rl

_RESULTS = {"1-0": 1.0, "0-1": -1.0, "1/2-1/2": 0.0}
_TAGS_AND_COMMENTS = re.compile(r"\{[^}]*\}?|;.*|^[\[%].*", re.MULTILINE)
_NOTATION = re.compile(
    r"""[PNBRQK]?[a-h]?[1-8]?[-x]?[a-h][1-8](=?[NBRQnbrq](?![a-h1-8x]))? | O-O(-O)? | 0-0(-0)? | e\.?p\b  # moves
    | -- | Z0 | 0000 | @@@@                                  # null moves
    | 1[-–]0 | 0[-–]1 | (1/2|½)[-–](1/2|½) | [1-9]\d*        # results and numbers of moves
    | \$\d+ | [-+\#!?=/~*().,…±∓⩲⩱∞□\s\x1a]                  # remarks and punctuation""",
    re.VERBOSE,
)


def has_unknown_notation(text: str) -> bool:
    """python-chess passes over what it does not know, so it would read the knight's move Sf3 as the pawn's f3."""
    moves = _TAGS_AND_COMMENTS.sub(" ", text)
    with contextlib.suppress(UnicodeError):
        moves = moves.encode("latin-1").decode()
    return bool(_NOTATION.sub("", moves))


def is_variant(game: chess.pgn.Game) -> bool:
    if game.headers.get("Variant", "standard").lower() not in ("standard", "chess", "normal", "from position"):
        return True
    try:
        board = game.board()
    except ValueError:  # It is among the game's errors.
        return False
    # Many a FEN is careless about these two, and python-chess passes over what cannot be.
    board.castling_rights = board.clean_castling_rights()
    board.ep_square = None
    return board.chess960 or not board.is_valid()


def reason_to_leave_out(game: chess.pgn.Game, text: str) -> str | None:
    if is_variant(game):
        return "variant"
    if has_unknown_notation(text):
        return "unknown notation"
    if game.errors:
        return "error"
    moves = list(game.mainline_moves())
    if not moves:
        return "no moves"
    if not all(moves):
        return "null move"
    return None if game.headers.get("Result") in _RESULTS else "no result"


def positions(game: chess.pgn.Game) -> Iterator[tuple[list[int], list[int], float]]:
    board, result = game.board(), _RESULTS[game.headers["Result"]]
    for move in game.mainline_moves():
        planes = [board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings]
        legal = [64 * option.from_square + option.to_square for option in board.legal_moves]
        yield [*planes, board.occupied_co[board.turn]], legal, result if board.turn == chess.WHITE else 0.0 - result
        board.push(move)


def encode(text: str) -> dict[str, np.ndarray] | str:
    """The rows of a game, or the reason to leave it out."""
    logging.getLogger("chess.pgn").disabled = True  # Errors are counted instead.
    game = chess.pgn.read_game(io.StringIO(text))
    assert game is not None  # The text is never empty.
    if reason := reason_to_leave_out(game, text):
        return reason
    planes, legal, values = zip(*positions(game), strict=True)
    inputs = np.unpackbits(np.array(planes, "<u8").view(np.uint8), axis=1, bitorder="little")
    moves = np.zeros((len(legal), 4096), np.float32)
    for row, columns in zip(moves, legal, strict=True):
        row[columns] = 1
    return {"all_inps": inputs.astype(np.float32), "all_outs": moves, "all_vals": np.array(values, np.float32)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pgn", nargs="+", help="files, folders, globs or URIs")
    parser.add_argument("out", help="a new folder or URI that all nodes share")
    parser.add_argument("--shard-rows", type=int, default=4096, help="a shard ends with the game that reaches this")
    parser.add_argument("--piece-bytes", type=int, default=1 << 20, help="PGN for each task")
    parser.add_argument("--engine", choices=("ray", "inline"), default="ray")
    args = parser.parse_args()
    try:
        sizes = {"shard_rows": args.shard_rows, "piece_bytes": args.piece_bytes}
        print(json.dumps(rl.convert_pgn(args.pgn, args.out, encode, engine=args.engine, **sizes)))
    except rl.LoaderError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
