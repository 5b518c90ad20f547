"""The other side of the benchmarks. These modules run in an environment of their own, without the runner."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

# Called after each step of the environments, with the steps so far and the scores of the games that have just ended.
Report: TypeAlias = Callable[[int, Sequence[float]], None]
