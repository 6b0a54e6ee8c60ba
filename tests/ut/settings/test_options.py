import dataclasses
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_kvpool import backends
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.settings import options, reading, ucm
from vllm_kvpool.sizes import format_size, parse_size

ROOT = Path(__file__).parents[3]
BACKEND_OPTIONS = {name for b in backends.BUILT_IN for name in backends.load(b).option_names}
ALL_OPTIONS = options.HONOURED | options.NO_EFFECT | options.REFUSED.keys() | BACKEND_OPTIONS


def test_the_default_is_a_folder_unless_mooncake_is_configured(monkeypatch):
    assert reading.parse(None).backends == ("file",)
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", "mooncake.json")
    assert reading.parse({}).backends == ("mooncake",)
    assert reading.parse({}, connector="FileStoreConnector").backends == ("file",)
    assert reading.parse({"backend": "FILE"}).backends == ("file",)
    assert reading.parse({"backend": [" Mooncake", "file"]}).backends == ("mooncake", "file")


@pytest.mark.parametrize(
    ("role", "nested", "extra", "expected"),
    [
        ("kv_both", False, {}, "loads saves"),
        ("kv_producer", False, {}, "loads saves tails"),
        ("kv_consumer", False, {}, "loads tails"),
        ("kv_producer", True, {}, "loads saves"),
        ("kv_consumer", True, {}, ""),
        ("kv_consumer", True, {"enable_lookup": True}, "loads"),
        ("kv_consumer", True, {"consumer_is_to_load": True}, "loads"),
        ("kv_consumer", False, {"consumer_is_to_load": False}, "tails"),
        ("kv_consumer", True, {"consumer_is_to_put": True}, "saves save_decode"),
        ("kv_consumer", True, {"save_decode_cache": "true"}, "saves save_decode"),
        ("kv_consumer", False, {"discard_partial_chunks": True}, "loads"),
        ("kv_both", False, {"enable_lookup": "false"}, "saves"),
        ("kv_both", False, {"consumer_is_to_load": False, "consumer_is_to_put": 1}, "loads saves"),
        ("kv_both", False, {"save_decode_cache": True}, "loads saves save_decode"),
        ("kv_both", False, {"discard_partial_chunks": False}, "loads saves tails"),
    ],
)
def test_the_role_and_its_options_decide_what_an_engine_does(role, nested, extra, expected):
    parsed = reading.parse(extra, role=role, nested=nested)
    does = [name for name in ("loads", "saves", "save_decode", "tails") if getattr(parsed, name)]
    assert does == expected.split()


def test_the_file_connector_keeps_tails_and_refuses_another_store():
    assert reading.parse({}, connector="FileStoreConnector").tails
    with pytest.raises(ConfigError, match=r"'mooncake'.*AscendStoreConnector"):
        reading.parse({"backend": "mooncake"}, connector="FileStoreConnector")


