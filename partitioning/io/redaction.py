"""Hides the passwords and signatures in URLs, wherever a URL is shown or stored."""

import re
import traceback

_HIDDEN = "***"
_IN_URL = r"(?:(?!://)\S)"  # any character up to a space, or the next URL of a chain
# Each pattern's group is kept, and the rest of its match is the secret.
_LOGINS = [
    re.compile(r"(://)[^\s/:\[]*:[^\s/]*(?=@)"),  # a user and a password, which may hold an @
    re.compile(rf"(://)[^\s/:\[]*:(?![0-9]*/){_IN_URL}+?(?=@)"),  # a password with a slash, as in AWS, but no port
    re.compile(r"(?i)(https?://)[^\s/]+(?=@)"),  # a token in place of a user; in abfss://, that is a container
]
_REST_OF_QUERY = r"""[^\s"<>]*[^\s'"<>.,:;)\]}]"""  # without the punctuation of the sentence around it
_QUERIES = [
    re.compile(rf"(?i)(https?://{_IN_URL}*?\?){_REST_OF_QUERY}"),
    re.compile(rf"(/[^\s/?]*\?)(?=[\w.%-]+=){_REST_OF_QUERY}"),  # elsewhere, a ? without a name= is a wildcard
]


def redacted(text: str) -> str:
    """Returns `text` with the login and the query of each URL in it replaced by ***.

    The whole query goes, since any parameter may be the secret. So the result stays the same when a signature changes.
    """
    for pattern in (*_LOGINS, *_QUERIES):
        text = pattern.sub(rf"\g<1>{_HIDDEN}", text)
    return text


def has_query(url: str) -> bool:
    """Returns whether `redacted` hides a query of `url`, and with it perhaps which data the URL asks for."""
    return any(pattern.search(url) for pattern in _QUERIES)


def redacted_error(error: BaseException) -> BaseException:
    """Returns `error`, or if its traceback would show a secret, a stand-in that has that traceback, redacted."""
    text = "".join(traceback.format_exception(error))
    return error if redacted(text) == text else RuntimeError(redacted(text).rstrip())
