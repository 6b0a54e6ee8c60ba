"""The key names the files that the engine has loaded, and no others."""

import json
import os
import shutil
import time
from types import SimpleNamespace

import pytest
import torch

from testkit import models
from testkit.hosts.engine_config import engine_config
from vllm_kvpool import config
from vllm_kvpool.ascend_store.engine import fingerprint
from vllm_kvpool.ascend_store.engine.fingerprint import media
from vllm_kvpool.format.fingerprint import checkpoint_digest, weight_files

SETTINGS = config.parse({})
TICK_S = 0.02  # a file's times come from a clock that can be 10 ms behind
TRAINING_FILES = [
    "training_args.bin",
    "optimizer.pt",
    "optimizer.bin",
    "scheduler.pt",
    "scaler.pt",
    "rng_state.pth",
    "rng_state_3.pth",
    "optim_world_size_8_rank_0.pt",
    "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt",
    "pytorch_model_fsdp.bin",
]


def copy(folder, kind="gqa", seed=0):
    return shutil.copytree(models.model(kind, seed), folder)


def start(folder, **arguments):
    """The config of an engine that has just started."""
    engine = engine_config(folder, **arguments)
    time.sleep(TICK_S)
    return engine


def weights(engine, rank=0):
    return fingerprint.fingerprint_parts(engine, SETTINGS, rank)["weights"]


@pytest.fixture(scope="module")
def ordinary():
    return weights(engine_config(models.model("gqa")))


def test_training_files_play_no_part_but_in_the_older_digest(tmp_path, ordinary):
    folder = copy(tmp_path / "checkpoint")
    assert fingerprint.older_parts(start(folder), SETTINGS) == {}
    for name in TRAINING_FILES:
        torch.save(name, folder / name)
    engine = start(folder)
    assert weights(engine) == ordinary
    released = checkpoint_digest(weight_files(folder))
    assert fingerprint.older_parts(engine, SETTINGS) == {"weights": released}
    assert released != ordinary


def test_a_drafts_training_files_play_no_part_but_in_the_older_digest(tmp_path, ordinary):
    torch.save(0, (folder := copy(tmp_path / "draft")) / "optimizer.pt")
    draft = start(folder).model_config
    engine = start(models.model("gqa", 1))
    engine.speculative_config = SimpleNamespace(
        draft_model_config=draft, method="draft_model", use_eagle=lambda: False
    )
    part = fingerprint.fingerprint_parts(engine, SETTINGS)["draft"]
    released = part.replace(ordinary, checkpoint_digest(weight_files(folder)))
    assert fingerprint.older_parts(engine, SETTINGS) == {"draft": released} != {"draft": part}


def test_a_file_that_a_model_may_read_counts(tmp_path, ordinary):
    torch.save(0, (folder := copy(tmp_path / "checkpoint")) / "projector.pt")
    assert weights(start(folder)) != ordinary


def test_a_loader_that_takes_the_pickles_is_known_by_them(tmp_path, ordinary):
    torch.save(0, (folder := copy(tmp_path / "checkpoint")) / "pytorch_model.bin")
    engine = start(folder, load_format="npcache")
    assert weights(engine) == checkpoint_digest([folder / "pytorch_model.bin"])
    assert fingerprint.older_parts(engine, SETTINGS) == {}


def test_an_engine_with_a_setting_that_the_release_ignored_has_no_older_parts(
    tmp_path, monkeypatch
):
    torch.save(0, (folder := copy(tmp_path / "checkpoint")) / "optimizer.pt")
    monkeypatch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
    assert fingerprint.older_parts(start(folder), SETTINGS) == {}