def test_values_reach_the_settings_and_the_backend(monkeypatch):
    monkeypatch.setenv("ASCEND_CONNECT_TIMEOUT", "1500")
    monkeypatch.setenv("ASCEND_TRANSFER_TIMEOUT", "")
    extra = {
        "cache_prefix": "租户/../a b",
        "staging_size": "1.5 gb",
        "zero_copy": False,
        "on_reset": "keep",
        "on_load_failure": "fail",
        "prefill_pp_layer_partition": "30, 31",
        "fs_capacity": "1GB",
    }
    parsed = reading.parse(extra)
    assert (parsed.namespace, parsed.staging_bytes) == ("租户/../a b", 3 << 29)
    assert (parsed.zero_copy, parsed.on_reset, parsed.on_load_failure) == (False, "keep", "fail")
    assert (parsed.prefill_pp_size, parsed.prefill_pp_layer_partition) == (2, (30, 31))
    assert parsed.context(rank=3) == backends.Context(extra, 1.5, 10.0, rank=3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        parsed.loads = False


@pytest.mark.parametrize(
    ("extra", "fix"),
    [
        ({"fs_capcity": "1GB"}, "Did you mean 'fs_capacity'"),
        ({"Namespace": "a"}, "Did you mean 'namespace'"),
        ({"xyzzy": 1}, "Remove it"),
        ({"backend": "moncake"}, "Did you mean 'mooncake'"),
        ({"backend": "hccl"}, '"protocol": "ascend"'),
        ({"backend": "mooncake_memfabric"}, "KVPOOL_USE_HOST_CONNECTOR"),
        ({"backend": []}, "tiers"),
        ({"backend": 3}, "a name"),
        ({"backend": ["file", "File"]}, "once"),
        ({"fs_storage_path": "/pool", "backend": "mooncake"}, '"backend": "file"'),
        ({"qos_priority": 3}, '"backend": "mooncake"'),
        ({"layerwise_num_shared_buffers": 4, "use_layerwise": True}, "KVPOOL_USE_HOST_CONNECTOR"),
        # vllm-ascend takes any text for true, and shares buffers for any count but null.
        ({"layerwise_num_shared_buffers": 0, "use_layerwise": "false"}, "overwrite each other"),
        ({"ucm_sparse_config": {"GSA": {}}}, "full attention"),
        ({"UCM_CONFIG_FILE": "ucm.yaml"}, "cannot be read"),
        ({"zero_copy": "maybe"}, "true or false"),
        ({"on_reset": "wipe"}, '"keep"'),
        ({"on_load_failure": True}, '"recompute"'),
        ({"namespace": "n" * 65}, "64 characters"),
        ({"namespace": 7}, "in quotes"),
        ({"namespace": "\ud800"}, "text"),
        ({"namespace": "a", "cache_prefix": "b"}, "Remove cache_prefix"),
        ({"staging_size": "lots"}, "1.5GB"),
        ({"staging_size": 0}, "256MB"),
        ({"prefill": 2}, "tp_size"),
        ({"prefill_pp_size": 0}, "from 1"),
        ({"prefill_pp_layer_partition": "30;31"}, "30,31"),
        ({"prefill_pp_layer_partition": [1, 2, 3], "prefill_pp_size": 2}, "3 stages"),
        ({"enable_lookup": True, "consumer_is_to_load": False}, "Remove one"),
    ],
)
def test_a_bad_setting_is_named_with_its_value_and_its_fix(extra, fix):
    with pytest.raises(ConfigError) as error:
        reading.parse(extra, role="kv_consumer")
    name, value = next(iter(extra.items()))
    is_heeded = name in options.HONOURED or name in options.REFUSED or "layerwise" in name
    assert (f"{name}={value!r}" if is_heeded else name) in str(error.value)
    assert fix in str(error.value)


@pytest.mark.parametrize(
    "extra",
    [
        {"s3_url": "s3://KEY:hunter2@bucket"},
        {"aws_secret_access_key": "hunter2"},
        '{"aws_secret_access_key": "hunter2"}',
    ],
)
def test_a_value_that_may_be_a_credential_is_not_repeated(extra):
    with pytest.raises(ConfigError) as error:
        reading.parse(extra)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    "extra",
    [
        {"use_layerwise": True, "layerwise_num_shared_buffers": None},
        {"use_layerwise": False, "layerwise_num_shared_buffers": 4},
        {"register_buffer": True, "tiered_pooling_mode": "async_bypass"},
    ],
)
def test_hints_from_the_hosts_docs_change_nothing(extra):
    assert dataclasses.replace(reading.parse(extra), options={}) == reading.parse({})


def test_refused_features_are_accepted_when_off():
    assert reading.parse({"use_layerwise": False, "ucm_sparse_config": {}}).loads


@pytest.mark.parametrize("name", ["ASCEND_CONNECT_TIMEOUT", "ASCEND_TRANSFER_TIMEOUT"])
@pytest.mark.parametrize("value", ["10s", "0", "-1", "1.5", "1e4", "5000\r", "٥", "2147483648"])  # noqa: RUF001
def test_a_malformed_timeout_stops_start_up(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=re.escape(f"{name}={value!r}") + ".*milliseconds"):
        reading.parse({})


@pytest.mark.parametrize(
    ("role", "sizes", "complaint"),
    [
        ("kv_producer", (4, 1), None),
        ("kv_consumer", (2, 8), None),
        ("kv_producer", (2, 8), "prefill.tp_size=4"),
        ("kv_consumer", (2, 1), "decode.dp_size=8"),
        ("kv_both", (4, 1), "decode.tp_size=2"),
    ],
)
def test_stated_parallel_sizes_must_be_those_of_the_engines_own_side(role, sizes, complaint):
    extra = {"prefill": {"tp_size": 4, "pp_size": 2}, "decode": {"tp_size": 2, "dp_size": 8}}
    parsed = reading.parse(extra, role=role)
    if complaint:
        with pytest.raises(ConfigError, match=complaint):
            parsed.check_sizes(tp_size=sizes[0], dp_size=sizes[1])
    else:
        parsed.check_sizes(tp_size=sizes[0], dp_size=sizes[1])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("tp_size"), inner),
    max_leaves=3,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.sampled_from(sorted(options.HONOURED)), JSON)
