"""The weight cache is never stale, never misread and never over its bound, and its faults only slow a start."""

import errno
import logging
import os
import random
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

import tokenloom
from tests.checkpoints.files import edit_config, edit_weights, hub
from tests.embeddings.tiny import save_network
from tests.prepared.bits import bits
from tests.tiny import save, tiny_network
from tokenloom.errors import StartupError
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.models import loading
from tokenloom.models.checkpoints.source import remembering
from tokenloom.models.prepared import cache, open_survey, validity
from tokenloom.models.prepared.entry import Layout


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def overwrite_keeping_size_and_time(folder):
    path = folder / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"\0\0\x80\x40" * 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "a weight": lambda folder: edit_weights(folder, lambda weights: weights["model.norm.weight"].mul_(2)),
    "a weight, in place": overwrite_keeping_size_and_time,
    "the config": lambda folder: edit_config(folder, rms_norm_eps=0.1),
    "a file that was not there": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
    "a file that is gone": lambda folder: (folder / "generation_config.json").unlink(),
}


def seen(loaded):
    return bits(loaded), loaded.tokenizer.templates, loaded.sampling_defaults


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_checkpoint_replaces_its_entry(start, model, change):
    before = seen(start(model))
    CHANGES[change](model)
    assert before != seen(start(model)) == seen(start.plainly(model)) == seen(start(model))
    assert (start.loads, len(start.entries())) == (2, 1)


def test_one_relative_name_in_two_places_is_two_models(start, model, tmp_path, monkeypatch):
    other = save(tiny_network(rms_norm_eps=0.1), tmp_path / "elsewhere/model")
    for folder in (model, other, model):
        monkeypatch.chdir(Path(folder).parent)
        assert bits(start("model")) == bits(start.plainly(folder))
    assert start.loads == 2


def test_a_checkpoint_that_changes_while_it_loads_is_not_kept(start, model, monkeypatch):
    load = loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda config: (load(config), CHANGES["a weight"](model))[0])
    start(model)
    assert not start.entries()


def test_a_model_on_the_hub_costs_one_request_and_follows_a_new_commit(start, model, monkeypatch):
    with hub(model, monkeypatch) as asked:
        before = bits(start("owner/model"))
        asked.clear()
        assert (bits(start("owner/model")), start.loads, asked) == (before, 1, ["config.json"])
    with hub(model, monkeypatch, failing=["*"]):
        assert (bits(start("owner/model")), start.loads) == (before, 1)
    CHANGES["a weight"](model)
    with hub(model, monkeypatch, commit="2" * 40):
        assert before != bits(start("owner/model")) == bits(start.plainly(model))


