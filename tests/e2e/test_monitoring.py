"""What an operator and a cache-aware router see of the pool."""

import msgspec
import zmq

from testkit.rig import eventually, prompt
from vllm_kvpool.cli.engines.servers import free_port


def test_stored_blocks_are_announced_under_the_hashes_that_vllm_gives_them(rig, gqa):
    port = free_port()
    # vLLM connects to an address with no wildcard, so the subscriber is the one that binds.
    config = {"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{port}"}
    subscriber = rig.enter_context(rig.enter_context(zmq.Context()).socket(zmq.SUB))
    subscriber.bind(config["endpoint"])
    subscriber.subscribe(b"")
    flags = ("--enable-prefix-caching", "--tensor-parallel-size=2")
    events_flag = f"--kv-events-config={msgspec.json.encode(config).decode()}"
    engine = rig.engine(gqa, rig.pool(), *flags, events_flag)
    events = []

    def receive():
        while subscriber.poll(50):
            events.extend(msgspec.msgpack.decode(subscriber.recv_multipart()[-1])[1])
        return events

    def stored(pooled):
        found = [e for e in receive() if e["type"] == "BlockStored"]
        return [e for e in found if (e["medium"] != "GPU") == pooled]

    eventually(lambda: engine.hit(prompt(129)) == 0 and receive(), "the subscription stands")
    eventually(lambda: receive() and events[-1]["medium"] != "GPU", "all is announced")
    events.clear()
    tokens = prompt(3 * engine.block + 1)
    engine.hit(tokens, cache_salt="a tenant")
    eventually(lambda: flat(stored(True), "token_ids") == tokens[:-1], "each block is announced")
    assert stored(True) == [event | {"medium": "STORAGE"} for event in stored(False)]


def flat(events, field):
    return [item for event in events for item in event[field]]
