"""What an engine leaves behind of its prefill speed."""

from contextlib import closing
from types import SimpleNamespace

import pytest
from transformers import PretrainedConfig
from vllm.config import DeviceConfig, ParallelConfig

from testkit.stores.tools import eventually
from vllm_kvpool.host.speed_record import SpeedRecord


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def record(name="model", world_size=1, **hf_fields):
    hf_config = PretrainedConfig(**hf_fields)
    model = SimpleNamespace(
        model=name, hf_config=hf_config, dtype="bfloat16", quantization=None, enforce_eager=False
    )
    parallel = ParallelConfig()
    parallel.world_size = world_size
    config = SimpleNamespace(
        model_config=model, parallel_config=parallel, device_config=DeviceConfig("cpu")
    )
    return SpeedRecord(config)


def test_only_the_same_kind_of_engine_reads_the_speeds():
    with closing(record("modèle \udc80")) as first:
        first.write({10: 0.001})
        eventually(lambda: record("modèle \udc80").read() == {10: 0.001})
    assert record("other").read() == record("modèle \udc80", world_size=2).read() == {}


def test_a_model_whose_config_is_no_json_has_a_record():
    """As some have that come with their own code. vLLM runs them."""
    with closing(record(layers={1, 2})) as first:
        first.write({10: 0.001})
        eventually(lambda: record(layers={1, 2}).read() == {10: 0.001})
    assert record(layers={1, 3}).read() == {}


@pytest.mark.parametrize("text", ["", '{"10": 0.0', '{"10": -1}', '{"10": 1e300}', "[1]"])
def test_a_damaged_record_gives_no_speed(tmp_path, text):
    record().read()
    (file,) = tmp_path.rglob("speeds-*")
    file.write_text(text)
    assert record().read() == {}
