import os
from pathlib import Path

import pytest

from vllm_kvpool.backends import ConfigError
from vllm_kvpool.backends.mooncake.startup.offload import OffloadFolder


def test_each_live_rank_has_a_private_folder_and_a_successor_finds_its_files(tmp_path):
    (tmp_path / "rank_0").mkdir(0o755)
    first, second, other = (OffloadFolder(str(tmp_path), rank) for rank in (0, 0, 1))
    paths = [folder.path for folder in (first, second, other)]
    assert [Path(path).name for path in paths] == ["rank_0", "rank_0_1", "rank_1"]
    assert {os.stat(path).st_mode & 0o777 for path in paths} == {0o700}

    second.close()
    successor = OffloadFolder(str(tmp_path), 0)

    assert successor.path == second.path
    for folder in (first, other, successor):
        folder.close()


def test_a_path_that_cannot_hold_a_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="ssd_offload_path"):
        OffloadFolder(str(tmp_path / "file"), 0)
