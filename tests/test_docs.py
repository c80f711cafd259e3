"""The manual's Python examples run, and its links lead somewhere."""

import re

import pytest
import yaml

from tests import inputs, speech
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_examples_run(page, ray_cluster, tmp_path, monkeypatch):
    makers = {
        "src": inputs.byte_files,
        "shards": inputs.chess_shards,
        "recordings": inputs.recordings,
        "clips": inputs.clips,
        "photos": inputs.photos,
        "speech": speech.corpus,
    }
    for name, make in makers.items():
        make(tmp_path / name)
    for name, path in zip(
        ("train.tsv", "valid.tsv"), sorted(inputs.corpus(tmp_path, 40, 2).glob("*.tsv")), strict=True
    ):
        path.rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), names)
    assert "rl" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_yaml_parses(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert all(yaml.safe_load(block) for block in blocks(page, "yaml"))
