"""The rules of docs/development.md."""

import ast
import inspect
import json
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import stt_lib
from stt_lib import configure
from stt_lib.methods.registry import METHODS, dump_settings

PACKAGE = Path(stt_lib.__file__).parent
DOCS = PACKAGE.parent / "docs"


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {get_module_name(path): path for path in PACKAGE.rglob("*.py")}
LAZY_PACKAGES = ("stt_lib", "stt_lib.report")  # each public name of these imports only its own module


def walk_runtime_nodes(node):
    """As `ast.walk`, without the blocks under `if TYPE_CHECKING`."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from walk_runtime_nodes(child)


def list_imports(path):
    """Each name that a file imports, with its module. Imports inside functions count too."""
    for node in walk_runtime_nodes(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level or path.suffix == ".pyi", f"{path} has a relative import"
            module = ".".join(filter(None, (get_module_name(path) if node.level else "", node.module)))
            for alias in node.names:
                submodule = f"{module}.{alias.name}"
                yield alias.asname or alias.name, submodule if submodule in MODULES else module


def find_dependencies(path):
    modules = (
        dict(list_imports(MODULES[module].with_suffix(".pyi")))[name] if module in LAZY_PACKAGES else module
        for name, module in list_imports(path)
    )
    return {module for module in modules if module in MODULES}


GRAPH = {
    name: find_dependencies(path) for name, path in MODULES.items() if name not in (*LAZY_PACKAGES, "stt_lib.__main__")
}


def test_no_import_closes_a_cycle():
    assert set(TopologicalSorter(GRAPH).static_order()) >= GRAPH.keys()


def test_a_late_import_is_seen(tmp_path):
    (tmp_path / "late.py").write_text("def f():\n    import stt_lib.views\n    from stt_lib import cli, Study\n")
    assert find_dependencies(tmp_path / "late.py") == {"stt_lib.views", "stt_lib.cli", "stt_lib.evaluation.study"}


def test_a_layer_imports_nothing_from_above():
    rows = re.findall(r"^\| (\d) \| (.*?) \|", (DOCS / "development.md").read_text(), re.MULTILINE)
    layer = {name: int(level) for level, names in rows for name in re.findall(r"`(\w+)", names)}
    pairs = [(name, used) for name, dependencies in GRAPH.items() for used in dependencies]
    assert not [(name, used) for name, used in pairs if layer[used.split(".")[1]] > layer[name.split(".")[1]]]


def test_no_method_reads_private_attributes_of_data():
    for method in METHODS.values():
        assert not re.search(r"\bdata\._", inspect.getsource(inspect.getmodule(method.function))), method.name


def test_every_setting_and_public_name_is_documented():
    assert not [name for name in dump_settings(configure()) if f"`{name}`" not in (DOCS / "settings.md").read_text()]
    page = (DOCS / "python.md").read_text()
    assert all(getattr(stt_lib, name) and re.search(rf"`(stt_lib\.)?{name}\b", page) for name in stt_lib.__all__)
    listed = (DOCS / "report.md").read_text()
    assert not [
        name for name in stt_lib.report.__all__ if getattr(stt_lib.report, name) is None or f"`{name}" not in listed
    ]


NOTEBOOK_FILES = sorted(path for path in PACKAGE.parent.glob("notebooks/*") if path.suffix in (".ipynb", ".py"))


def read_source(path):
    if path.suffix == ".py":
        return path.read_text(encoding="utf-8")
    cells = json.loads(path.read_bytes())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.mark.parametrize("path", NOTEBOOK_FILES, ids=lambda path: path.stem)
def test_a_notebook_imports_only_public_names(path):
    public = {"stt_lib": [*stt_lib.__all__, "transport"], "stt_lib.report": stt_lib.report.__all__}
    public["stt_lib.transition"] = ["transition"]
    for node in ast.walk(ast.parse(read_source(path))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("stt_lib"):
            assert {alias.name for alias in node.names} <= set(public[node.module])


def test_methods_that_share_a_parameter_declare_it_alike():
    declared = {}
    for parameter in (each for method in METHODS.values() for each in method.parameters.values()):
        assert declared.setdefault(parameter.name, parameter) == parameter


def test_without_the_companion_packages_the_rest_works(tiny_settings, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "stt_lib", ignore=shutil.ignore_patterns("captions", "video"))
    settings = {name: value for name, value in tiny_settings.items() if name != "sbert"}
    code = f"""
import stt_lib
from stt_lib.report import charts
from stt_lib.report import pictures
print(stt_lib.__file__, stt_lib.evaluate("sample", "stt", stt_lib.configure(**{settings}), limit=1).metrics["R@5"])
from stt_lib.methods.registry import METHODS
print(stt_lib.Explorer, stt_lib.search, sorted(METHODS))
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert str(tmp_path) in process.stdout and "'compose'" in process.stdout and "'more'" not in process.stdout, (
        process.stderr
    )
