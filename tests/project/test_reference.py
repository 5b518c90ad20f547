"""docs/reference.md has every public name, and its examples work."""

import doctest
import shutil

import numpy as np
import pytest

import agents
import runner
from scripts import reference_page
from tests.support.harness import TOYS


def test_the_page_is_that_of_the_docstrings():
    assert reference_page.PAGE.read_text() == reference_page.page(), "Run scripts/python scripts/reference_page.py"


def test_no_public_name_is_missing():
    listed = {name for sections in reference_page.NAMES.values() for name in " ".join(sections.values()).split()}
    assert {name for name in listed if "." not in name} == {*runner.__all__, *agents.__all__}


@pytest.mark.parametrize(
    ("value", "made_up"), [(runner.train, None), (runner.Replay.add, None), (runner.ArraySpec, "ArraySpec(shape)")]
)
def test_a_missing_docstring_is_refused(monkeypatch, value, made_up):
    monkeypatch.setattr(value, "__doc__", made_up)
    with pytest.raises(ValueError, match=f"{value.__qualname__} is public, and has no docstring"):
        reference_page.page()


def test_the_examples_work(tmp_path, monkeypatch, clean_gin):
    shutil.copy(TOYS / "toy.gin", tmp_path / "my_agent.gin")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(TOYS)

    def row(first):
        values = {"stream": 0, "action": 0, "reward": 1.0, "observation": [0.0], "mask": [True]}
        values |= {"first": first, "terminated": not first, "truncated": False}
        return runner.TimeStep(**{name: np.array([value]) for name, value in values.items()})

    spec = runner.EnvSpec(runner.ArraySpec((1,), "float32"), runner.DiscreteActions(("wait",)))
    names = {"np": np, "runner": runner, "spec": spec, "steps": [row(first=True), row(first=False)]}
    text = reference_page.PAGE.read_text().replace("```", "\n")
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, names, "reference", None, 0))
    assert result.attempted and not result.failed
