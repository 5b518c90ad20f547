"""An edit that cannot change a run is no difference."""

import pytest

from runner.system.source_hash import digest_of_source
from tests.support.harness import bind, refused
from tests.support.own_code import MINE, assert_resumes_exactly, outcomes, write

SOURCE = """
import os, sys
from math import pi, e

@dataclasses.dataclass
class Settings:
    rate: float = 0.1

class Mine(Base):
    backend = "numpy"
    def learn(self, steps=1):
        total = os.sep, sys.path, pi, e
        return total
"""
SAME = [
    ("import os, sys", "import sys\nimport os"),
    ("pi, e\n\n", "e, pi, tau\nimport json\n"),
    ("import os, sys", "from __future__ import annotations\nimport os, sys\nif TYPE_CHECKING:\n    import a"),
    ("(self, steps=1)", "(self, steps: int = 1) -> dict"),
    ("total =", "total: tuple ="),
    ("backend =", "policy: Policy\n    backend: str ="),
    ("rate: float", "rate: float | None"),
    ("return total", "return total\nif __name__ == '__main__':\n    import argparse\n    main()"),
]
OTHER = [
    ("from math", "from cmath"),
    ("import os, sys", "import posix as os, sys"),
    ("import os, sys", "import os, sys\nfrom numpy import *"),
    ("rate: float", "rate"),
    ("rate: float", "rate: ClassVar[float]"),
    ("return total", "return total\nif __name__ == '__main__':\n    pass\nelse:\n    main()"),
]


@pytest.mark.parametrize(("old", "new"), SAME + OTHER)
def test_what_counts(old, new):
    assert old in SOURCE
    before, after = (digest_of_source(each.encode(), is_package=False) for each in (SOURCE, SOURCE.replace(old, new)))
    assert (before == after) == ((old, new) in SAME)


def test_what_a_package_imports_for_others_counts():
    assert len({digest_of_source(b"from .%s import Net" % name, is_package=True) for name in (b"a", b"b")}) == 2


def test_an_unused_import_counts_only_if_it_does_something(cli):
    (cli.cwd / "plots.py").write_text("SIZE = 1\ndef plot(): return SIZE")
    (cli.cwd / "patches.py").write_text("import os\nos.PATCHED = True")
    write(cli)
    cli(*MINE, "--steps", 100)
    write(cli, top="import plots, yaml")
    cli(*MINE, "--steps", 110, "--strict")
    write(cli, top="import patches")
    assert refused(cli, *MINE)[0] == {"source.patches": "meaning"}
    cli(*MINE, "--steps", 120, "--accept", "source.patches")
    write(cli)
    assert refused(cli, *MINE)[0] == {"source.patches": "meaning"}


def test_a_cache_counts_by_what_it_holds_when_it_is_made_again(cli):
    cache = "if not os.path.exists('level.npy'): np.save('level.npy', int(os.environ.get('LEVEL', 1)))"
    write(cli, step=f"if self.t == 60:\n    {cache}\n    np.load('level.npy')")
    assert_resumes_exactly(cli)
    (cli.cwd / "level.npy").unlink()
    cli(*MINE, "--base_dir", "other", "--steps", 100)
    cli(*MINE, "--fresh", "--steps", 100)
    (cli.cwd / "level.npy").unlink()
    assert refused(cli, *MINE, env={"LEVEL": "2"})[0] == {"data.level.npy": "meaning"}
    (cli.cwd / "level.npy").unlink()
    cli(*MINE, "--strict")
    assert outcomes(cli.cwd / "run") == ["verified"]


def test_the_report_groups_a_run_by_what_it_started_with(cli):
    write(cli)
    for seed in (0, 1, 2):
        cli(*MINE, "--base_dir", f"runs/{seed}", "--seed", seed, "--steps", 400 if seed == 2 else 100)
    cli(*MINE, "--base_dir", "runs/1", "--seed", 1, *bind("Mine.rate=0.5"), "--accept", "Mine.rate")
    write(cli, top="def plot(): return 1")
    cli(*MINE, "--base_dir", "runs/0", "--accept", "source.mine")
    report = cli("report", "runs", "--json").json
    assert len(report["groups"]) == 1
    assert [flag["kind"] for flag in report["flags"]].count("accepted changes") == 2
