"""Keeps a second copy of the user's code from changing the files that the first one is writing, such as its logs."""

import builtins
import io
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

# A larger file that is opened to be read and written is most likely a data set that is only read.
_MAX_COPIED_BYTES = 2**28


def redirect(scratch: Path) -> None:
    """From now on, `open` gives a stand-in in `scratch` for each existing file that this process would change."""
    real_open, stand_ins, made = builtins.open, dict[str, str](), set[str]()

    def redirected(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if isinstance(file, str | bytes | os.PathLike):
            name = os.path.abspath(os.fsdecode(file))
            if set(mode) & set("wa+") and name not in stand_ins and name not in made:
                if not os.path.isfile(name) or name.startswith(str(scratch)):
                    made.add(name)
                elif (is_small := os.path.getsize(name) <= _MAX_COPIED_BYTES) or "r" not in mode:
                    stand_in = str(scratch / uuid.uuid4().hex)
                    if is_small:
                        shutil.copyfile(name, stand_in)
                    stand_ins[name] = stand_in
            file = stand_ins.get(name, file)
        return real_open(file, mode, *arguments, **options)

    builtins.open = io.open = redirected