def overwrite_and_keep_the_mtime(root):
    path = root / "a/v1/model.safetensors"
    before = path.stat()
    path.write_bytes((root / "a/v2/model.safetensors").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def move_a_file_into_place(root):
    (root / "a/v2/model.safetensors").replace(root / "a/v1/model.safetensors")


def move_the_link(root):
    (root / "latest").unlink()
    (root / "latest").symlink_to("a/v2")


def move_a_link_behind_the_link(root):
    (root / "a/stable").unlink()
    (root / "a/stable").symlink_to(root / "a/v2")


def swap_the_folder(root):
    (root / "a/v1").rename(root / "a/v0")
    (root / "a/v2").rename(root / "a/v1")


@pytest.fixture
def root(tmp_path):
    """`latest` leads to the checkpoint a/v1 by way of a second link. a/v2 is another one."""
    torch.save(0, copy(tmp_path / "a/v1") / "optimizer.pt")
    torch.save(0, copy(tmp_path / "a/v2", seed=1) / "optimizer.pt")
    (tmp_path / "a/stable").symlink_to("../a/v1")
    (tmp_path / "latest").symlink_to("a/stable")
    return tmp_path


@pytest.mark.parametrize(
    "change",
    [
        overwrite_and_keep_the_mtime,
        move_a_file_into_place,
        move_the_link,
        move_a_link_behind_the_link,
        swap_the_folder,
    ],
)
def test_weights_that_change_during_start_up_are_shared_with_nobody(root, change):
    engine = start(root / "latest")
    change(root)
    restarted = weights(start(root / "latest"))
    assert restarted == weights(engine_config(models.model("gqa", 1)))
    assert len({weights(engine), weights(engine), restarted}) == 3
    assert fingerprint.older_parts(engine, SETTINGS) == {}


def test_a_quantization_recipe_that_changes_during_start_up_is_shared_with_nobody(root):
    engine = start(root / "latest")
    (root / "latest/quant_model_description.json").write_text("{}")
    assert weights(engine).startswith("unknown")


def test_other_files_may_come_and_go_during_start_up(root, ordinary):
    engine = start(root / "latest")
    for folder in (root, root / "a", root / "a/v1"):
        (folder / "engine.log").touch()
    torch.save(1, root / "a/v1/optimizer.pt")
    shutil.rmtree(root / "a/v2")
    assert weights(engine) == ordinary


def test_an_engine_may_download_its_weights_but_not_follow_a_new_revision(tmp_path, ordinary):
    repository = tmp_path / "models--owner--model"

    def fetch_config(commit):
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        shutil.copy(models.model("gqa") / "config.json", snapshot)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return snapshot

    snapshot = fetch_config("1" * 40)
    engine = start(models.model("gqa"), download_dir=str(tmp_path))
    engine.model_config.model = "owner/model"
    shutil.copy(models.model("gqa") / "model.safetensors", snapshot)
    assert weights(engine) == ordinary
    shutil.copy(models.model("gqa", 1) / "model.safetensors", fetch_config("2" * 40))
    assert weights(engine).startswith("unknown")


def test_a_later_rank_that_cannot_read_its_weights_runs_and_shares_with_nobody(tmp_path):
    engine = start(folder := copy(tmp_path / "checkpoint"))
    (folder / "model.safetensors").unlink()
    assert weights(engine, rank=1) != weights(engine, rank=1)


def test_preprocessing_is_known_by_the_content_of_its_files(tmp_path):
    folder = copy(tmp_path / "vision", "vision")
    (path,) = folder.glob("*processor_config.json")
    settings = json.loads(path.read_text())
    path.write_text(json.dumps(dict(reversed(settings.items()))))
    engine = start(folder)
    original = media.preprocessing_digest(engine)
    assert original == media.preprocessing_digest(engine_config(models.model("vision")))

    (folder / "preprocessor_config.json").write_text('{"image_mean": [0, 0, 0]}')
    edited = media.preprocessing_digest(start(folder))
    edited_during_start_up = media.preprocessing_digest(engine)
    assert len({original, edited, edited_during_start_up}) == 3


def test_times_from_a_clock_that_is_ahead_are_no_change(tmp_path, ordinary, monkeypatch):
    engine = start(copy(tmp_path / "checkpoint"))
    hour_ago_ns = time.time_ns() - 3600 * 10**9
    engine.instance_id = str(hour_ago_ns - 60 * 10**9)
    monkeypatch.setattr(time, "time_ns", lambda: hour_ago_ns)
    assert weights(engine) == ordinary


@pytest.mark.parametrize("case", ["hub", "no folder", "namespace"])
def test_a_later_rank_with_no_copy_of_its_own_goes_by_the_first(tmp_path, case):
    engine = start(folder := copy(tmp_path / "checkpoint"), download_dir=str(tmp_path))
    (folder / "model.safetensors").unlink()
    if case == "hub":  # on another node, vLLM's worker fetches the weights without config.json
        engine.model_config.model = "owner/model"
    elif case == "no folder":
        shutil.rmtree(folder)
    settings = config.parse({"namespace": "v1"} if case == "namespace" else {})
    assert fingerprint.fingerprint_parts(engine, settings, rank=1) == {"settings": ""}


def test_a_checkpoints_code_counts_only_where_it_computes_the_model(tmp_path):
    folder = copy(tmp_path / "checkpoint")

    def code_part(text, runs_transformers, auto_map):
        (folder / "modeling_own.py").write_text(text)
        engine = start(folder, trust_remote_code=True)
        if runs_transformers:  # vLLM would take 10 s to inspect that backend
            engine.model_config.using_transformers_backend = lambda: True
        engine.model_config.hf_config.auto_map = auto_map
        return fingerprint.fingerprint_parts(engine, SETTINGS).get("code")

    own = {"AutoModel": "modeling_own.Model"}
    first, edited, again = (code_part(text, True, own) for text in ("1", "2", "1"))
    assert first == again != edited
    assert code_part("1", False, own) is None
    assert code_part("1", True, {"AutoConfig": "modeling_own.Config"}) is None


def test_a_namespace_stands_for_code_that_cannot_be_found(tmp_path):
    engine = start(models.model("gqa"), trust_remote_code=True, download_dir=str(tmp_path))
    model = engine.model_config
    model.model, model.hf_config.auto_map = "owner/model", {"AutoModel": "modeling_own.Model"}
    model.using_transformers_backend = lambda: True
    parts = fingerprint.fingerprint_parts(engine, config.parse({"namespace": "v1"}))
    assert parts["code"] == "named by the namespace"
