"""The package's layout and its public names."""

import ast
import inspect
import re

import raydata_loaders as rl
from raydata_loaders.kinds.registry import KINDS
from tests import processes
from tests.conftest import ROOT

LAYERS = ["cli", "integrations", "kinds", "recipes", "loader", "results", "datasets", "choosing", "runtime", "batches"]
LAYERS += ["source", "columns", "index", "formats", "plan", "transforms", "files"]
LAYERS += ["arrays", "buffers", "options", "groups", "keys", "notices", "user_code"]
LAYERS += ["terminal", "digests", "pickling", "errors"]

# The only imports that point up: each module, and the package that it may import from.
UPWARD = {
    "batches/packed.py": "kinds.tokens",
    "batches/packed_mixture.py": "kinds.tokens",
    "batches/packed_rows.py": "kinds.tokens",
    "loader.py": "kinds.sessions",  # for an annotation
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_and_only_the_runtime_and_the_datasets_touch_ray():
    for path in (ROOT / "raydata_loaders").rglob("*.py"):
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for parts in (name.split(".") for name in imports(path) if not layer.startswith("__")):
            if parts[0] == "raydata_loaders" and len(parts) > 1:
                allowed = UPWARD.get(path.relative_to(ROOT / "raydata_loaders").as_posix()) == ".".join(parts[1:3])
                assert allowed or LAYERS.index(parts[1]) >= LAYERS.index(layer), (path, parts)
            if parts[0] == "ray" and parts != ["ray", "data", "Dataset"]:  # That one is for annotations.
                assert layer in ("runtime", "datasets") or path.name == "demo.py" or "ray_train" in path.parts, path
                assert path.name == "internals.py" or not any(part.startswith("_") for part in parts), path


def branches_on_a_kind(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Compare | ast.Match | ast.Subscript):
            constants = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            if constants & set(KINDS) and re.search(r"recipe|kind\.name|KINDS", ast.unparse(node)):
                yield node


def test_no_module_outside_kinds_tests_a_kinds_name_or_imports_its_folder():
    package = ROOT / "raydata_loaders"
    folders = tuple(f"raydata_loaders.kinds.{path.parent.name}." for path in package.glob("kinds/*/__init__.py"))
    outside = {path.relative_to(package).as_posix(): path for path in package.rglob("*.py")}
    outside = {name: path for name, path in outside.items() if not name.startswith("kinds/")}
    assert not [name for name, path in outside.items() if any(branches_on_a_kind(path))]
    importing = {name for name, path in outside.items() if any(each.startswith(folders) for each in imports(path))}
    assert importing <= {"__init__.py", *UPWARD}


def test_raw_addresses_stay_in_files():
    for path in (ROOT / "raydata_loaders").rglob("*.py"):
        used = {name for name in imports(path) if name.startswith("raydata_loaders.files.memory")}
        assert path.parent.name == "files" or used <= {"raydata_loaders.files.memory.InMemory"}, path


def test_jobs_import_public_names_only():
    public = {"raydata_loaders", *(f"raydata_loaders.{name}" for name in rl.__all__)}
    public |= {f"raydata_loaders.transforms.{name}" for name in rl.transforms.__all__}
    for path in (ROOT / "jobs").glob("*.py"):
        assert {name for name in imports(path) if name.startswith("raydata_loaders")} <= public, path


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, raydata_loaders; print([*{'torch', 'librosa', 'scipy', 'ray', 'h5py'} & set(sys.modules)])"
    assert processes.run(processes.python(code))[1] == "[]\n"


def test_a_missing_extra_gives_the_install_command(tmp_path):
    code = """
        import sys, raydata_loaders as rl
        sys.modules["soundfile"] = None
        rl.audio_loader("a.wav", 8, engine="inline")
    """
    (tmp_path / "a.wav").write_bytes(b"RIFF")
    assert 'pip install ".[audio]"' in processes.run(processes.python(code), cwd=tmp_path, check=False)[1]


def test_every_public_name_exists_and_is_documented():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    code = " ".join(re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", manual, flags=re.DOTALL)))  # not in examples
    members = [name for name in vars(rl.Loader) if not name.startswith("_") and name != "batch_sampler"]
    for owner, names in ((rl, rl.__all__), (rl.transforms, rl.transforms.__all__), (rl.Loader, members)):
        for name in names:
            found = getattr(owner, name)
            own = inspect.isclass(found) or inspect.isfunction(found) or isinstance(found, property)
            docstring = (found if own else type(found)).__doc__
            assert docstring and not docstring.startswith(f"{name}("), name  # as a dataclass writes for itself
            assert re.search(rf"(?<!\w){name}(?!\w)", code), name


def test_the_changelog_and_the_package_have_the_projects_version():
    assert f'\nversion = "{rl.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == rl.__version__
