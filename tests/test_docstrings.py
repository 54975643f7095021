"""The examples in docstrings run, and print the output that they show."""

import doctest
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

import keras_vlad

PACKAGE = Path(keras_vlad.__file__).parent


def count_examples(path):
    return len(re.findall(r"^ *>>> (?!.*doctest: \+SKIP)", path.read_text(encoding="utf-8"), re.MULTILINE))


EXAMPLE_COUNTS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): count
    for path in sorted(PACKAGE.rglob("*.py"))
    if (count := count_examples(path))
}


@pytest.mark.parametrize("module", EXAMPLE_COUNTS)
def test_every_example_runs_and_passes(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "keras_vlad": keras_vlad}
    result = doctest.testmod(import_module(module), extraglobs=names, optionflags=doctest.ELLIPSIS)
    assert (result.failed, result.attempted - result.skipped) == (0, EXAMPLE_COUNTS[module])


@pytest.mark.parametrize("name", ["Index", "zoo.build", "layers.NetVLAD", "layers.GhostVLAD", "classic.VLAD"])
def test_main_entry_points_have_a_tested_example(name):
    entry_point = attrgetter(name)(keras_vlad)
    assert ">>> " in entry_point.__doc__
    assert entry_point.__module__ in EXAMPLE_COUNTS
