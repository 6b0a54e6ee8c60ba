"""The real sockets, and a real folder behind them."""

import threading
import time
from unittest import mock

import msgspec
import pytest
import zmq
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from testkit.npu.driven import wait_until
from testkit.stores.faulty import BLOCK, PREFIX, Faulty, Gate, Rank, job
from testkit.stores.lookups import look_up as find
from vllm_kvpool.ascend_store.messages import Answer, GroupQuery, Query
from vllm_kvpool.ascend_store.rpc import LookupClient, LookupServer
from vllm_kvpool.backends import Outcome
from vllm_kvpool.format.keys import KeySpace

HASHES = job([0] * 8).groups[0].hashes


def group(hashes=HASHES, needs_every_block=True):
    return GroupQuery(0, [(0, 2)], BLOCK, list(range(len(hashes))), hashes, needs_every_block)


QUERY = Query(7, KeySpace("f"), None, [group()])


@pytest.fixture
def rank(tmp_path):
    rank = Rank(Faulty(tmp_path))
    rank.run("save", job([1, 2, 3, 4, 5, 6]))
    return rank


@pytest.fixture
def link(rank):
    client = LookupClient()
    assert not client.send(QUERY)

    def answer(query):
        found = find(rank.store, PREFIX, query.groups)
        return Answer(query.id, found.present, time.monotonic(), found.failure)

    server = LookupServer(client.address, answer)
    assert client._queries.poll(30_000, flags=zmq.POLLOUT)
    yield client
    server.close()
    client.close()


def ask(client, query):
    assert client.send(query)
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        for answer in client.receive():
            if answer.id == query.id:
                return answer.failure or answer.present
        time.sleep(0.001)
    raise TimeoutError


def test_a_block_is_present_only_with_all_of_its_shards(link, tmp_path):
    next(tmp_path.rglob(f"*:1:{HASHES[3].hex()}*")).unlink()
    assert ask(link, QUERY) == [bytes([1, 1, 1, 0, 1, 1, 0, 0])]


def test_a_long_miss_asks_the_store_about_few_keys(rank):
    rank.store.backend.calls.clear()
    hashes = job([0] * 5000, salt=b"new").groups[0].hashes
    assert not any(find(rank.store, PREFIX, [group(hashes)]).present[0])
    assert len(rank.store.backend.keys("exists")) == 64


def test_a_sick_store_is_told_from_a_miss(link, rank):
    rank.store.backend.before["exists"] = lambda keys: [Outcome.FAILED] * len(keys)
    assert ask(link, QUERY) == "store"


def test_the_lookup_that_opens_the_breaker_blames_the_store(rank):
    rank.store.backend.before["exists"] = lambda keys: [Outcome.FAILED] * len(keys)
    causes = []
    while rank.store.admits("exists"):
        causes.append(find(rank.store, PREFIX, QUERY.groups).failure)
    assert set(causes) == {"store"}
    assert find(rank.store, PREFIX, QUERY.groups).failure == "breaker"


def test_a_hung_lookup_holds_up_no_other(link, rank):
    gate = Gate()
    rank.store.backend.before["exists"] = lambda keys: gate() if len(keys) == 2 else None
    assert link.send(Query(1, KeySpace("f"), None, [group(HASHES[:1])]))
    assert ask(link, QUERY) == [bytes([1] * 6 + [0] * 2)]
    gate.set()


def test_closing_ends_the_servers_threads_and_frees_its_sockets():
    client = LookupClient()
    server = LookupServer(client.address, None)
    server.close()
    wait_until(lambda: server._queries.context.closed)
    client.close()


values = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 99) | st.binary(max_size=33) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=6),
)
good = msgspec.msgpack.encode(Query(1, KeySpace("f"), None, [group(HASHES[:1])]))
edits = st.builds(
    lambda at, noise: good[:at] + noise + good[at + len(noise) :],
    st.integers(0, len(good)),
    st.binary(min_size=1, max_size=1),
)
messages = st.binary() | values.map(msgspec.msgpack.encode) | edits


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(messages)
def test_the_worker_answers_rightly_after_any_message(link, message):
    link._queries.send(message)
    assert ask(link, msgspec.structs.replace(QUERY, id=10**9)) == [bytes([1] * 6 + [0] * 2)]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(messages, max_size=5))
def test_the_scheduler_side_reads_past_any_message(noise):
    client = LookupClient()
    with client._answers.context.socket(zmq.PUSH) as worker:
        worker.connect(f"{client.address}-answers")
        for message in [*noise, msgspec.msgpack.encode(Answer(10**9, [b"\1"], 0.0))]:
            worker.send(message)
        answers = []
        while Answer(10**9, [b"\1"], 0.0) not in answers:
            assert client._answers.poll(30_000)
            answers += client.receive()
    client.close()


def test_a_server_that_is_closed_twice_ends_its_context_once():
    """Two threads in `term` at once abort the process."""
    server = LookupServer("ipc://@kvpool-test-closed-twice", lambda query: None)
    with mock.patch.object(threading.Thread, "start", autospec=True) as start:
        server.close()
        server.close()
    assert start.call_count == 1
    (ending,) = start.call_args.args
    ending.run()
