"""`s3_url` and the `AWS_*` variables. No message here repeats a variable's value."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, cast
from urllib.parse import urlsplit

from pydantic import BeforeValidator, ConfigDict, InstanceOf

from vllm_kvpool.backends.base import Context
from vllm_kvpool.backends.s3.endpoint import VARIABLES, read_endpoint
from vllm_kvpool.errors import ConfigError, Mistakes
from vllm_kvpool.schema import Schema

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config, S3Store

FOLDER = "kvpool-v1"  # all that the pool writes lies under this, so a prefix can hold other data
# A request that is throttled or cannot connect is tried again for this long. Requests wait
# meanwhile, and a longer outage is the breaker's business.
RETRY_S = 1.0

_URL = re.compile(r"s3://([A-Za-z0-9][\w.-]{1,254})((?:/(?!\.\.?(?:/|$))[\w.=+-]+)*)/?", re.ASCII)
_KEY_PAIR = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_SIGNED = (*_KEY_PAIR, "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")


class Location(NamedTuple):
    bucket: str
    prefix: str  # empty, or with a slash at its start only

    def __str__(self) -> str:
        return f"s3://{self.bucket}{self.prefix}"


def read_location(url: Any) -> Location:
    if url is None:
        raise ConfigError('the s3 backend needs "s3_url", such as "s3://bucket/prefix".')
    if not (isinstance(url, str) and (match := _URL.fullmatch(url.strip()))):
        may_be_secret = any(mark in str(url) for mark in "@?")
        raise ConfigError(
            f"s3_url{'' if may_be_secret else f'={url!r}'} is not valid. Write "
            '"s3://bucket/prefix", with only letters, digits and ._-=+ between the slashes. The '
            "endpoint goes in AWS_ENDPOINT_URL, and the credentials in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        )
    return Location(match[1], match[2])


class S3Options(Schema):
    model_config = ConfigDict(validate_default=True)

    s3_url: Annotated[InstanceOf[Location] | None, BeforeValidator(read_location)] = None
    """Required for `s3`, as in `s3://bucket/prefix`."""


def open_client(context: Context) -> tuple[Location, "S3Store"]:
    """Contacts nothing. obstore reads the variables itself, and panics on some bad values."""
    mistakes = Mistakes()
    options = mistakes.check(S3Options.read, context.options)
    location = options.s3_url if options else None
    _check_variables(mistakes)
    certificates = mistakes.check(_read_certificates)
    try:
        import botocore  # noqa: F401  # for versions.py
        from obstore.exceptions import BaseError
        from obstore.store import S3Store
    except ImportError as error:
        mistakes.add(
            f"the s3 backend needs obstore and botocore ({error}). Install vllm-kvpool[s3], on "
            "Python 3.11 or later."
        )
    mistakes.raise_any()
    assert location is not None

    endpoint = read_endpoint(location.bucket, os.environ)
    client_options: ClientConfig = {
        "allow_http": endpoint.url.startswith("http:"),
        "connect_timeout": timedelta(seconds=context.connect_timeout_s / 2),
        "timeout": timedelta(seconds=max(context.connect_timeout_s, context.transfer_timeout_s)),
    }
    if certificates:
        client_options["root_certificate"] = certificates
    try:
        return location, S3Store(
            location.bucket,
            prefix=f"{location.prefix}/{FOLDER}",
            config=cast("S3Config", endpoint.for_obstore(os.environ)),
            client_options=client_options,
            retry_config={
                "max_retries": 12,
                "retry_timeout": timedelta(seconds=min(RETRY_S, context.connect_timeout_s / 4)),
                "backoff": {
                    "init_backoff": timedelta(milliseconds=10),
                    "max_backoff": timedelta(milliseconds=250),
                    "base": 3,
                },
            },
        )
    except (BaseError, ValueError):
        names = ", ".join(sorted(name for name in os.environ if name.startswith("AWS_")))
        raise ConfigError(f"obstore refuses the value of one of {names}. Check each.") from None


def _check_variables(mistakes: Mistakes) -> None:
    for name in _SIGNED:
        pattern = r"[\w-]+" if name.endswith("REGION") else r"[!-~]+"
        if name in os.environ and not re.fullmatch(pattern, os.environ[name], re.ASCII):
            mistakes.add(
                f"{name} is empty, or has a space, a line break or another stray character. Set it "
                "to the bare value, or unset it."
            )
    for name, other in (_KEY_PAIR, _KEY_PAIR[::-1]):
        if name in os.environ and other not in os.environ:
            mistakes.add(f"{name} is set, but {other} is not. Set both.")
    for name in VARIABLES:
        if name in os.environ and not _is_endpoint(os.environ[name]):
            mistakes.add(
                f'{name} is not valid. Write "https://host" or "http://host:port", with no user, '
                "password or space, or unset it to use AWS."
            )


def _is_endpoint(text: str) -> bool:
    shape = r"https?://(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:\d+)?(/[\w./-]*)?"
    try:
        return bool(re.fullmatch(shape, text, re.ASCII)) and urlsplit(text).port != 0
    except ValueError:
        return False


def _read_certificates() -> bytes:
    """obstore does not read this standard variable."""
    if not (path := os.environ.get("AWS_CA_BUNDLE")):
        return b""
    try:
        certificates = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"AWS_CA_BUNDLE cannot be read: {error.strerror}.") from None
    if b"-----BEGIN CERTIFICATE-----" not in certificates:
        raise ConfigError("AWS_CA_BUNDLE holds no certificate. Name a file in PEM format.")
    return certificates
