"""What the harness's server does once, so that the processes forked from it need not."""

import gc

from runner.cli import training  # noqa: F401
from runner.fingerprint import packages, source
from runner.system.source_hash import SOURCES

source.source_hashes((), (*source.TRAINING, "agents"))
SOURCES.clear()
packages._distributions_by_package()
# A collection in a forked process would copy every page that holds an object.
gc.freeze()
