"""Every released name, option, metric, flag and JSON field is still there. More may be added."""

import functools
import importlib
import itertools
import json
import os
import re
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import prometheus_client
import pytest

from tests.release import facts, recorded
from vllm_kvpool import backends
from vllm_kvpool.backends import Backend, ConfigError, Context, Entry, Outcome, Usage
from vllm_kvpool.backends.contract import BackendContract
from vllm_kvpool.telemetry.metrics import METRICS, series_name

CONNECTORS = ("AscendStoreConnector", "FileStoreConnector", "MooncakeConnectorStoreV1")
CONNECTOR_MODULE = "vllm_kvpool.ascend_store.connector"
BACKEND_NAMES = (
    "Backend",
    "Context",
    "Outcome",
    "Span",
    "Entry",
    "Usage",
    "ConfigError",
    "address_of",
)


@pytest.fixture(autouse=True)
def _restore_environment():
    """Commands and backends export settings for their stores."""
    with mock.patch.dict(os.environ):
        yield


# Python names.


@pytest.mark.parametrize("name", BACKEND_NAMES)
def test_each_backend_name_keeps_its_signatures_and_fields(name):
    recorded.assert_still_true("python", name, facts.python_name(getattr(backends, name)))


@pytest.mark.parametrize("name", CONNECTORS)
def test_vllm_finds_each_connector_by_name_and_by_module(name, monkeypatch):
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector import factory
    from vllm.distributed.kv_transfer.kv_connector.v1 import base

    # The plugin edits the factory, so it gets an empty one.
    empty = type("Factory", (), {"_registry": {}, "register_connector": None})
    with monkeypatch.context() as patch:
        patch.setattr(factory, "KVConnectorFactory", empty)
        (plugin,) = metadata.entry_points(group="vllm.general_plugins", name="kvpool")
        plugin.load()()
    config = KVTransferConfig(
        kv_connector=name, kv_role="kv_both", kv_connector_module_path=CONNECTOR_MODULE
    )
    by_module = factory.KVConnectorFactory.get_connector_class(config)
    assert empty._registry[name]() is by_module
    assert issubclass(by_module, base.KVConnectorBase_V1)
    assert issubclass(by_module, base.SupportsHMA)


class SmallestBackend(Backend):
    """A third party's backend, written for the release, with only the methods that it must have."""

    def __init__(self, context):
        super().__init__(context)
        self.values = {}

    def exists(self, keys):
        return [Outcome.OK if key in self.values else Outcome.ABSENT for key in keys]

    def put(self, keys, values, used_ns):
        self.values.update(zip(keys, map(bytes, values), strict=True))
        return [Outcome.OK] * len(keys)

    def get(self, keys, into):
        return [self._fill(buffer, key) for key, buffer in zip(keys, into, strict=True)]

    def _fill(self, buffer, key):
        if (value := self.values.get(key)) is None:
            return Outcome.ABSENT
        if len(value) != len(buffer):
            return Outcome.DAMAGED
        buffer[:] = value
        return Outcome.OK

    def remove(self, keys):
        for key in keys:
            self.values.pop(key, None)
        return [Outcome.OK] * len(keys)


class ListingBackend(SmallestBackend):
    """The same, with the optional methods."""

    def entries(self, prefix):
        return (Entry(k, len(value)) for k, value in self.values.items() if k.startswith(prefix))

    def clear(self, prefix):
        return len(self.remove([entry.key for entry in self.entries(prefix)]))

    def usage(self):
        return Usage(sum(map(len, self.values.values())), 1 << 30)


class TestABackendWrittenForTheReleasePassesTheContract(BackendContract):
    @pytest.fixture(params=[SmallestBackend, ListingBackend])
    def backend(self, request):
        return request.param(Context())


# Metrics.


