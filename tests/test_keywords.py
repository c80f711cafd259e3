"""An editor and mypy see every keyword, and what they see is what the functions take."""

import dataclasses
import inspect
import re

import mypy.api
import pytest

import raydata_loaders as rl
from raydata_loaders.formats.dialect import Dialect, DialectKeywords
from raydata_loaders.options import DatasetOptions, OptionKeywords, Options, ReaderKeywords
from tests.conftest import ROOT

PROGRAM = """
import raydata_loaders as rl
rl.byte_loader("src", 8, 2, seed=1).with_options(batch_size=4, shuffle=False)
rl.read_audio("clips", channel=0, encoding="cp1252", seed=1, epoch=0)
rl.DataConfig(), rl.collate
rl.byte_loader("src", 8, 2, sede=1)  # sede
rl.audio_loader("clips", chanel=0)  # chanel
rl.byte_loadr  # byte_loadr
rl.read_table("rows.csv", drop_last=True)  # drop_last
rl.table_loader("rows.csv", 2, seed="1")  # seed
"""


def test_mypy_reports_misspelt_keywords_and_names(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # Only our own package is read, as torch and Ray would take a minute.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\nno_site_packages = True\n"
    )
    arguments = [f"--config-file={tmp_path}/mypy.ini", f"--cache-dir={tmp_path}/cache", f"{tmp_path}/program.py"]
    errors = dict(re.findall(r"program.py:(\d+): error: (.*)", mypy.api.run(arguments)[0]))
    wrong = {str(at): line.split("# ")[1] for at, line in enumerate(PROGRAM.splitlines(), 1) if "#" in line}
    assert errors.keys() == wrong.keys()
    assert all(f'"{word}"' in errors[line] for line, word in wrong.items()), errors


def test_the_declared_keywords_are_the_fields_that_take_them():
    def fields(cls):
        return {field.name for field in dataclasses.fields(cls)}

    assert set(OptionKeywords.__annotations__) == fields(Options)
    assert set(ReaderKeywords.__annotations__) < fields(DatasetOptions)
    assert set(DialectKeywords.__annotations__) == fields(Dialect)


def test_no_public_function_takes_undeclared_keywords():
    public = [getattr(module, name) for module in (rl, rl.transforms) for name in module.__all__]
    public += [member for name, member in vars(rl.Loader).items() if not name.startswith("_")]
    for function in (each.__init__ if inspect.isclass(each) else each for each in public):
        if inspect.isfunction(function) and function.__module__.startswith("raydata_loaders"):
            for parameter in inspect.signature(function).parameters.values():
                assert parameter.kind != parameter.VAR_KEYWORD or parameter.annotation.startswith("Unpack["), function


def test_a_misspelt_keyword_of_one_kind_gets_a_hint():
    with pytest.raises(TypeError, match="Did you mean 'channel'"):
        rl.audio_loader("clips", chanel=0)
    with pytest.raises(TypeError, match="Did you mean 'delimiter'"):
        rl.read_table("rows.csv", delimeter=";")


PAGES = {
    "audio": ["speech"],
    "byte": ["recipes"],
    "chess": ["tables"],
    "image": ["images", "text-files"],
    "sentence": ["sentences", "text-files"],
    "session": ["recordings"],
    "table": ["tables", "text-files"],
    "token": ["language-models", "text-files"],
}


@pytest.mark.parametrize("kind", PAGES)
def test_the_manual_names_every_keyword_of_a_loader_on_its_page(kind):
    function = getattr(rl, f"{kind}_loader")
    *named, rest = inspect.signature(function).parameters.values()
    declared = function.__globals__[rest.annotation.removeprefix("Unpack[").removesuffix("]")]
    keywords = {parameter.name for parameter in named[1:]} | set(declared.__annotations__)
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in [*PAGES[kind], "loader"])
    assert {name for name in keywords if not re.search(rf"[`( ]{name}[`=,]", text)} == set()
