"""The import graph has no cycle, and only the input layers normalize values or parse report column names."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import evenhand

SOURCE_DIRECTORY = Path(evenhand.__file__).parent


def get_module_name(path):
    return ".".join(path.relative_to(SOURCE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {get_module_name(path): path.read_text() for path in SOURCE_DIRECTORY.rglob("*.py")}


def iter_imported_names(source):
    """Yield every imported dotted name, including lazy imports and those inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sort_modules(sources):
    def resolve_module(name):
        return name if name in sources else name.rpartition(".")[0]

    graph = {
        module: set(map(resolve_module, iter_imported_names(source))) for module, source in sources.items()
    }
    return list(TopologicalSorter(graph).static_order())


def test_the_import_graph_is_acyclic():
    order = sort_modules(SOURCES)
    assert order.index("evenhand.aggregation.tallies") < order.index("evenhand.auditing.api")


def test_a_cycle_through_a_function_is_detected():
    with pytest.raises(CycleError):
        sort_modules({"a": "from b import x", "b": "def f():\n    from a import y"})


def test_only_the_input_layers_normalize_values_or_use_the_report_suffix():
    # Generated SQL must repeat the normalization, and `evenhand.privacy.SUFFIX` is public.
    allowed_packages = ("evenhand.dataset", "evenhand.io", "evenhand.policy.sql")
    importers = {
        module
        for module, source in SOURCES.items()
        for name in iter_imported_names(source)
        if name.startswith("evenhand.io.value_normalization") or name.endswith(".SUFFIX")
    }
    assert {module for module in importers if not module.startswith(allowed_packages)} == {"evenhand.privacy"}