def metric_facts():
    registry = prometheus_client.CollectorRegistry()
    kinds = prometheus_client.Counter, prometheus_client.Gauge, prometheus_client.Histogram
    metrics = importlib.import_module(CONNECTOR_MODULE).AscendStoreConnector.build_prom_metrics(
        SimpleNamespace(kv_transfer_config=None),
        {kind: functools.partial(kind, registry=registry) for kind in kinds},
        ["model_name", "engine"],
        {0: ["model", "0"]},
    )
    for name, metric in METRICS.items():  # some series exist only from their first value on
        for labels in itertools.product(*metric.labels.values()):
            metrics.observe({series_name(name, *labels): [0]})
    found = []
    for family in registry.collect():
        found.append(f"{family.name} is a {family.type}")
        for sample in family.samples:
            found += [f"{family.name} has {name}={value}" for name, value in sample.labels.items()]
    return found


@pytest.mark.parametrize("case", ["series", "added in 0.2.0"])
def test_each_metric_keeps_its_kind_labels_values_and_buckets(case):
    recorded.assert_still_true("metrics", case, metric_facts())


def test_each_metric_and_label_value_is_recorded():
    """Add a new one to values/metrics.json, under the release that it will be in."""
    known = {fact for case in recorded.read("metrics").values() for fact in case}
    assert [fact for fact in dict.fromkeys(metric_facts()) if fact not in known] == []


# The command.


@pytest.fixture
def kvpool(capsys):
    """Runs the installed command's function, and returns its exit code and its output."""
    (script,) = metadata.entry_points(group="console_scripts", name="kvpool")

    def run(*arguments):
        try:
            code = script.load()(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        return code, capsys.readouterr().out

    return run


def pool(folder, **options):
    config = {"kv_connector": "AscendStoreConnector", "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = {"fs_storage_path": str(folder), **options}
    return "--kv-transfer-config", json.dumps(config)


@pytest.mark.parametrize("command", ["doctor", "stats", "clear", "bench", "demo"])
def test_each_command_keeps_its_flags(kvpool, command):
    code, text = kvpool(command, "--help")
    listed = " ".join(re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE))
    choices = [name for found in re.findall(r"\{(.*?)\}", listed) for name in found.split(",")]
    assert code == 0
    recorded.assert_still_true("flags", command, re.findall(r"--?[a-z][\w-]*", listed) + choices)


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """In the current folder: a pool with one object, a small model's config and a trace."""
    monkeypatch.chdir(tmp_path)
    key = f"kvp1:7b9ba173:{'f' * 32}:0:0:0:{'0' * 64}"  # of the default namespace
    header = {"__metadata__": {"crc32c": "0" * 8, "key": key, "model": "m", "namespace": ""}}
    text = json.dumps(header, separators=(",", ":")).ljust(1016)
    value = bytearray((1016).to_bytes(8, "little") + text.encode() + b"kv")
    backend = backends.load("file")(Context({"fs_storage_path": str(tmp_path / "pool")}))
    backend.connect()
    assert backend.put([key], [memoryview(value)], [1]) == [Outcome.OK]
    backend.close()
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    (tmp_path / "trace.jsonl").write_text('{"hash_ids": [1, 2]}\n{"hash_ids": [1, 3]}\n')
    return pool(tmp_path / "pool")


POOL = object()  # stands for the arguments that name the pool
RUNS = {  # each with its exit code
    "doctor": (0, ["doctor", POOL]),
    "doctor --compare": (1, ["doctor", "--compare", '{"weights": "a"}', '{"weights": "b"}']),
    "stats": (0, ["stats", POOL]),
    "clear --namespace": (0, ["clear", POOL, "--namespace", "", "-y"]),
    "clear --all": (0, ["clear", POOL, "--all", "--yes"]),
    "bench": (
        0,
        [
            *("bench", POOL, "--model", "config.json", "--dtype", "float16", "--block-size", 16),
            *("--tp", 2, "--tokens", 32, "--rounds", 1, "--allow-eviction"),
        ],
    ),
    "bench --trace": (0, ["bench", "--trace", "trace.jsonl", "--capacity", 2, "1GB"]),
    "a wrong setting": (2, ["stats", "--kv-transfer-config", "not JSON"]),
}


@pytest.mark.parametrize("name", RUNS)
def test_each_run_keeps_its_exit_code_and_json_fields(kvpool, inputs, name):
    expected_code, words = RUNS[name]
    arguments = [each for word in words for each in (inputs if word is POOL else [word])]
    code, text = kvpool(*arguments, "--json")
    assert code == expected_code
    recorded.assert_still_true("json_fields", name, facts.json_fields(json.loads(text)))


def test_doctor_keeps_the_names_of_its_checks(kvpool, inputs):
    checks = json.loads(kvpool("doctor", *inputs, "--json")[1])["checks"]
    passed = [check["check"] for check in checks if check["status"] == "ok"]
    recorded.assert_still_true("json_fields", "doctor's checks", passed)


def test_the_default_pool_stays_in_its_folder(kvpool, tmp_path):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path)
    (store,) = json.loads(kvpool("stats", "--json")[1])["stores"]
    assert str(tmp_path / "vllm-kvpool") in store["store"].replace(",", " ").split()


