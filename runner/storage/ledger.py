"""What a sweep remembers between commands, in ROOT/.sweep/ledger.json."""

import dataclasses
import json
from pathlib import Path

from runner.storage.layout import SWEEP
from runner.system import disk
from runner.system.console import say
from runner.system.errors import DamageError, RefusedError, RunnerError

_FORMAT = 1
_FILE = "ledger.json"


@dataclasses.dataclass(frozen=True)
class Order:
    """What was last asked of one run. `array` is the name of its Slurm array, if any, and `task` its index there."""

    steps: int
    array: str | None = None
    task: int = 0


@dataclasses.dataclass
class Ledger:
    """A sweep's frozen code and configs, which later commands reuse, and what it has asked of each run.

    Attributes:
        generation: Numbers the folder of frozen code. Older ones stay, for the jobs that still use them.
        configs: The text of each gin file and variant.
        orders: The order for each run, by the name of its folder.
    """

    generation: int = 0
    configs: dict[str, str] = dataclasses.field(default_factory=dict)
    orders: dict[str, Order] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, root: Path) -> "Ledger":
        path = root / SWEEP / _FILE
        try:
            body = json.loads(path.read_bytes())
            if body["format"] > _FORMAT:
                raise RefusedError(f"{path} was written by a newer version. Upgrade rl-runner to use this sweep.")
            orders = {name: Order(**each) for name, each in body["orders"].items()}
            if not all(Path(name).name == name != ".." and type(each.steps) is int for name, each in orders.items()):
                raise ValueError
            return cls(int(body["generation"]), dict(body["configs"]), orders)
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            raise DamageError(
                f"Cannot read {path}: {cause}. Restore it, or remove it once no job of the sweep is left: "
                "the runs are kept, and the next sweep freezes the code anew."
            ) from None

    def write(self, root: Path) -> None:
        with disk.writing(root / SWEEP):
            body = {"format": _FORMAT, **dataclasses.asdict(self)}
            disk.replace_file(root / SWEEP / _FILE, json.dumps(body, indent=1).encode())
            disk.sync_path(root / SWEEP)


def orders_in(root: Path) -> dict[str, Order]:
    """For a command that only looks at runs, and so can go on without a ledger that is damaged."""
    try:
        return Ledger.read(root).orders
    except RunnerError as error:
        say(error.message)
        return {}
