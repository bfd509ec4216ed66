"""The exported names, their signatures and their docstrings."""

import ast
import inspect
import os
import shutil
import subprocess
import sys
from functools import cached_property
from importlib import import_module
from pathlib import Path

import pytest
from docstring_parser import DocstringStyle, parse

import evenhand as eh

INIT_PATH = Path(eh.__file__)

SNIPPET = """\
import evenhand as eh

eh.audti([1, 0], sensitive_features=["F", "M"])
eh.fit_policy([0.2, 0.9], max_gaps=0.05)
reveal_type(eh.audit([1, 0], sensitive_features=["F", "M"]))
reveal_type(eh.privacy.RandomizedResponse(["F", "M"], epsilon=1))
"""


def test_exports_are_lazy_imports_listed_by_dir_and_all():
    imports = [node for node in ast.parse(INIT_PATH.read_text()).body if isinstance(node, ast.ImportFrom)]
    assert all(node.is_lazy for node in imports)
    imported = {
        alias.name: getattr(import_module(node.module), alias.name)
        for node in imports
        for alias in node.names
    }
    assert imported == {name: getattr(eh, name) for name in dir(eh)}
    namespace = {}
    exec("from evenhand import *", namespace)
    assert {name: namespace[name] for name in eh.__all__} | {"privacy": eh.privacy} == imported


def test_importing_the_package_loads_no_submodule_until_attribute_access():
    script = (
        "import sys, evenhand; dir(evenhand);"
        "print([name for name in sys.modules if name.startswith(('evenhand.', 'numpy'))]);"
        "print(evenhand.privacy.Scheme.__name__)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == ["['evenhand.version']", "Scheme"]


@pytest.mark.slow
def test_a_type_checker_sees_names_and_signatures(tmp_path):
    (tmp_path / "program.py").write_text(SNIPPET)
    # A copy, since mypy refuses site-packages on its path, and that is where a wheel puts evenhand.
    shutil.copytree(INIT_PATH.parent, tmp_path / "packages" / "evenhand")
    # Third-party packages are left out, as reading them takes mypy most of a minute.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    process = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "program.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(tmp_path / "packages")},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1, process.stderr
    assert 'program.py:3: error: Module has no attribute "audti"' in process.stdout
    assert 'program.py:4: error: Unexpected keyword argument "max_gaps"' in process.stdout
    assert '.AuditReport"' in process.stdout
    assert '.RandomizedResponse"' in process.stdout
    assert "Found 2 errors" in process.stdout


def collect_public_callables():
    """Return the functions and classes of `eh` and `eh.privacy`, with their public methods."""
    exported = {name: getattr(module, name) for module in (eh, eh.privacy) for name in module.__all__}
    callables = {name: value for name, value in exported.items() if callable(value)}
    for name, owner in exported.items():
        for method_name, method in inspect.getmembers(owner, inspect.isroutine) * inspect.isclass(owner):
            is_project_method = (getattr(method, "__module__", None) or "").startswith("evenhand")
            # `inspect.isroutine` accepts a `cached_property`, which is an attribute and has no signature.
            if (
                is_project_method
                and not method_name.startswith("_")
                and not isinstance(method, cached_property)
            ):
                callables[f"{name}.{method_name}"] = method
    return callables


def find_undocumented_items(documented):
    """Return the summary, the parameters and the return value that a docstring omits."""
    docstring = parse(inspect.getdoc(documented) or "", DocstringStyle.NUMPYDOC)
    described = {
        name.strip(" *")
        for entry in docstring.params  # a result class describes its fields under Attributes
        if entry.description and not entry.description.startswith("As for")
        for name in entry.arg_name.split(",")
    }
    is_struct = inspect.isclass(documented) and not inspect.isfunction(documented.__init__)
    names = (
        getattr(documented, "__struct_fields__", ())
        if is_struct
        else inspect.signature(documented).parameters
    )
    missing = [name for name in names if name not in {*described, "self"} and not name.startswith("_")]
    if not docstring.short_description:
        missing.append("a summary")
    returns_nothing = inspect.isclass(documented) or documented.__annotations__.get("return") is None
    if not returns_nothing and not docstring.returns:
        missing.append("Returns")
    return missing


# Internal aggregation steps, whose arguments are not public types.
INTERNAL = {
    "Tally.from_rows",
    "Tally.validate_options",
    "Tally.from_binned_rows",
    "Tally.from_cells",
    "Tally.merge_nonresponse_groups",
}


@pytest.mark.parametrize("name", [name for name in collect_public_callables() if name not in INTERNAL])
def test_the_docstring_describes_every_parameter_and_the_result(name):
    assert find_undocumented_items(collect_public_callables()[name]) == []


def test_a_cross_reference_does_not_count_as_a_description():
    def fit(scores, limit, seed) -> float:
        """Fit.

        Parameters
        ----------
        scores : array-like
            The model's scores.
        limit : float
            As for `fit_policy`.
        """

    assert find_undocumented_items(fit) == ["limit", "seed", "Returns"]
