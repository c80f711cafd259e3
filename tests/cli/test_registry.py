import json

import matplotlib.image

import raydata_loaders as rl
from raydata_loaders.kinds.kind import Advice, Kind
from raydata_loaders.kinds.registry import KINDS
from tests import inputs


class GenomeKind(Kind):
    name = "genomes"
    loader = staticmethod(rl.byte_loader)
    defaults = {"context_size": 8, "batch_size": 4}
    endings = (".fasta",)

    def advise(self, listing, given):
        return Advice({"extensions": [".fasta"]}, "Headers count as bases.")

    def add_facts(self, found, guess, loader, batch, epoch):
        found["bases"] = found["bytes"]

    def summary_lines(self, found):
        return [f"  bases      {found['bases']}"]


def test_a_kind_in_the_registry_is_recognised_shown_drawn_and_prepared(cli, tmp_path, monkeypatch):
    folder = inputs.write(tmp_path / "data/a.fasta", "ACGT" * 50).parent
    assert json.loads(cli("inspect", folder, "--json"))["recipe"] == "bytes"
    monkeypatch.setitem(KINDS, GenomeKind.name, GenomeKind())
    printed = cli("inspect", folder, "--plot", tmp_path / "a.png")
    assert printed.startswith(f"{folder}: genomes\n")
    assert "  bases      200\n" in printed and "Headers count as bases." in printed
    assert "context_size=8, batch_size=4, extensions=['.fasta'])" in printed
    assert matplotlib.image.imread(tmp_path / "a.png").std() > 0.05
    assert "written now" in cli("prepare", folder, tmp_path / "store", "--recipe", "genomes", "--engine", "inline")
