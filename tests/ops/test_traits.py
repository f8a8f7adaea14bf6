"""Passes ask an operator's record what it does. A back end's tables of its own kernels are keyed by name."""

import re
from pathlib import Path

import edgequant

PACKAGE = Path(edgequant.__file__).parent
NAMED = r"""((\bop\.name|\bop\.kind|\.operator) (==|!=|in|not in) \(?["_]|" in \([\w.]*op\.name)"""
LISTED = r"""(?<!dtype)\.kind (not )?in (\("|_[A-Z])"""


def lines_with(pattern, *outside):
    files = (path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in outside)
    lines = ((path.name, line) for path in files for line in path.read_text().splitlines())
    return [(name, line) for name, line in lines if re.search(pattern, line)]


def test_no_pass_compares_an_operators_name():
    assert lines_with(NAMED, "_ops", "_backends") == []


def test_no_pass_keeps_a_list_of_kinds():
    assert lines_with(LISTED, "_ir", "_backends") == []
