"""Watches every operation by which a process changes a run folder, to fail it or to cut the power there."""

import os
import re
import threading
from pathlib import Path

_OPERATIONS = ("open", "write", "fsync", "rename", "link", "mkdir", "unlink", "rmdir")
_real = {name: getattr(os, name) for name in _OPERATIONS}


def intercept(run, callback):
    """Calls `callback(operation, path)` before each one."""
    one_at_a_time, inside = threading.RLock(), threading.local()

    def wrap(name):
        def operation(target, *arguments, **options):
            path = _path_of(target, options.get("dir_fd"))
            reads = name == "open" and not arguments[0] & os.O_CREAT
            if reads or getattr(inside, "callback", False) or not (path.is_relative_to(run) or path == run.parent):
                return _real[name](target, *arguments, **options)
            with one_at_a_time:
                inside.callback = True
                try:
                    callback(name, path)
                finally:
                    inside.callback = False
                return _real[name](target, *arguments, **options)

        return operation

    for name in _OPERATIONS:
        setattr(os, name, wrap(name))


def _path_of(target, dir_fd):
    if isinstance(target, int):
        return Path(os.readlink(f"/proc/self/fd/{target}"))
    return Path(_path_of(dir_fd, None) if dir_fd else Path.cwd(), os.fsdecode(target))


def fail_in_last_save(run, number, code):
    """Fails the operation of that number, counted from the start of the process's second save."""
    saves, counted = [], []

    def callback(operation, path):
        if operation == "mkdir" and path.name.startswith(".tmp-"):
            saves.append(path)
        if len(saves) == 2 and "checkpoints" in path.parts and (operation, path) not in counted[-1:]:
            counted.append((operation, path))
            if len(counted) == number:
                (run.parent / "failed").write_text(operation)
                raise OSError(code, os.strerror(code))

    intercept(run, callback)


def fail_on_file(run, name, failing_operation, code):
    def callback(operation, path):
        if name in path.name and operation == failing_operation:
            raise OSError(code, os.strerror(code))

    intercept(run, callback)


def record_power_cuts(run, images):
    """Writes into `images` each distinct folder that a crash before any operation could leave."""
    synced = {}  # By inode: a file's bytes, or a folder's {name: (inode, is a folder)}.
    pinned, seen = {}, set()

    def look(path):
        if not path.is_dir():
            return path.read_bytes()
        children = [run] * run.exists() if path == run.parent else list(path.iterdir())
        for child in children:
            # Held open, so that no later file is given the same inode.
            if child.stat().st_ino not in pinned:
                pinned[child.stat().st_ino] = _real["open"](child, os.O_RDONLY)
        return {child.name: (child.stat().st_ino, child.is_dir()) for child in children}

    def everything():
        return {path.stat().st_ino: look(path) for path in (run.parent, *[run] * run.exists(), *run.rglob("*"))}

    def files(inode, names, data, place=Path()):
        for name, (child, is_folder) in names.get(inode, {}).items():
            yield place / name, None if is_folder else data.get(child, b"")
            if is_folder:
                yield from files(child, names, data, place / name)

    def callback(operation, path):
        if operation == "write" and path.name.startswith(("metrics", "events")):
            return
        now = everything()
        # A kill loses nothing. A power cut loses unsynced data, and may or may not lose unsynced names.
        for names, data in ((now, now), (now, synced), (synced, synced)):
            image = dict(files(run.parent.stat().st_ino, names, data))
            if (key := outline(image)) not in seen:
                seen.add(key)
                _write(images / f"{len(seen):03}", image)
        if operation == "fsync":
            synced[path.stat().st_ino] = now[path.stat().st_ino]

    synced.update(everything())
    intercept(run, callback)


def outline(image):
    """Tells folders apart by names and sizes. Of a scratch folder, only whether it has a manifest counts."""
    entries = set()
    for path, data in image.items():
        name = re.sub(r"\.tmp-[0-9a-f]{32}", "scratch", str(path))
        if path.name == "metrics.jsonl":
            entries.add((name, data.count(b"\n")))
        elif "scratch/" not in name or name.endswith("manifest.json"):
            entries.add((name, bool(data) if "checkpoints" not in name else len(data or b"")))
    return frozenset(entries)


def _write(folder, image):
    folder.mkdir(parents=True)
    for path, data in image.items():
        (folder / path).mkdir() if data is None else (folder / path).write_bytes(data)
