"""Suggests valid gin for values that people often write in a form that gin rejects."""

import re
import unicodedata

_BINDING = re.compile(r"\s*(?P<key>[\w./]+)\s*=\s*(?P<value>[^#]*?)\s*(#.*)?")
_WORDS = {"true": "True", "yes": "True", "false": "False", "no": "False", "none": "None", "null": "None"}
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9}
_NAMING_A_CLASS = (".agent", ".optimizer", ".head")
_TAKING_A_DURATION = ("Checkpoints.every", ".worker_timeout")


def invisible_character(line: str) -> str | None:
    """The name of one that stands outside quotes and comments, as in a line that was pasted from a web page."""
    code = re.sub(r"""'.*?'|".*?"|#.*| """, "", line)
    return next((unicodedata.name(each).lower() for each in code if unicodedata.category(each) in ("Zs", "Cf")), None)


def respelt(line: str) -> str | None:
    """The binding as it was probably meant, or None if there is no good guess."""
    parsed = _BINDING.fullmatch(line)
    value = parsed and _respelt_value(parsed["key"], parsed["value"])
    return f"{parsed['key']} = {value}" if parsed and value else None


def _respelt_value(key: str, text: str) -> str | None:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"\d{1,3}([, ]\d{3})+", text):
        return re.sub("[, ]", "_", text)
    # Where a duration is allowed, 5m is five minutes.
    if re.fullmatch(r"(\d+(\.\d+)?[dhms])+", text) and key.endswith(_TAKING_A_DURATION):
        return repr(text)
    if short := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmb])", text.lower()):
        return f"{round(float(short[1]) * _MULTIPLES[short[2]]):_}"
    if re.fullmatch(r"[A-Za-z_][\w./:-]*", text):
        return f"@{text}" if key.endswith(_NAMING_A_CLASS) else repr(text)
    return None