# Options. A wrong value that is refused by name shows that an option is still read.

FLAG = [True, False, "true", None]
HONOURED = {
    "backend": ["file", "FILE", ["file"]],
    "namespace": ["tenant", "", "n" * 64],
    "cache_prefix": ["tenant"],
    "fs_storage_path": [],  # every run here gives it
    "fs_capacity": [1 << 30, "1.5GB"],
    "staging_size": [1 << 20, "256MB"],
    "zero_copy": [False, None],
    "on_load_failure": ["recompute", "fail"],
    "on_reset": ["isolate", "keep"],
    "discard_partial_chunks": FLAG,
    "enable_lookup": FLAG,
    "consumer_is_to_load": FLAG,
    "save_decode_cache": FLAG,
    "consumer_is_to_put": FLAG,
    "prefill_pp_size": [2, "2"],
    "prefill_pp_layer_partition": ["30,31", [30, 31]],
    "prefill": [{"tp_size": 4, "dp_size": 2, "pp_size": 1}],
    "decode": [{"tp_size": 4, "dp_size": 2}],
}
WITHOUT_EFFECT = """
    load_async lookup_rpc_port mooncake_rpc_port use_scheduler_lookup prefill_tp_size decode_tp_size
    store_tp_size prefill_dcp_size decode_dcp_size prefill_pcp_size decode_pcp_size
    layerwise_prefetch_layers layerwise_max_transfer_blocks layerwise_max_transfer_bytes
    layerwise_num_shared_buffers layerwise_independent_layers h2d_stagger_us store_lease_ttl_ms
    coalesce_prefix_reads shared_pool_prefetch parallel_prefix_group_lookup
    ascend_local_comm_res_path use_ascend_direct
"""
ACCEPTED_WHEN_OFF = """
    use_layerwise ucm_sparse_config UCM_CONFIG_FILE ucm_connectors ucm_connector_name
    ucm_connector_config storage_backends load_only_first_rank enable_event_sync
"""
ACCEPTED = {
    **HONOURED,
    **{name: [1] for name in WITHOUT_EFFECT.split()},
    **{name: [False, None, ""] for name in ACCEPTED_WHEN_OFF.split()},
}


@pytest.mark.parametrize("name", [name for name in ACCEPTED if ACCEPTED[name]])
def test_each_option_takes_its_released_values(kvpool, tmp_path, name):
    for value in ACCEPTED[name]:
        code, text = kvpool("stats", *pool(tmp_path, **{name: value}), "--json")
        assert code == 0, text


@pytest.mark.parametrize("name", HONOURED)
def test_each_honoured_option_is_still_read(kvpool, tmp_path, name):
    code, text = kvpool("stats", *pool(tmp_path, **{name: [[-1]]}), "--json")
    assert code == 2
    assert name in json.loads(text)["error"]