@pytest.fixture
def seeing_repository(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    for name in ("gemma3.gguf", "mmproj-gemma3.gguf"):
        shutil.copy(Path(__file__).parents[1] / "data/mmproj" / name, folder)
    return folder


def test_an_encoder_that_the_hub_once_failed_to_give_is_found_at_the_next_start(start, seeing_repository, monkeypatch):
    with hub(seeing_repository, monkeypatch, failing=["mmproj-gemma3.gguf"]):
        assert start("owner/model").processor is None
    with hub(seeing_repository, monkeypatch):
        assert start("owner/model").processor and start("owner/model").processor
    assert start.loads == 2


def test_a_download_that_failed_at_the_start_is_not_left_to_a_request(start, seeing_repository, monkeypatch):
    download, known = huggingface_hub.hf_hub_download, {}

    def until_full(repository, name, **options):
        if "mmproj" in name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return download(repository, name, **options)

    with hub(seeing_repository, monkeypatch) as asked:
        with remembering(known), monkeypatch.context() as patch:
            patch.setattr("huggingface_hub.hf_hub_download", until_full)
            assert not open_survey(start.config("owner/model")).pictures
        asked.clear()
        with remembering(known):
            assert (start("owner/model").processor, asked) == (None, [])
        assert open_survey(start.config("owner/model")).pictures and start("owner/model").processor


def test_a_program_s_first_picture_asks_the_hub_nothing(start, seeing_repository, monkeypatch):
    settings = {"device": "cpu", "cache_tokens": 512, "weight_cache": True, "weight_cache_dir": str(start.folder)}
    for _ in ("from the checkpoint", "from its entry"):
        with hub(seeing_repository, monkeypatch) as asked, tokenloom.load("owner/model", **settings) as loaded:
            asked.clear()
            assert loaded._loaded.vision.encoder() and asked == []
    assert start.loads == 1


def test_only_settings_that_bear_on_the_weights_get_entries_of_their_own(start, model):
    start(model), start(model, threads=2, max_running=3, cache_tokens=64, speculation=False, device="auto")
    assert start.loads == 1
    others = [{"dtype": "bfloat16"}, {"quantize": "int8"}, {"context_length": 64}, {"kernels": instruction_sets()[-1]}]
    for settings in others:
        assert bits(start(model, **settings)) == bits(start.plainly(model, **settings))
    assert start(model, attention="prefix").model.bidirectional
    assert start(model, kernels="reference").model.kernels.name == "reference"
    assert (start.loads, len(start.entries())) == (7, 6)


def test_another_processor_or_version_does_not_meet_the_entry(start, model, monkeypatch):
    start(model)
    monkeypatch.setattr(validity, "_processor", lambda: ["another"])
    start(model)
    monkeypatch.setattr(validity, "version", lambda name: "0.0")
    monkeypatch.setattr(cache, "_SOFTWARE", validity.software())
    start(model), start(model)
    assert (start.loads, len(start.entries())) == (3, 2)


def test_a_torn_or_damaged_entry_is_rebuilt(start, model, caplog):
    expected, (path,), chance = bits(start(model)), start.entries(), random.Random(0)
    size = path.stat().st_size

    def flipped(data, at):
        return data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at:][1:]

    harms = [lambda data, at=at: flipped(data, at) for at in (0, chance.randrange(size // 2), -500, -30, -20, -1)]
    harms += [lambda data: b"", lambda data: data[: size // 2], lambda data: data[4096:], lambda data: data + data]
    for count, harm in enumerate(harms, 2):
        path.write_bytes(harm(path.read_bytes()))
        caplog.clear()
        assert (bits(start(model)), start.loads) == (expected, count)
        assert f"{path} cannot be used" in caplog.text
    start(model)
    assert start.loads == count


def test_the_least_recently_used_entry_makes_room(start, model, caplog):
    caplog.set_level(logging.INFO)
    start(model, context_length=32)
    (oldest,) = start.entries()
    (start.folder / "mine.weights").write_bytes(b"the user's own")
    bound = {"weight_cache_gb": 2.5 * oldest.stat().st_size / 1e9}
    for length in (33, 32, 34, 32, 34):
        start(model, context_length=length, **bound)
    assert (start.loads, len(start.entries()), caplog.text.count("to make room")) == (3, 3, 1)
    start(model, weight_cache_gb=0.0001)
    assert (len(start.entries()), "more than --weight-cache-gb" in caplog.text) == (3, True)


def fail_midway(monkeypatch, folder):
    pieces = Layout._pieces

    def until_full(layout):
        yield next(pieces(layout))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Layout, "_pieces", until_full)


DISKS = {
    "no space left": fail_midway,
    "nearly full": lambda patch, _: patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=1e9, free=1e8)),
    "file exists": lambda _, folder: folder.write_text("a file, where the folder should be"),
}


@pytest.mark.parametrize("fault", DISKS)
def test_a_disk_that_takes_no_entry_only_slows_the_start(start, model, monkeypatch, caplog, fault):
    DISKS[fault](monkeypatch, start.folder)
    assert bits(start(model)) == bits(start.plainly(model))
    assert (start.loads, start.entries(), len(caplog.records)) == (1, [], 1)
    assert fault in caplog.text


def test_another_users_entry_is_not_read(start, model, monkeypatch, caplog):
    start(model)
    if os.geteuid():
        monkeypatch.setattr("os.geteuid", lambda: 4242)
    else:
        os.chown(*start.entries(), 4242, -1)
    start(model, weight_cache_gb=0)
    assert (start.loads, "belongs to another user" in caplog.text) == (2, True)


WRITER = """
import sys
from tokenloom.config import EngineConfig
from tokenloom.models.prepared.folder import Folder
folder = Folder(EngineConfig(weight_cache_dir=sys.argv[1]))
with folder.writing(folder.entry("other", "0" * 16, "weights"), 10**9):
    print(flush=True)
    input()
"""


def test_another_process_that_writes_counts_against_the_bound_until_it_is_killed(start, model):
    command = [sys.executable, "-c", WRITER, start.folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        start(model, weight_cache_gb=1)
        assert [path.suffix for path in start.entries()] == [".part"]
        writer.kill()
    start(model, weight_cache_gb=1)
    assert [path.suffix for path in start.entries()] == [".weights"]


def test_starts_at_the_same_time_leave_one_whole_entry(start, model):
    expected = bits(start.plainly(model))
    with ThreadPoolExecutor(4) as pool:
        assert [*map(bits, pool.map(start, [model] * 4))] == [expected] * 4
    loads = start.loads
    assert (bits(start(model)), start.loads, len(start.entries())) == (expected, loads, 1)


def test_a_later_start_repeats_the_warnings_of_the_first(start, tmp_path, caplog):
    folder = save_network(tmp_path / "encoder", "bert")
    start(folder), start(folder)
    assert (start.loads, caplog.text.count("has no modules.json")) == (1, 2)


def test_the_first_copy_of_the_weights_is_freed_before_the_entry_is_read(start, model, monkeypatch):
    load, arrays, built, alive = loading.load_model, cache.Entry.arrays, weakref.WeakSet(), []
    monkeypatch.setattr(loading, "load_model", lambda config: (built.add((new := load(config)).model.kernels), new)[1])
    monkeypatch.setattr(cache.Entry, "arrays", lambda *arguments: alive.append(len(built)) or arrays(*arguments))
    start(model)
    assert alive == [0]


def test_a_model_that_no_longer_fits_is_refused_as_ever(start, model, monkeypatch):
    start(model)
    for module in ("tokenloom.models.prepared.cache", "tokenloom.kernels.cpu"):
        monkeypatch.setattr(f"{module}.free_memory", lambda: 1000)
    with pytest.raises(StartupError, match="GB free"):
        start(model)


def test_a_survey_is_kept_until_the_files_change(start, model, monkeypatch):
    config = start.config(model)
    first = open_survey(config)
    with monkeypatch.context() as patch:
        patch.delattr("tokenloom.models.surveying.survey_model")
        assert open_survey(config) == first
    edit_config(model, max_position_embeddings=99)
    assert (first.context, open_survey(config).context) == (1024, 99)


def test_nothing_is_kept_of_the_fallback_or_with_the_cache_off(start, model, tmp_path):
    start(model, weight_cache=False)
    start(save(tiny_network("opt", ffn_dim=50, word_embed_proj_dim=72), tmp_path / "opt"))
    assert not start.folder.exists()
