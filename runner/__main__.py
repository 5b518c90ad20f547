"""`python -m runner`."""

import os
import sys
from typing import NoReturn

from runner.system import stopping


def start(module: str) -> NoReturn:
    """`module` is the name after `python -m`, which is needed again if the process restarts itself."""
    stopping.hold_signals()
    # NumPy's results must not depend on the core count, and its BLAS (Accelerate, on macOS) reads this when it loads.
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["VECLIB_MAXIMUM_THREADS"] = "1"
    from runner.commands.main import main

    sys.exit(main(sys.argv[1:], module))


if __name__ == "__main__":
    start("runner")
