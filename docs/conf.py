"""Sphinx configuration. Neither the build nor the site uses the network."""

import contextlib
import io
import os
import re
from unittest.mock import patch

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

import evenhand
from evenhand.cli.main import COMMANDS, main

project = "evenhand"
release = evenhand.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
smartquotes = False  # they would turn the "--" of a flag into a dash
default_role = "code"  # docstrings put code in single backticks
autodoc_typehints = "none"  # the docstrings give the types
autodoc_member_order = "bysource"
napoleon_google_docstring = False
napoleon_use_ivar = True
strip_signature_backslash = True  # keeps the trailing underscore of attributes such as `policy_`
toc_object_entries_show_parents = "hide"

HELP_WIDTH = 84  # the theme's code blocks scroll beyond this
# Members of exported classes that only other packages of evenhand call. Documenting a name makes it stable.
INTERNAL_MEMBER_NAMES = """
    build_attribute_use_text build_chart build_document cell_sample_sizes combine_value_indices
    describe_attribute_use describe_rows encode_reports encode_values format_details format_headline
    from_binned_rows from_cells from_rows from_stored get_component_values get_metadata_routing get_params
    input_mechanisms invalidate_findings likelihood likelihood_with_missing is_satisfied_in_sample
    list_cells mask_results may_have_overlapping_batches merge_nonresponse_groups missing_value_index
    nearest_value_indices prediction_coverage procedure require_binary_decisions row_shifts sample_reports
    select_columns state sum_missing_predictions to_stored validate_options weight_by_person with_prefix
    worst_case_pair
""".split()  # noqa: SIM905


def render_help(*arguments: str) -> nodes.literal_block:
    """Return the output of `evenhand ARGUMENTS --help` as a literal block."""
    with patch.dict(os.environ, COLUMNS=str(HELP_WIDTH)), contextlib.redirect_stdout(io.StringIO()) as output:
        exit_code = main([*arguments, "--help"])
    if exit_code or not (text := output.getvalue().strip()):
        raise RuntimeError(f"--help failed for arguments={arguments!r} with exit code {exit_code}.")
    return nodes.literal_block(text, text, language="text")


class CommandReference(SphinxDirective):
    """The directive that inserts the general help, then a section with each command's help."""

    def run(self) -> list[nodes.Node]:
        sections = [
            nodes.section("", nodes.title(text=f"evenhand {name}"), render_help(name), ids=[name])
            for name in COMMANDS
        ]
        return [render_help(), *sections]


def skip_internal_members(_app: Sphinx, _kind: str, name: str, *_: object) -> bool | None:
    """Skip internal members, and the `set_*_request` methods whose docstrings link to scikit-learn's site."""
    is_request_method = name.startswith("set_") and name.endswith("_request")
    return True if is_request_method or name in INTERNAL_MEMBER_NAMES else None


def join_attribute_names(
    _app: Sphinx, _kind: str, _name: str, _obj: object, _options: object, lines: list[str]
) -> None:
    """Rewrite `:ivar low, high:` as `:ivar low/high:`, because Sphinx parses a first word as the type."""
    lines[:] = [
        re.sub(r"^:(ivar|vartype) [^:]+:", lambda field: field[0].replace(", ", "/"), line) for line in lines
    ]


def setup(app: Sphinx) -> None:
    """Register the directive and the event handlers. Sphinx calls this function by name."""
    app.add_directive("command-reference", CommandReference)
    app.connect("autodoc-skip-member", skip_internal_members)
    app.connect("autodoc-process-docstring", join_attribute_names, priority=600)  # after napoleon
