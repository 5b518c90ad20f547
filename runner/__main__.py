"""`python -m runner`."""

import os
import sys

from runner import stopping

if __name__ == "__main__":
    stopping.hold_signals()
    # NumPy's results must not depend on the core count, and its BLAS reads this when it loads.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"

    from runner.cli.main import main

    sys.exit(main(sys.argv[1:]))
