"""In a bucket that has or has had versioning, a delete only hides an object behind a marker.

This deletes what is hidden: every version but an object's current one, and the markers. It never
touches a current version, so it is safe beside saves. obstore has no such calls, and botocore does.
"""

import base64
import hashlib
import os
import ssl
import threading
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_kvpool.backends.base import PROBE_KEY, Context
from vllm_kvpool.backends.s3.config import FOLDER, Location
from vllm_kvpool.backends.s3.endpoint import is_set, read_endpoint
from vllm_kvpool.backends.s3.faults import RefusedError, read_fault

if TYPE_CHECKING:
    from obstore.store import S3Store

_PAGE_VERSIONS = 1000  # the most that S3 lists or deletes in one request
_WIDTH = 8  # listings under way at once
_REMEDY = (
    "Allow s3:ListBucketVersions, s3:GetObjectVersion and s3:DeleteObjectVersion, and lift any "
    "Object Lock. Or use a bucket that has never had versioning"
)


class Version(NamedTuple):
    name: str  # within the pool's folder
    version_id: str
    is_marker: bool


class Versions:
    """`store` is the client of saves and sweeps. Contacts nothing until it is used."""

    def __init__(self, location: Location, context: Context, store: "S3Store") -> None:
        self._location = location
        self._folder = f"{location.prefix}/{FOLDER}/".removeprefix("/")
        self._store = store
        self._probe = f"{PROBE_KEY}-{os.urandom(8).hex()}"
        self._variables = dict(os.environ)  # as obstore has just read them
        self._timeout_s = context.connect_timeout_s
        self._opening = threading.Lock()
        self._client: Any = None
        self._had_none = False  # when it was last asked
        self._is_settled = False  # by a refusal, or by versioning, which is never turned off
        self.can_purge = False  # the bucket has versions, and has not refused to delete them
        self.what_stays = ""

    def inspect(self) -> None:
        """Set `can_purge` and `what_stays`. Never raises.

        As a rule it takes one request while the bucket has no versioning, and none once it has had.
        """
        if self._is_settled:
            return
        try:
            if self._has_versioning():
                self.can_purge = True  # even if the trial is in doubt, as in a bucket that is full
                self._try_to_purge()
            else:
                self.what_stays, self._had_none = "", True
        except Exception as error:
            if self._had_none and not self.can_purge:
                return  # an outage is no reason to think that it has begun
            fault = read_fault(error)
            self._is_settled = fault.is_mistake  # such as keys that may only read
            self.what_stays = (
                f"{self._location} may keep what is removed, since the test for versioning failed: "
                f"{fault.cause}."
            )

    def hidden(self, prefix: str, end: str | None = None) -> Iterator[list[Version]]:
        """Those whose names start with `prefix`, in pages that keep each name's together.

        It stops with the first page that goes past `end`.
        """
        request = {"Prefix": self._folder + prefix, "MaxKeys": _PAGE_VERSIONS}
        found: list[Version] = []
        while True:
            reply = self._call("list_object_versions", **request)
            last = ""
            for kind, is_marker in (("Versions", False), ("DeleteMarkers", True)):
                for each in reply.get(kind, ()):
                    name = each["Key"].removeprefix(self._folder)
                    last = max(last, name)
                    if is_marker or not each["IsLatest"]:
                        found.append(Version(name, each["VersionId"], is_marker))
            if not reply["IsTruncated"]:
                yield found
                return
            yield [version for version in found if version.name != last]
            if end is not None and last > end:
                return
            found = [version for version in found if version.name == last]
            request["KeyMarker"] = reply["NextKeyMarker"]
            request["VersionIdMarker"] = reply.get("NextVersionIdMarker", "")

    def folders(self, folder: str) -> Iterator[str]:
        """Those directly inside, even if all of their objects are hidden."""
        request = {"Prefix": f"{self._folder}{folder}/", "Delimiter": "/"}
        while True:
            reply = self._call("list_object_versions", **request)
            for found in reply.get("CommonPrefixes", ()):
                yield found["Prefix"].removeprefix(self._folder)
            if not reply["IsTruncated"]:
                return
            request["KeyMarker"] = reply["NextKeyMarker"]

    def purge(self, prefixes: Iterable[str]) -> None:
        """Delete all that is hidden under each. Raises `RefusedError` at the end, if any stays."""

        def purge_one(prefix: str) -> dict[str, str]:
            return {
                name: code
                for page in self.hidden(prefix)
                for name, code in self.delete(page).items()
            }

        with ThreadPoolExecutor(_WIDTH, "kvpool-s3-versions") as threads:
            refused = dict(ChainMap(*threads.map(purge_one, prefixes)))
        if refused:
            raise RefusedError(
                f"older versions of {len(refused):,} objects stay in {self._location}, since the "
                f"server answered {min(refused.values())}. {_REMEDY}"
            )

    def delete(self, versions: Sequence[Version]) -> dict[str, str]:
        """Gives the names that stay, and why. Their markers stay too, or they would be back."""
        refused = self._delete([each for each in versions if not each.is_marker])
        markers = [each for each in versions if each.is_marker and each.name not in refused]
        return refused | self._delete(markers)

    def _delete(self, versions: Sequence[Version]) -> dict[str, str]:
        objects = [{"Key": self._folder + name, "VersionId": id_} for name, id_, _ in versions]
        refused = {}
        for first in range(0, len(objects), _PAGE_VERSIONS):
            page = {"Objects": objects[first : first + _PAGE_VERSIONS], "Quiet": True}
            for error in self._call("delete_objects", Delete=page).get("Errors", ()):
                if error["Code"] not in ("NoSuchKey", "NoSuchVersion"):
                    refused[error["Key"].removeprefix(self._folder)] = error["Code"][:64]
        return refused

    def _has_versioning(self) -> bool:
        """A user who may not read the bucket's settings finds out by trying."""
        from botocore.exceptions import ClientError

        with suppress(ClientError):
            return "Status" in self._call("get_bucket_versioning")
        has_marker = self._put_and_hide_probe()
        with suppress(ClientError):  # MinIO does not report a marker while versioning is suspended
            has_marker = has_marker or any(self.hidden(self._probe))
        return has_marker

    def _put_and_hide_probe(self) -> bool:
        """Whether the server says that this has left a marker."""
        self._store.put(self._probe, b"")
        return bool(self._call("delete_object", Key=self._folder + self._probe).get("DeleteMarker"))

    def _try_to_purge(self) -> None:
        try:
            self._put_and_hide_probe()
            for version in chain(*self.hidden(self._probe)):
                if not version.is_marker:  # as a sweep reads a hidden note
                    self._store.get(version.name, options={"version": version.version_id})
            self.purge([self._probe])
            self.what_stays = ""
        except Exception as error:
            if not read_fault(error).is_mistake:
                raise
            self.can_purge = False
            self.what_stays = (
                f"{self._location} has versioning, and refuses to delete the older versions of "
                f"removed objects. {_REMEDY}."
            )
        self._is_settled = True

    def _call(self, operation: str, **request: Any) -> Any:
        with self._opening:
            self._client = self._client or self._open()
        if is_set(self._variables, "AWS_REQUEST_PAYER") and operation != "get_bucket_versioning":
            request["RequestPayer"] = "requester"
        return getattr(self._client, operation)(Bucket=self._location.bucket, **request)

    def _open(self) -> Any:
        """With obstore's endpoint and identity, and so with no profile."""
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.session import Session

        variable = self._variables.get
        endpoint = read_endpoint(self._location.bucket, self._variables)
        is_unsigned = is_set(self._variables, "AWS_SKIP_SIGNATURE")
        fixed = {"profile": None, "config_file": os.devnull, "credentials_file": os.devnull}
        session = Session({name: (None, None, value, None) for name, value in fixed.items()})
        bundle = os.path.expanduser(variable("AWS_CA_BUNDLE", ""))
        client = session.create_client(
            "s3",
            region_name=endpoint.region,
            endpoint_url=endpoint.url or None,
            verify=bundle or ssl.get_default_verify_paths().cafile,
            aws_access_key_id=variable("AWS_ACCESS_KEY_ID"),
            aws_secret_access_key=variable("AWS_SECRET_ACCESS_KEY"),
            aws_session_token=variable("AWS_SESSION_TOKEN"),
            config=Config(
                signature_version=UNSIGNED if is_unsigned else None,
                s3={"addressing_style": "virtual" if endpoint.is_virtual else "path"},
                connect_timeout=self._timeout_s / 2,
                read_timeout=self._timeout_s,
                retries={"mode": "standard", "total_max_attempts": 3},
            ),
        )
        client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
        return client


def _add_md5(request: Any, **_: object) -> None:
    """Many servers insist on it, and botocore now sends only a newer checksum."""
    if "Content-MD5" not in request.headers:
        digest = hashlib.md5(request.body, usedforsecurity=False).digest()
        request.headers["Content-MD5"] = base64.b64encode(digest).decode()
