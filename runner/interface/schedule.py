"""Things that happen every so many steps."""


def crossed(period: int | None, before: int, after: int) -> bool:
    """Whether a multiple of `period` lies in (before, after]. None and 0 mean never."""
    return bool(period and after // period > before // period)
