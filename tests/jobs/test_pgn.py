import io
import json
import random

import chess.pgn
import pyarrow as pa
import pytest
import torch

import raydata_loaders as rl
from jobs.pgn_to_shards import encode
from tests import inputs
from tests.streams import same

LEFT_OUT = {
    "variant": '[Variant "Crazyhouse"]\n[Result "1-0"]\n\n1. e4 1-0',
    "error": '[Result "1-0"]\n\n1. e4 e4 1-0',
    "null move": '[Result "1-0"]\n\n1. e4 -- 2. d4 1-0',
    "no result": '[Result "*"]\n\n1. e4 *',
    "no moves": '[Result "0-1"]\n\n0-1',
}


def games(count):
    rng, texts = random.Random(0), []
    for _ in range(count):
        board = chess.Board()
        for _ in range(rng.randint(1, 14)):
            if not board.is_game_over():
                board.push(rng.choice(list(board.legal_moves)))
        game = chess.pgn.Game.from_board(board)
        game.headers.update(White="Hübner", Result=rng.choice(["1-0", "0-1", "1/2-1/2"]))
        texts.append(str(game))
    return texts


def rows(folder):
    return rl.chess_loader(folder, 10_000, shuffle=False, engine="inline").batch(0)


@pytest.mark.parametrize(
    ("encoding", "end"), [("latin-1", "\r\n"), ("utf-8-sig", "\n"), ("utf-16", "\n"), ("utf-8", "\r")]
)
def test_positions_equal_python_chess_however_the_file_is_split(encoding, end, tmp_path):
    kept = [
        *games(8),
        '[FEN "7k/8/8/8/8/8/P7/K7 b - - 0 1"]\n[SetUp "1"]\n[Result "0-1"]\n\n1... Kg8 { a\n\n[note] } 0-1',
    ]
    text = "\n\n".join([*kept[:4], *LEFT_OUT.values(), *kept[4:]]).replace("\n", end)
    path = inputs.write(tmp_path / "games.PGN", text.encode(encoding))
    expected = []
    for game in (chess.pgn.read_game(io.StringIO(each)) for each in kept):
        for node in game.mainline():
            board, planes, moves = node.parent.board(), torch.zeros(7, 64), torch.zeros(64, 64)
            for square, piece in board.piece_map().items():
                planes[piece.piece_type - 1, square], planes[6, square] = 1, float(piece.color == board.turn)
            for move in board.legal_moves:
                moves[move.from_square, move.to_square] = 1
            value = {"1-0": 1, "0-1": -1, "1/2-1/2": 0}[game.headers["Result"]] * (1 if board.turn else -1)
            expected.append(torch.cat([planes.flatten(), moves.flatten(), torch.tensor([value])]))
    for piece_bytes in (1 << 20, 97):
        out = tmp_path / str(piece_bytes)
        summary = rl.convert_pgn(path, out, encode, shard_rows=20, piece_bytes=piece_bytes, engine="inline")
        assert summary == json.loads((out / "data_stats.json").read_text())
        assert (summary["games"], summary["left_out"]) == (9, dict.fromkeys(LEFT_OUT, 1))
        found = rows(out)
        assert torch.equal(
            torch.cat([found["all_inps"], found["all_outs"], found["all_vals"][:, None]], 1), torch.stack(expected)
        )
    with pytest.raises(rl.LoaderError, match="not empty"):
        rl.convert_pgn(path, out, encode, shard_rows=20, piece_bytes=97, engine="inline")


def convert(path, piece_bytes=1 << 20):
    out = path.with_name(f"{path.name}-{piece_bytes}-shards")
    return rl.convert_pgn(path, out, encode, shard_rows=20, piece_bytes=piece_bytes, engine="inline"), rows(out)


@pytest.mark.parametrize(
    "layout",
    [
        lambda texts: "\n".join(texts),
        lambda texts: "".join(texts),
        lambda texts: "\n\ufeff".join(texts),
        lambda texts: "\n".join(texts).replace("\n\n", "\n"),
        lambda texts: "\n\n".join(texts).replace("\n", "\n\n"),
        lambda texts: "\n\n".join(texts).replace("\n", "\r\r\n"),
        lambda texts: "\n\n".join(texts).replace(" 2. ", "\n\n2. "),
    ],
    ids=["no gap", "one line", "bom", "no blank lines", "double spaced", "cr cr lf", "blank among moves"],
)
def test_games_end_where_the_next_tags_begin_whatever_the_blank_lines(layout, tmp_path):
    tricky = '[FEN "7k/8/8/8/8/8/P7/K7 w - - 0 1"]\n[Result "1-0"]\n\n1. a3 { see\n[Event "x"]\n} ; {\nKg8 1-0'
    texts = [*games(3), *LEFT_OUT.values(), tricky, *games(2)]
    summary, clean = convert(inputs.write(tmp_path / "clean.pgn", "\n\n".join(texts)))
    assert (summary["games"], summary["left_out"]) == (6, dict.fromkeys(LEFT_OUT, 1))
    for piece_bytes in (1 << 20, 97):
        found, batch = convert(inputs.write(tmp_path / "a.pgn", layout(texts)), piece_bytes)
        assert found["left_out"] == summary["left_out"] and same(batch, clean)


def test_games_with_no_tags_or_no_moves_stay_apart(tmp_path):
    text = '[Event "a"]\n[Variant "Atomic"]\n\n[Event "b"]\n[Result "1-0"]\n\n1. e4 1-0\n\n1. d4 d5 0-1\n'
    summary, _ = convert(inputs.write(tmp_path / "a.pgn", text))
    assert (summary["games"], summary["positions"], summary["left_out"]) == (2, 3, {"variant": 1})


def test_tasks_that_share_a_compressed_file_give_its_games_in_order(tmp_path):
    text = "\n\n".join(games(24))
    _, clean = convert(inputs.write(tmp_path / "a.pgn", text))
    inputs.write(tmp_path / "packed/a.pgn.zst", pa.compress(text.encode(), "zstd", asbytes=True))
    for piece_bytes in (1 << 20, 200):
        summary, batch = convert(tmp_path / "packed", piece_bytes)
        assert summary["games"] == 24 and same(batch, clean)


@pytest.mark.parametrize(
    "moves", ["2. nf3", "2. Sf3 Sf6", "2. ♘f3", "2. N:f3", "2. Nf3 Nf6 3. Bc4 Bc5 4. o-o o-o 5. d3"]
)
def test_a_game_in_a_notation_that_python_chess_would_misread_is_left_out(moves):
    assert encode(f'[Result "1-0"]\n\n1. e4 e5 {moves} 1-0'.encode().decode("latin-1")) == "unknown notation"


def test_remarks_and_long_moves_are_known_notation():
    moves = "1.e2-e4! $1 a6?! 2.e5 ± {Sf3 ♘} 2…d5 (2... h6 +/-) 3. exd6 e.p. ; o-o\nQxd6 = ½-½"
    assert len(encode(f'[Result "1/2-1/2"]\n\n{moves}'.encode().decode("latin-1"))["all_vals"]) == 6


@pytest.mark.parametrize(
    "fen",
    [
        "bqnbrkrn/pppppppp/8/8/8/8/PPPPPPPP/BQNBRKRN w KQkq - 0 1",
        "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/PPPPPPPP w kq - 0 1",
    ],
    ids=["chess960", "horde"],
)
def test_a_variant_that_only_the_fen_shows_is_left_out(fen):
    assert encode(f'[FEN "{fen}"]\n[Result "1-0"]\n\n1. e4 e5 1-0') == "variant"
