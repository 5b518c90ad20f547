"""What a sweep remembers between commands, in ROOT/.sweep/ledger.json."""

import dataclasses
import json
from pathlib import Path

from runner import disk
from runner.errors import DamageError, RefusedError
from runner.folder import SWEEP

_FORMAT = 1
_FILE = "ledger.json"


@dataclasses.dataclass(frozen=True)
class Order:
    """What was last asked of one run.

    Attributes:
        meaning: A hash of the settings that can influence its training.
        batch: The folder in batches/ that holds its job, and `task` its number there.
    """

    steps: int
    meaning: str
    batch: str
    task: int
    on_slurm: bool


@dataclasses.dataclass
class Ledger:
    """Once frozen, a package or a config stays as it is for all later commands.

    Attributes:
        code: The folder in code/ that holds each top-level package or module.
        configs: The text of each gin file.
        orders: By the name of the run's folder.
    """

    code: dict[str, str] = dataclasses.field(default_factory=dict)
    configs: dict[str, str] = dataclasses.field(default_factory=dict)
    orders: dict[str, Order] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, root: Path) -> "Ledger":
        path = root / SWEEP / _FILE
        try:
            body = json.loads(path.read_bytes())
            if body["format"] > _FORMAT:
                raise RefusedError(f"{path} was written by a newer version. Upgrade rl-runner to use this sweep.")
            return cls(body["code"], body["configs"], {name: Order(**each) for name, each in body["orders"].items()})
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
