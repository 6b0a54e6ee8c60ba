"""Loads from Mooncake segments on this host, with a real master and real lenders.

tests/soak/stores/mapped_stories.py has the cases that need a set-up of their own.
"""

import os
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from testkit.servers import MooncakeLender, MooncakeMaster, MooncakePeer
from testkit.stores.faulty import Rank, job
from testkit.stores.tools import FAILED, OK, eventually, get, put, value
from testkit.stores.tools import own_environment as own_environment
from tests.backends.file.test_users import AS_ROOT
from tests.backends.mooncake.test_mooncake import Borrowed, connect
from tests.ut.store.test_borrowed import LOADED, SAVED, forbid_staging, keys_of
from vllm_kvpool.backends import Context
from vllm_kvpool.backends.mooncake import MooncakeBackend, lender, mapped, reader


def place_of(backend, key):
    with backend._client.use() as store:
        return reader._places(store, [key])[0]


def segment_inodes(pid="self"):
    """Of the segments that a process has mapped or open."""
    name = "memfd:kvpool-mooncake-segment"
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    files = [file for file in Path(f"/proc/{pid}/fd").iterdir() if name in os.path.realpath(file)]
    return {int(line.split()[4]) for line in lines if name in line} | {
        file.stat().st_ino for file in files
    }


@contextmanager
def lending(master, kind=MooncakeLender):
    """The pool's only segment, which the master has forgotten by the end."""
    with kind(master, "16MB") as process:
        yield process
    eventually(lambda: master.metric("master_total_capacity_bytes") == 0)


@pytest.fixture(autouse=True)
def patient_readers(monkeypatch):
    """A busy machine must not make a lender seem frozen."""
    monkeypatch.setattr(mapped, "ANSWER_S", 30)


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    flags = {"client_ttl": 3, "default_kv_lease_ttl": 100}
    with MooncakeMaster(tmp_path_factory.mktemp("mooncake"), **flags) as master:
        yield master


@pytest.fixture(scope="module")
def backend(master):
    with closing(connect(master, global_segment_size=0)) as backend:
        yield backend


@pytest.fixture
def ranks(backend):
    """A writer and a reader."""
    ranks = [Rank(Borrowed(backend), seed) for seed in range(2)]
    yield ranks
    for rank in ranks:
        rank.transfers.close()
        rank.store.close()
    backend.clear("")


class TestALivingLender:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def process(master):
        with lending(master) as process:
            yield process

    def test_a_load_needs_no_buffer_and_nothing_of_the_lender(self, ranks, process):
        writer, loader = ranks
        assert writer.run("save", job(SAVED)).failure is None
        assert writer.run("load", job(SAVED)).failure is None  # which maps the segment
        forbid_staging(loader)
        with frozen(process):
            assert loader.run("load", job(LOADED)).failure is None
        assert torch.equal(loader.kv[LOADED], writer.kv[SAVED])

    def test_an_npu_borrows_nothing_and_stages_from_the_mapping(self, master, backend, process):
        os.environ.update(master.env())
        assert not MooncakeBackend(Context(npu=0)).lends_for_reads
        assert put(backend, ["staged"]) == get(backend, ["staged"]) == [OK]
        with frozen(process):
            assert get(backend, ["staged"]) == [OK]

    def test_an_object_that_is_evicted_under_its_loan_is_not_loaded_on_0_3_13(
        self, ranks, backend, monkeypatch
    ):
        writer, loader = ranks
        writer.run("save", job(SAVED))
        keys, scatter = keys_of(writer, SAVED), loader.device.scatter

        def evict_and_scatter(*arguments):
            """By now the headers have been read, and were right."""
            for number in range(40):
                eventually(lambda: put(backend, [f"flood-{number}"], 1 << 20) == [OK])  # noqa: B023
            assert OK not in backend.exists(keys)
            return scatter(*arguments)

        monkeypatch.setattr(loader.device, "scatter", evict_and_scatter)
        forbid_staging(loader)
        result = loader.run("load", job(LOADED))
        assert (result.failure, result.moved_block_ids) == ("store", set())
        assert not loader.kv[LOADED].any()

    def test_a_loan_is_read_only_and_outlasts_its_reader(self, backend):
        assert put(backend, ["kept"]) == [OK]
        place, segments = place_of(backend, "kept"), mapped.MappedSegments()
        segment = segments.find(place.endpoint)
        view = segment.view(place.address, place.size)
        assert segment.view(place.address + segment.size, 1) is segment.view(0, 1) is None
        del segment
        segments.close()
        assert view.readonly and view == value("kept")
        assert segments.find(place.endpoint) is None

    def test_a_lender_that_does_not_answer_is_mapped_once_it_does(
        self, backend, process, monkeypatch
    ):
        monkeypatch.setattr(mapped, "ANSWER_S", 0.05)
        assert put(backend, ["late"]) == [OK]
        endpoint = place_of(backend, "late").endpoint
        with closing(mapped.MappedSegments()) as segments:
            with frozen(process):
                assert segments.find(endpoint) is None
            eventually(lambda: segments.find(endpoint))

    def test_another_user_neither_maps_the_segment_nor_is_offered_it(self, backend):
        assert put(backend, ["private"]) == [OK]
        command = [*AS_ROOT, sys.executable, "-c", AS_ANOTHER_USER]
        done = subprocess.run([*command, place_of(backend, "private").endpoint], timeout=60)
        assert done.returncode == 0