# The environment, and the stores' files. Constructing a backend does not contact its store.

ADDRESS = "127.0.0.1:1"
STORE_FILES = {  # the variable that names each store's file, and the least that it must hold
    "mooncake": ("MOONCAKE_CONFIG_PATH", {"master_server_address": ADDRESS, "protocol": "tcp"}),
    "yuanrong": ("YR_CONFIG_PATH", {"worker_addr": ADDRESS}),
    "memcache": ("MMC_LOCAL_CONFIG_PATH", {}),
}
STORE_VARIABLES = {
    "MOONCAKE_CONFIG_PATH": "mooncake",
    "MOONCAKE_MASTER": "mooncake",
    "MOONCAKE_GLOBAL_SEGMENT_SIZE": "mooncake",
    "ASCEND_GLOBAL_RESOURCE_CONFIG": "mooncake",
    "YR_CONFIG_PATH": "yuanrong",
    "DS_WORKER_ADDR": "yuanrong",
    "DS_ENABLE_EXCLUSIVE_CONNECTION": "yuanrong",
    "MMC_LOCAL_CONFIG_PATH": "memcache",
    "MF_DEVICE_UB_QOS": "memcache",
}
STORE_KEYS = {
    "mooncake": """
        master_server_address metadata_server protocol device_name global_segment_size
        local_buffer_size preferred_segment prefer_alloc_in_same_node enable_ssd_offload
        ssd_offload_path tenant_id
    """,
    "yuanrong": "worker_addr connect_timeout_ms request_timeout_ms",
}


def write_store_file(folder, store, **settings):
    variable, least = STORE_FILES[store]
    (path := folder / "store.json").write_text(json.dumps(least | settings))
    os.environ[variable] = str(path)


@pytest.mark.parametrize(
    "name", ["ASCEND_CONNECT_TIMEOUT", "ASCEND_TRANSFER_TIMEOUT", "KVPOOL_USE_HOST_CONNECTOR"]
)
def test_each_variable_of_the_pool_is_still_read(kvpool, tmp_path, name):
    os.environ[name] = "wrong"
    code, text = kvpool("doctor", *pool(tmp_path), "--json")
    assert code == 2
    assert name in json.loads(text)["error"]


@pytest.mark.parametrize(("plugins", "code"), [("kvpool", 0), ("another", 1)])
def test_vllm_plugins_knows_the_plugin_as_kvpool(kvpool, tmp_path, plugins, code):
    os.environ["VLLM_PLUGINS"] = plugins
    assert kvpool("doctor", *pool(tmp_path))[0] == code


@pytest.mark.parametrize(("name", "store"), STORE_VARIABLES.items())
def test_each_variable_of_a_store_is_still_read(tmp_path, name, store):
    if name != "DS_WORKER_ADDR":  # it counts only where there is no file
        write_store_file(tmp_path, store)
    os.environ[name] = "wrong"
    with pytest.raises(ConfigError, match=f"{name}.*'wrong'"):
        backends.load(store)(Context())


@pytest.mark.parametrize(
    ("store", "key"), [(store, key) for store, keys in STORE_KEYS.items() for key in keys.split()]
)
def test_each_key_of_a_stores_file_is_still_read(tmp_path, store, key):
    write_store_file(tmp_path, store, **{key: ["wrong"]})
    with pytest.raises(ConfigError, match=f"{key}.*'wrong'"):
        backends.load(store)(Context())


@pytest.mark.parametrize("store", ["mooncake", "memcache"])
def test_qos_priority_is_still_an_option_of_its_stores(tmp_path, store):
    write_store_file(tmp_path, store)
    assert "qos_priority" in backends.load(store).option_names
    with pytest.raises(ConfigError, match=r"qos_priority.*8"):
        backends.load(store)(Context({"qos_priority": 8}))
