"""What the harness's server does once, so that the processes forked from it need not."""

import gc

from runner.commands import main  # noqa: F401
from runner.fingerprint import code
from runner.system.project import ROOT
from runner.system.source_hash import SOURCES, read_source
from runner.training import launch  # noqa: F401

for folder in ("runner", "agents", "examples", "tests/toys"):
    for file in (ROOT / folder).rglob("*.py"):
        read_source(file)
SOURCES.clear()
code._distributions_by_package()
# A collection in a forked process would copy every page that holds an object.
gc.freeze()