AS_ANOTHER_USER = """
import os, sys
from vllm_kvpool.backends.mooncake import mapped
mapped.ANSWER_S = 30
assert mapped.MappedSegments().find(sys.argv[1])
os.seteuid(1234)
assert mapped.MappedSegments().find(sys.argv[1]) is None
mapped.is_own_user = lambda _: True  # which leaves the lender's check
assert mapped.MappedSegments().find(sys.argv[1]) is None
"""


@contextmanager
def frozen(process):
    process.freeze()
    try:
        yield
    finally:
        process.thaw()


def test_a_lender_killed_under_a_load_spoils_nothing_and_leaves_nothing(master, ranks, monkeypatch):
    writer, loader = ranks
    scatter = loader.device.scatter
    with lending(master) as process:
        writer.run("save", job(SAVED))
        (inode,) = segment_inodes(process.process.pid)

        def kill_and_scatter(*arguments):
            assert inode in segment_inodes()
            process.kill()
            eventually(lambda: not loader.store.backend._reader._mapped._by_endpoint)
            return scatter(*arguments)

        monkeypatch.setattr(loader.device, "scatter", kill_and_scatter)
        assert loader.run("load", job(LOADED)).failure is None
        assert torch.equal(loader.kv[LOADED], writer.kv[SAVED])
        eventually(lambda: inode not in segment_inodes())
        monkeypatch.undo()
        assert loader.run("load", job(LOADED)).failure == "store"


def test_a_segment_that_is_not_offered_is_read_over_tcp(master, backend, ranks):
    writer, loader = ranks
    with lending(master, MooncakePeer):
        writer.run("save", job(SAVED))
        assert put(backend, ["far"]) == [OK] and backend.borrow(["far"], [4096]) == [OK]
        assert loader.run("load", job(LOADED)).failure is None
    assert torch.equal(loader.kv[LOADED], writer.kv[SAVED])


def test_an_engine_lends_its_own_segment_and_leaves_none_of_it_to_a_child_or_after_close(tmp_path):
    before = segment_inodes()
    with MooncakeMaster(tmp_path) as master, closing(connect(master)) as backend:
        assert put(backend, ["own"]) == [OK]
        (loan,) = backend.borrow(["own"], [4096])
        (inode,) = segment_inodes() - before
        # The master still lists the objects of a dead engine that had this one's port.
        stale = place_of(backend, "own")._replace(address=4096)
        with mock.patch.object(reader, "_places", lambda *_: [stale]):
            assert backend.borrow(["own"], [4096]) == [OK] and get(backend, ["own"]) == [FAILED]
        if (child := os.fork()) == 0:
            os._exit(int(inode in segment_inodes()))
        assert os.waitpid(child, 0)[1] == 0
    assert loan.memory == value("own")
    del loan
    eventually(lambda: inode not in segment_inodes())


@pytest.mark.skipif(
    lender.libc.madvise(0, 0, lender._MADV_POPULATE_WRITE) != 0, reason="needs Linux 5.14"
)
def test_a_segment_is_filled_beside_saves_and_keeps_their_bytes(tmp_path, monkeypatch):
    may_fill, fill = threading.Event(), lender.SharedSegment._fill
    monkeypatch.setattr(
        lender.SharedSegment, "_fill", lambda *args: may_fill.wait() and fill(*args)
    )
    with (
        MooncakeMaster(tmp_path) as master,
        closing(connect(master, global_segment_size="17MB")) as backend,
    ):
        assert put(backend, ["early"]) == [OK]
        may_fill.set()
        file = backend._setup.segment._file
        eventually(lambda: os.fstat(file.fileno()).st_blocks * 512 >= 17 << 20)
        (loan,) = backend.borrow(["early"], [4096])
        assert loan.memory == value("early")


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_segment_cannot_shrink_and_is_allocated_where_a_page_could_be_refused(
    is_strict, monkeypatch
):
    monkeypatch.setattr(lender, "_commits_strictly", lambda: is_strict)
    with closing(lender.SharedSegment(16 << 20)) as segment:
        file = segment._file.fileno()
        assert os.fstat(file).st_blocks * 512 == (16 << 20 if is_strict else 0)
        with pytest.raises(PermissionError):
            os.ftruncate(file, 0)
