"""Identities in real stores: a proof that two engines share no tier, whatever their paths say."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest import mock

import pytest

from testkit.servers import Arena, MooncakeMaster
from vllm_kvpool.backends import Context
from vllm_kvpool.memory.device import Device
from vllm_kvpool.metrics import Recorder
from vllm_kvpool.transfer import open_transfers
from vllm_kvpool.transfer.guarded import GuardedStore
from vllm_kvpool.transfer.identity import evidence, reader
from vllm_kvpool.transfer.tiers import open_backend


@pytest.fixture
def engine(monkeypatch):
    """Opens stores as a worker does, and reads their identities."""
    monkeypatch.setattr(evidence, "SLACK_S", 0.0)
    monkeypatch.setattr(reader, "FRESH_S", 0.0)
    monkeypatch.setattr(reader, "PATIENCE_S", 60.0)
    with ExitStack() as stack, mock.patch.dict(os.environ):

        def start(*names, **options):
            store = stack.enter_context(
                closing(GuardedStore(open_backend(names, Context(options))))
            )
            opened = open_transfers(
                store, [], Device(), Recorder(), labels=("", ""), staging_bytes=1 << 20
            )
            stack.callback(opened.close)
            identity = stack.enter_context(closing(reader.PoolIdentity(store, Device())))
            assert read(identity)
            return identity

        yield start


def read(identity):
    return identity.inquire(True, None)()[0]


def differ(prefiller, decoder):
    time.sleep(0.005)  # a claim counts in milliseconds
    suspicion = evidence.Suspicion(read(prefiller).claim(), time.monotonic())
    return decoder.inquire(False, suspicion)()[1]


def test_two_paths_to_one_folder_are_one_pool_and_a_copy_proves_nothing(engine, tmp_path):
    first = engine("file", fs_storage_path=tmp_path / "a")
    (tmp_path / "link").symlink_to("a")
    assert not differ(first, engine("file", fs_storage_path=tmp_path / "link"))
    assert differ(first, engine("file", fs_storage_path=tmp_path / "b"))
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    assert not differ(first, engine("file", fs_storage_path=tmp_path / "copy"))


def test_one_shared_tier_is_enough(engine, tmp_path):
    with Arena() as here, Arena() as there:
        prefiller = engine("memory", "file", fs_storage_path=tmp_path / "a", **own(here))
        for arena, folder, expected in (
            (there, "a", False),
            (here, "b", False),
            (there, "b", True),
        ):
            decoder = engine("memory", "file", fs_storage_path=tmp_path / folder, **own(arena))
            assert differ(prefiller, decoder) is expected
        assert not differ(prefiller, engine("file", fs_storage_path=tmp_path / "a"))


def own(arena):
    return {name: value for name, value in arena.options.items() if name != "backend"}


def test_engines_that_start_together_agree_on_one_identity(engine, tmp_path):
    with ThreadPoolExecutor(6) as threads:
        engines = list(threads.map(lambda _: engine("file", fs_storage_path=tmp_path), range(6)))
    assert len({read(each).stores for each in engines}) == 1


@pytest.fixture
def master(tmp_path):
    with MooncakeMaster(tmp_path) as master:
        yield master


def test_a_mooncake_master_that_restarts_is_still_the_same_pool(master, engine, tmp_path):
    os.environ.update(master.env(global_segment_size="16MB", local_buffer_size="16MB"))
    decoder, prefiller = engine("mooncake"), engine("mooncake")
    assert not differ(prefiller, decoder)
    assert differ(engine("file", fs_storage_path=tmp_path / "pool"), decoder)
    before = read(prefiller)
    master.restart()
    deadline = time.monotonic() + 60
    while read(decoder).stores == before.stores:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    stale = evidence.Suspicion(before.claim(), time.monotonic())
    assert decoder.inquire(False, stale)() == (None, False)
    assert not differ(prefiller, decoder)
