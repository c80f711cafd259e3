"""The cached scan of a user's `Source` lasts as long as the code and the values that it depends on."""

import importlib
import sys

import pytest

import raydata_loaders as rl
from tests import inputs, processes

SOURCE = """import argparse, functools, os
{top}

class Rows:
    def scan(self, file):
        {inside}
        return file.seek(0, 2) // {width}

    def read(self, file, rows, draws):
        return {{"row": rows}}
"""

# What stands at the top of the source's module and in its method, and the expression for the width.
WAYS = [
    ("import my_format.sizes", "", "my_format.sizes.WIDTH"),
    ("from my_format.sizes import WIDTH", "", "WIDTH"),
    ("from my_format.sizes import cached", "", "cached()"),
    ("from my_format.sizes import Header", "", "Header().width"),
    ("import my_format.sizes as sizes", "", "getattr(sizes, 'WIDTH')"),
    ("", "from .sizes import WIDTH", "WIDTH"),
    ("", "import my_format.sizes", "my_format.sizes.WIDTH"),
    ("flags = argparse.Namespace(width=int(os.environ['WIDTH']))", "", "flags.width"),
    ("width = functools.partial(int, os.environ['WIDTH'])", "", "width()"),
    ("", "", "int(os.environ['WIDTH'])"),
    ("NAME = 'WIDTH'", "", "int(os.getenv(NAME))"),
    ("import pandas; frame = pandas.DataFrame({'width': [os.environ['WIDTH']]})", "", "int(frame['width'][0])"),
    ("import collections; widths = collections.deque([os.environ['WIDTH']])", "", "int(widths[0])"),
    ("import types; sizes = types.MappingProxyType({'a': os.environ['WIDTH']})", "", "int(sizes['a'])"),
    ("widths = {'a': os.environ['WIDTH']}.values()", "", "int(min(widths))"),
    ("from my_format.sizes import by_name", "", "by_name['a']"),
    ("from my_format.sizes import layout", "", "layout.width()"),
    ("import torch; width = torch.tensor(int(os.environ['WIDTH']))", "", "int(width)"),
]

SIZES = """import collections, functools, typing
WIDTH = {}
cached = functools.cache(lambda: WIDTH)

class Header:
    width = property(lambda self: WIDTH)

class Layout(typing.NamedTuple):
    name: str

    def width(self):
        return WIDTH

layout = Layout("a")
by_name = collections.defaultdict(lambda: WIDTH)
"""


@pytest.mark.parametrize(("top", "inside", "width"), WAYS)
def test_a_change_to_what_the_source_uses_makes_for_a_new_scan(top, inside, width, tmp_path, monkeypatch):
    inputs.write(tmp_path / "my_format" / "source.py", SOURCE.format(top=top, inside=inside, width=width))
    path = inputs.write(tmp_path / "a", "a" * 800)
    monkeypatch.syspath_prepend(tmp_path)
    for value in (100, 8):
        inputs.write(tmp_path / "my_format" / "sizes.py", SIZES.format(value))
        monkeypatch.setenv("WIDTH", str(value))
        source = importlib.import_module("my_format.source").Rows()
        count = rl.Loader(source, path, 4, engine="inline").num_samples
        for name in [name for name in sys.modules if name.startswith("my_format")]:
            del sys.modules[name]
        assert count == 800 // value


def test_another_run_with_other_unused_values_keeps_the_scan(tmp_path):
    top = (
        "import logging, time, numpy as np, pandas, torch, raydata_loaders as rl\n"
        "flags = argparse.Namespace(width=8, began=time.time())\n"
        "held = torch.ones(3), pandas.DataFrame({'a': ['b'], 'c': [1]}), logging.getLogger('mine')"
    )
    inside = "print('scan' if 'a' in {'a', 'b', 'c'} else np.array(held))"
    run = "print(rl.Loader(Rows(), 'a', 4, engine='inline').num_samples)"
    inputs.write(tmp_path / "train.py", SOURCE.format(top=top, inside=inside, width="flags.width") + run)
    inputs.write(tmp_path / "a", "a" * 800)
    said = [processes.run([sys.executable, "train.py"], cwd=tmp_path)[1] for _ in range(2)]
    assert said == ["scan\n100\n", "100\n"]
