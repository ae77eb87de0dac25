"""The layout in docs/architecture.md, held for every module."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

from support.data import ROOT

PACKAGE = ROOT / "src/shardencode"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or not path.name.startswith("__")
}


def documented_layers():
    """For each part, its line in the docs. That of a part of pipeline/ is a pair."""
    layout = (ROOT / "docs/architecture.md").read_text().partition("\n\n    ")[2].partition("\n\n")[0]
    layers, outer = {}, 0
    for at, line in enumerate(layout.replace("\n    ", "\n").splitlines()):
        names = [Path(name).stem for name in re.split(r"\s{2,}", line.strip())[0].split(", ")]
        if line.startswith(" "):
            layers |= {f"pipeline.{name}": (outer, at) for name in names}
        else:
            outer = at
            layers |= dict.fromkeys(names, (at, 0))
    layers["pipeline"] = layers.pop("pipeline.the other files")
    return layers


LAYERS = documented_layers()


def part_of(module):
    return next(part for depth in (2, 1) if (part := ".".join(module.split(".")[:depth])) in LAYERS)


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_docs_have_every_module_and_no_other():
    assert {part_of(module) for module in MODULES} == LAYERS.keys()


def test_imports_point_downwards():
    wrong = []
    for module, tree in MODULES.items():
        for name in imports_of(tree):
            if name.startswith("shardencode.") and name != "shardencode.__version__":
                own, other = part_of(module), part_of(name.removeprefix("shardencode."))
                are_packages = all((PACKAGE / part).is_dir() for part in (own, other))
                if LAYERS[other] < LAYERS[own] or (LAYERS[other] == LAYERS[own] and own != other and are_packages):
                    wrong.append(f"{module} imports {name}")
    assert wrong == []


def test_no_modules_import_each_other_in_a_circle():
    def module_of(name):
        name = name.removeprefix("shardencode.")
        return name if name in MODULES else name.rpartition(".")[0]

    imported = {
        module: {module_of(name) for name in imports_of(tree) if name.startswith("shardencode.")}
        for module, tree in MODULES.items()
    }
    graphlib.TopologicalSorter(imported).prepare()  # Its error names the circle.


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_an_output_opens_without_the_job_that_made_it():
    trees = [tree for module, tree in MODULES.items() if part_of(module) in ("output", "ledger")]
    above = tuple(f"shardencode.{part}." for part in ("job", "sources", "encoders"))
    assert [name for tree in trees for name in imports_of(tree) if name.startswith(above)] == []


def test_only_storage_knows_s3():
    clients = ("boto3", "botocore", "s3fs")
    knowing = {module for module, tree in MODULES.items() if any(n.startswith(clients) for n in imports_of(tree))}
    assert {part_of(module) for module in knowing} == {"storage"}


def test_every_module_and_class_says_what_it_is():
    nodes = [(module, node) for module, tree in MODULES.items() for node in ast.walk(tree)]
    described = [(module, node) for module, node in nodes if isinstance(node, ast.Module | ast.ClassDef)]
    assert [(m, getattr(n, "name", "")) for m, n in described if not ast.get_docstring(n)] == []
