"""Tells URLs from paths, and keeps credentials out of both and out of messages."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from runner.system.errors import require

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]*)://")
_SCHEMES = ("s3", "gs", "file")
_SECRET_NAME = re.compile(r"SECRET|TOKEN|PASSWORD|KEY", re.IGNORECASE)
_SHORTEST_SECRET = 6


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text.strip()))


def mirror_url(given: str) -> str:
    """An s3:// or gs:// URL, or else an absolute path. No error repeats `given`, which may hold a secret."""
    text = given.strip()
    require(text, "The mirror's URL is empty. Is a shell variable unset?")
    scheme = _SCHEME.match(text)
    if not scheme:
        require(
            not re.match(r"(s3|gs):", text, re.IGNORECASE), "A mirror's URL begins like s3://bucket/, with two slashes."
        )
        return os.path.abspath(Path(text).expanduser())
    name, rest = scheme[1].lower(), text[scheme.end() :]
    require(
        name in _SCHEMES, f"A mirror is a folder, or a URL that begins with s3://, gs:// or file://, not {name}://."
    )
    if name == "file":
        return os.path.abspath(unquote(rest.removeprefix("localhost")))
    require(
        not re.search(r"[@?#]", rest),
        "A mirror's URL may hold no credentials and no options, and so no @, ? or #. "
        "Give those as your store's own tools take them, such as in AWS_ACCESS_KEY_ID.",
    )
    parts = [part for part in rest.split("/") if part]
    require(parts and rest[0] != "/", f"The mirror's URL lacks its bucket, as in {name}://bucket/runs/pong.")
    require(not {".", ".."} & set(parts), "A mirror's URL may not have . or .. as a part.")
    return f"{name}://{'/'.join(parts)}"


def without_secrets(text: str) -> str:
    """For what a store's client says about a failure, which may quote its request."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), "***")
    text = re.sub(r"(?<=://)\S*@", "***@", text)
    return re.sub(r"(://[^\s?]*\?|Credential=|Signature=|Bearer |header value )\S+", r"\1***", text)
