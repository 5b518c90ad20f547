"""Decides whether a folder and a mirror hold one and the same run."""

from collections.abc import Sequence
from typing import Any

from runner.storage.checkpoint.manifest import Record, inexact_from
from runner.system.errors import RefusedError

# In a history entry: the steps of the mirror's checkpoints that this start found damaged.
DAMAGED_IN_MIRROR = "damaged_in_mirror"


def require_one_history(folder: str, ours: Record, url: str, mirrored: Sequence[Record]) -> None:
    """Either may be ahead. Both may have gone on from one checkpoint, as long as neither changed a bit."""
    ways_out = (
        "To go on with the folder's:  use another --mirror\nTo go on with the mirror's:  use another --base_dir, "
        "or move this folder away"
    )
    if mirrored and mirrored[0].run != ours.run:
        raise RefusedError(
            f"The mirror {url} holds another run than {folder}, so nothing was written.\n"
            f"  folder  {_describe_run(ours)}\n  mirror  {_describe_run(mirrored[0])}\n{ways_out}"
        )
    for theirs in mirrored:
        shared = _shared_events(ours.history, theirs.history)
        own, other = ours.history[shared:], theirs.history[shared:]
        if any(theirs.step in event.get(DAMAGED_IN_MIRROR, ()) for event in own):
            continue
        is_ancestor = (not own and (not other or ours.step <= other[0]["step"])) or (
            not other and theirs.step <= own[0]["step"]
        )
        if not is_ancestor and inexact_from([*own, *other]) is not None:
            raise RefusedError(
                f"The history of {folder} has diverged from that of its mirror {url}, so nothing was written.\n"
                f"  folder  {_describe_branch(ours, own)}\n  mirror  {_describe_branch(theirs, other)}\n{ways_out}"
            )
        return


def agreed_until(one: Record, other: Record) -> int:
    """The last step that both have from the same start."""
    shared = _shared_events(one.history, other.history)
    return min(one.step, other.step, *(event["step"] for each in (one, other) for event in each.history[shared:]))


def _shared_events(one: list[dict[str, Any]], other: list[dict[str, Any]]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


def _describe_run(record: Record) -> str:
    first, values = record.history[0], record.fingerprint
    return (
        f"{values['agent']} on {values['env.id']}, seed {values['seed']}, at step {record.step:,}; "
        f"started {first['time']} on {first['host']} (run {record.run})"
    )


def _describe_branch(record: Record, events: list[dict[str, Any]]) -> str:
    changes = [
        f"resumed at step {event['step']:,} on {event['host']} "
        + (
            f"with --accept {' '.join(event['accepted'])}"
            if event.get("accepted")
            else "with different rounding or restarted episodes"
        )
        for event in events
        if inexact_from([event]) is not None
    ]
    return f"at step {record.step:,}; {'; '.join(changes) or 'trained on unchanged'}"
