"""Tells a secret by its name, and takes it out of values and of text."""

import functools
import os
import re
from typing import Any

HIDDEN = "<secret>"

# By the last word, so that `token_file` and `secret_word` are none.
_SECRET_NAME = re.compile(
    r"(.*_)?(pass(word|wd|phrase)|secrets?|credentials?|auth|authorization|cookie|bearer"
    r"|(api|access|secret|private|license|licence|account|auth|app|subscription|encryption)_?keys?"
    r"|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)(?<!stop_)(api|auth|access)?token)"
)
# Any other `key`, such as `obs_key`, is a secret only if it looks like one.
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z0-9]{16})\S+")
# People leave a / or an @ in a password unescaped. But `host:80/a@b` has a port, and `[::1]` is an address.
_PASSWORD_IN_URL = re.compile(r"(://[^\s/:@\[]*:)(?!\d+/)[^\s@]+(@[^\s/@?#,]*)*(?=@)")
# That of version 0.5, on which its hashes of source depend.
PASSWORD_UP_TO_0_5 = re.compile(r"(://[^\s/:@]*:)[^\s/@]+(?=@)")
_QUERY = re.compile(r"(?<=[?&;])([\w-]+)=([^\s&;#]+)")
_QUOTED = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\\n])*)\1""")
_NAME_BEFORE = re.compile(r"""([\w-]+)["']?\]?\s*(?:=|:|:\s*str\s*=)\s*$""")
_NAME_OF_A_DEFAULT = re.compile(r"""(?:get|getenv|setdefault)\(\s*["']([\w.-]+)["']\s*(?:,|\)\s*or)\s*$""")
_MAX_NAME = 80
# What a client may quote of its request: a token in place of a user, a query, or a header.
_PART_OF_A_REQUEST = re.compile(r"(://(?=[^\s/:@]+@)|://[^\s?]*\?|Credential=|Signature=|Bearer |header value )\S+")
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|KEY", re.IGNORECASE)
_SHORTEST_IN_A_VARIABLE = 6


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(_words(name)))


def is_secret_file(name: str) -> bool:
    """As `.env`, `client.pem` and `credentials.json` are."""
    first, *suffixes = os.path.basename(name).lstrip(".").split(".")
    is_dotenv = first == "env" and os.path.basename(name).startswith(".")
    return is_dotenv or is_secret_name(first) or suffixes[-1:] in (["env"], ["pem"], ["key"])


def hidden(value: Any, name: str = "") -> Any:
    """The value with HIDDEN for each text that its name, or that of a dictionary around it, marks as a secret."""
    if isinstance(value, dict):
        return {key: hidden(item, name if is_secret_name(name) else str(key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(hidden(item, name) for item in value)
    return _hidden_text(value, name, _PASSWORD_IN_URL) if isinstance(value, str) else value


def hidden_in_code(text: str, shortest: int = 1, password: re.Pattern[str] = _PASSWORD_IN_URL) -> str:
    """The same for the quoted texts in Python or gin, if they have this many characters."""

    def replace(quoted: re.Match[str]) -> str:
        quote, value = quoted.groups()
        if len(value) < shortest:
            return quoted[0]
        before = text[max(0, quoted.start() - _MAX_NAME) : quoted.start()]
        name = (_NAME_BEFORE if before.rstrip().endswith(("=", ":")) else _NAME_OF_A_DEFAULT).search(before)
        return f"{quote}{_hidden_text(value, name[1] if name else '', password)}{quote}"

    return _QUOTED.sub(replace, text)


def without_secrets(message: str) -> str:
    """For what a library says about a failure, which may quote a URL or a request."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value.strip()) >= _SHORTEST_IN_A_VARIABLE:
            message = message.replace(value.strip(), HIDDEN)
    return _PART_OF_A_REQUEST.sub(rf"\1{HIDDEN}", _PASSWORD_IN_URL.sub(rf"\1{HIDDEN}", message))


def _hidden_text(value: str, name: str, password: re.Pattern[str]) -> str:
    if not value:
        return value
    if is_secret_name(name) or (_words(name).rpartition("_")[2] == "key" and _LIKE_A_KEY.fullmatch(value)):
        return HIDDEN
    if "=" in value or "@" in value:
        value = password.sub(rf"\1{HIDDEN}", value)
        return _QUERY.sub(lambda pair: f"{pair[1]}={_hidden_text(pair[2], pair[1], password)}", value)
    return value


@functools.cache
def _words(name: str) -> str:
    """As in snake case, from any other spelling."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
