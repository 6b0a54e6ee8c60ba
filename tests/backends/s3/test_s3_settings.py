"""Mistakes in `s3_url` and the `AWS_*` variables, and what their messages may repeat."""

import sys
import traceback

import pytest

from testkit.s3 import ACCESS_KEY, REGION, SECRET_KEY, Proxy, error_reply
from testkit.stores.tools import FAILED, get, put
from vllm_kvpool.backends import ConfigError, Context
from vllm_kvpool.backends.file import FileBackend

SECRETS = (ACCESS_KEY, SECRET_KEY, REGION, "127.0.0.1", "hush")


def told(error):
    """All that a log could show of an error, apart from lines of source."""
    text = "".join(traceback.format_exception(error.type, error.value, None))
    assert [secret for secret in SECRETS if secret in text] == []
    return text


@pytest.mark.parametrize(
    "url",
    [
        *(None, "", 7, ["s3://bucket"], "bucket/prefix", "s3://", "s3:///prefix", "s3://$BUCKET/x"),
        *("s3://bucket//x", "s3://bucket/../x", "s3://bucket/a b", "s3://bucket/\ud800"),
        *("s3://user:hush@bucket/x", "s3://bucket/x?X-Amz-Signature=hush"),
    ],
    ids=ascii,
)
def test_a_bad_url_is_refused_with_the_right_form(bucket, url):
    bucket.options["s3_url"] = url
    with pytest.raises(ConfigError) as error:
        bucket.backend()
    assert "s3_url" in told(error) and "s3://bucket/prefix" in told(error)


@pytest.mark.parametrize(
    ("rest", "name"),
    [
        ("", "kvpool-v1/objects/key"),
        ("/\n", "kvpool-v1/objects/key"),
        ("/a.b/", "a.b/kvpool-v1/objects/key"),
    ],
)
def test_the_prefix_and_its_last_slash_are_optional(bucket, rest, name):
    bucket.options["s3_url"] = f" s3://{bucket.name}{rest}"
    put(bucket.backend(), ["key"])
    assert bucket.names() == [name]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ACCESS_KEY_ID", f"{ACCESS_KEY}\n"),  # as from `echo ... | base64`
        ("AWS_SECRET_ACCESS_KEY", f" {SECRET_KEY}"),
        ("AWS_SESSION_TOKEN", "hush\r"),
        ("AWS_REGION", f'"{REGION}"'),
        ("AWS_ENDPOINT_URL", "127.0.0.1:{port}"),
        ("AWS_ENDPOINT_URL", "http://user:hush@127.0.0.1:{port}"),
        ("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:{port} "),
        ("AWS_CA_BUNDLE", "/no/such/hush"),
        ("AWS_CA_BUNDLE", __file__),
        ("AWS_UNSIGNED_PAYLOAD", "hush"),
    ],
)
def test_a_bad_variable_is_named_at_once_and_its_value_is_not(bucket, name, value):
    with pytest.raises(ConfigError, match=name) as error:
        bucket.backend(**{name: value.format(port=bucket.server.port)})
    told(error)


@pytest.mark.parametrize(
    "name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION"]
)
def test_a_value_that_the_server_refuses_stops_start_up(bucket, name):
    with pytest.raises(ConfigError, match=name) as error:
        bucket.backend(**{name: "hush"}).connect()
    told(error)


def test_all_mistakes_are_named_at_once(bucket):
    bucket.options["s3_url"] = "bucket"
    with pytest.raises(ConfigError, match=r"(?s)3 settings.*s3_url.*AWS_REGION.*AWS_CA_BUNDLE"):
        bucket.backend(AWS_REGION="", AWS_CA_BUNDLE="/no/such/file")


def test_a_bucket_in_place_of_a_folder_leads_to_this_backend():
    with pytest.raises(ConfigError, match="s3_url"):
        FileBackend(Context({"fs_storage_path": "s3://bucket/x"})).check_host()


def test_a_bucket_that_does_not_exist_stops_start_up(bucket):
    bucket.options["s3_url"] = "s3://mistyped"
    with pytest.raises(ConfigError, match=r"s3://mistyped.*NoSuchBucket.*Create the bucket"):
        bucket.backend().connect()


def test_a_reply_that_repeats_the_requests_credentials_is_not_passed_on(bucket):
    def repeat(head):
        """As AWS does, for a signature that it cannot match."""
        assert "hush" in head and ACCESS_KEY in head
        return error_reply(403, "SignatureDoesNotMatch", f"<Request>{head}</Request>")

    with Proxy(bucket.server.port, answer=repeat) as proxy:
        backend = bucket.backend(AWS_ENDPOINT_URL=proxy.url(), AWS_SESSION_TOKEN="hush")
        for call in (backend.connect, lambda: list(backend.entries("")), lambda: backend.clear("")):
            with pytest.raises((ConfigError, OSError), match="SignatureDoesNotMatch") as error:
                call()
            told(error)
        for call in (put, get, type(backend).exists, type(backend).remove):
            assert call(backend, ["key"]) == [FAILED]
            said = backend.last_error + backend.describe()
            assert "403" in said and not any(secret in said for secret in SECRETS)


def test_without_obstore_the_error_names_the_extra(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(ConfigError, match=r"vllm-kvpool\[s3\]"):
        bucket.backend()