def test_any_json_value_is_read_or_refused_by_name(name, value):
    try:
        reading.parse({name: value})
    except ConfigError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("1 gb", 1 << 30),
        ("1.5GB", 3 << 29),
        (" 2TiB\n", 2 << 40),
        ("512M", 512 << 20),
        (".5kb", 512),
        ("100B", 100),
        ("1073741824", 1 << 30),
        (1 << 30, 1 << 30),
        (1e9, 10**9),
        (0, 0),
    ],
)
def test_sizes_read_as_people_write_them(value, size):
    assert parse_size("size", value) == size


@pytest.mark.parametrize(
    "value", ["", "GB", "1,5GB", "-1GB", -1, 1.5, True, None, "1 XB", "9999999TB", float("inf")]
)
def test_what_is_not_a_size_is_refused(value):
    with pytest.raises(ConfigError, match=re.escape(f"size={value!r}")):
        parse_size("size", value)


@pytest.mark.parametrize("text", ["0 B", "1023 B", "1 KiB", "1.5 GiB", "200 TiB"])
def test_a_printed_size_reads_back(text):
    assert format_size(parse_size("size", text)) == text


def test_a_package_adds_a_backend_with_its_own_options(tmp_path, monkeypatch):
    (tmp_path / "shelf_store.py").write_text(
        "from vllm_kvpool.backends import Backend\n"
        "class Shelf(Backend):\n    option_names = frozenset({'shelf_url'})\n"
    )
    info = tmp_path / "shelf-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: shelf\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[vllm_kvpool.backends]\nShelf = shelf_store:Shelf\nodd = os:sep\nlost = no_such_module:X\n"
        "s3 = shelf_store:Shelf\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert reading.parse({"backend": "shelf", "shelf_url": "x"}).backends == ("shelf",)
    with pytest.raises(ConfigError, match="Did you mean 'shelf_url'"):
        reading.parse({"backend": "shelf", "shelf_uri": "x"})
    assert backends.load("s3").__name__ == "S3Backend"  # no package takes a built-in name
    with pytest.raises(ConfigError, match="subclass"):
        backends.load("odd")
    with pytest.raises(ConfigError, match="no_such_module"):
        backends.load("lost")


@pytest.mark.parametrize(
    ("backend", "instead"),
    [
        ("mooncake", "tenant_id"),
        ("s3", "ttl_s"),
        ("yuanrong", "a store of"),
        ("memcache", "a store of"),
    ],
)
def test_a_store_with_no_shares_says_what_it_has_and_as_a_tier_gets_a_warning(backend, instead):
    with pytest.raises(
        ConfigError, match=f"^salt_share works only on .* On {backend}, .*{instead}"
    ):
        reading.parse({"backend": backend, "salt_share": 0})
    assert not reading.parse({"backend": backend, "salt_share": None}).warnings
    (warning,) = reading.parse({"backend": ["memory", backend], "salt_share": 0.5}).warnings
    assert f"salt_share does not hold on {backend}" in warning and instead in warning


@pytest.mark.parametrize("backend", ["file", "memory"])
@pytest.mark.parametrize("share", [-0.1, 25, "25%", True, float("nan"), [0.5]])
def test_a_share_is_a_number_from_0_to_1(backend, share):
    settings = reading.parse({"backend": backend, "salt_share": share})
    with pytest.raises(ConfigError, match=r"salt_share=.* Give a number from 0 to 1"):
        backends.load(backend)(settings.context())


def documented(*blocks):
    """The names in those generated blocks of the page: of a table, only in its first column."""
    page = (ROOT / "docs/options.md").read_text()
    names = set()
    for block in blocks:
        for line in page.split(f"generated: {block} -->\n")[1].split("\n\n")[0].splitlines():
            if not line.startswith("- In `ucm_connector_config`"):
                names.update(re.findall("`(.+?)`", line.split(" | ")[0]))
    return names


def test_the_docs_give_each_option_the_status_that_the_code_does():
    assert documented("options", "stores") == options.HONOURED - ucm.HONOURED | BACKEND_OPTIONS
    assert documented("no-effect") == options.NO_EFFECT
    assert documented("refused") == set(options.REFUSED)
