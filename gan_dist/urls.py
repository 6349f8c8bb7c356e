"""A URL's user name and query may be a key, whatever they are called. So neither is ever stored or shown.

`conceal` swaps them for a number when a URL comes in, and only the store that makes the requests gets them back.
"""

import itertools
import re
import threading
from typing import NamedTuple

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+]+://"
_IN_TEXT = re.compile(rf"{_SCHEME}[^\s\"<>]*[^\s\"<>'.,:;)]")
_USER = r"[^/?@:\[]*:(?!\d*(?:[/?]|$))[^?]*|[^/?]*"
"""A password that was pasted with a slash in it reaches to the last @ too."""
_PARTS = re.compile(rf"({_SCHEME})(?:({_USER})@)?([^?]*)(\?.*)?", re.DOTALL)
_HIDDEN = "(hidden)"


class Secret(NamedTuple):
    user: str = ""
    query: str = ""


_secrets, _lock = dict[str, Secret](), threading.Lock()
"""By the scheme, the stand-in and the host that a concealed URL begins with. So no other host can ask for one."""


def is_url(text: str) -> bool:
    return bool(re.match(_SCHEME, text))


def is_hub(text: str) -> bool:
    """Whether it names a model's repository on Hugging Face, or a file in one."""
    return bool(re.match(r"hf://(?!(datasets|spaces|buckets)/)", text))


def public(url: str) -> str:
    """The form that is stored and shown. Text that is no URL stays as it is."""
    scheme, secret, rest = _split(url)
    return f"{scheme}{_HIDDEN}@{rest}" if any(secret) else url


def scrubbed(text: str) -> str:
    """The text, with each URL in its public form."""
    return _IN_TEXT.sub(lambda match: public(match[0]), text)


def lacks_its_secret(url: str) -> bool:
    return _split(url)[1].user == _HIDDEN


def conceal(url: str) -> str:
    """A URL without a secret, which stands for this one within this process."""
    scheme, secret, rest = _split(url)
    if not any(secret) or _root(url) in _secrets:
        return url
    with _lock:
        roots = (_root(f"{scheme}(hidden-{number})@{rest}") for number in itertools.count())
        root = next(root for root in roots if _secrets.setdefault(root, secret) == secret)
    return f"{root.rpartition('@')[0]}@{rest}"


def secret_of(concealed: str) -> Secret:
    return _secrets.get(_root(concealed), Secret())


def reveal(concealed: str) -> str:
    if not any(secret := secret_of(concealed)):
        return concealed
    scheme, _, rest = _split(concealed)
    return f"{scheme}{secret.user and f'{secret.user}@'}{rest}{secret.query}"


def _root(url: str) -> str:
    return "/".join(url.split("/")[:3])


def _split(url: str) -> tuple[str, Secret, str]:
    if url.startswith("file://") or not (match := _PARTS.fullmatch(url)):
        return "", Secret(), url
    scheme, user, rest, query = match.groups("")
    if not (scheme.lower().startswith("http") or "=" in query):  # elsewhere, ? is a wildcard
        rest, query = rest + query, ""
    return scheme, Secret(user, query), rest
