"""What the unit tests take for granted of each release's vLLM."""

from testkit.hosts.selected import NEWEST, each_release, vllm_source


@each_release
def test_each_host_notes_when_an_engine_starts(release):
    assert 'self.instance_id = f"{time.time_ns()}"' in vllm_source(release, "config/vllm.py")


def test_the_newest_host_can_take_an_adapter_as_tensors():
    assert "    _lora_tensors: dict" in vllm_source(NEWEST, "lora/request.py")
