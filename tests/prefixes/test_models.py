"""With --prefix-cache-dir a prompt comes back with the same bits, or else is computed. Nothing else ever happens."""

import errno
import os
import random
import shutil
import stat
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.engine.traffic import SCORED, bits
from tests.families import TINY
from tests.heads import save_with_head
from tests.prepared.test_cache import overwrite_keeping_size_and_time
from tests.tiny import generate, save, tiny_network
from tokenloom.config import EngineConfig
from tokenloom.engine.cache.disk.runs import RunFiles
from tokenloom.errors import StartupError
from tokenloom.models.checkpoints import fingerprint
from tokenloom.models.loading import load_model
from tokenloom.runtime.runtime import Runtime

PROMPT = random.Random(0).choices(range(256), k=300)


@pytest.fixture
def ask(tmp_path):
    """Starts a model, asks it once and closes it. Gives the answer's bits, and how many tokens were cached."""

    def run(model, prompt=PROMPT, loaded=None, fields=None, **settings):
        usual = {"device": "cpu", "threads": 1, "cache_tokens": 1024, "prefix_cache_dir": str(run.folder)}
        with closing(Runtime(EngineConfig(model=str(model), **usual | settings), loaded)) as runtime:
            request = SCORED | {"prompt": prompt, "max_length": 24, "eos": []} | (fields or {})
            (run.answer,) = generate(runtime, [request])
        return bits([run.answer]), run.answer.finish.usage.cached_tokens

    run.folder = tmp_path / "cache"
    run.files = lambda: sorted(path for path in run.folder.glob("prefixes/*") if path.name != "lock")
    return run


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    family, options = TINY["qwen3_5"]
    return save(tiny_network(family, **options), tmp_path_factory.mktemp("hybrid"))


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        *((case, {"dtype": "bfloat16"}) for case in ("llama", "gemma3", "mistral", "qwen3_5", "deepseek_v3", "lfm2")),
        ("nemotron_h", {"weight_cache": True, "kv_dtype": "int8"}),
    ],
    ids=str,
)
def test_a_prompt_and_its_next_turn_come_back_after_a_restart_with_the_same_bits(ask, tmp_path, case, settings):
    family, options = TINY[case]
    model = save(tiny_network(family, **options), tmp_path / "model")
    settings = settings | {"weight_cache_dir": str(tmp_path / "weights")}
    computed, cached = ask(model, **settings)
    turn = [*PROMPT, *ask.answer.token_ids, 1, 2, 3]
    again, found = ask(model, step_tokens=7, threads=2, **settings)
    assert (again, cached) == (computed, 0) and found >= 272
    assert ask(model, turn, **settings) == (ask(model, turn, prefix_cache_dir=None, **settings)[0], 320)


@pytest.mark.parametrize("case", ["qwen3_5", "glm4_moe"])
def test_a_prediction_heads_keys_come_back_too_and_are_never_taken_from_a_start_without_it(ask, tmp_path, case):
    save_with_head(case, model := tmp_path / "model")
    plain, first, second = ask(model, speculation=False), ask(model), ask(model)
    assert first == plain == (second[0], 0) and second[1] >= 272


def test_the_reference_s_layout_comes_back_too(ask, hybrid):
    ask(hybrid, kernels="reference")
    computed = ask.answer
    assert ask(hybrid, kernels="reference")[1] >= 272
    assert [each.logprob for each in ask.answer.scores] == pytest.approx([s.logprob for s in computed.scores], abs=1e-4)


def test_tenants_and_salts_stay_apart(ask, tiny_llama):
    scopes = [{"tenant": "a"}, {"tenant": "b"}, {}, {"tenant": "a", "cache_salt": "s"}]
    assert [ask(tiny_llama, fields=scope)[1] for scope in scopes * 2] == [0] * 4 + [288] * 4


@pytest.mark.parametrize("setting", [{"kv_dtype": "int8"}, {"quantize": "int8"}, {"kernels": "reference"}], ids=str)
def test_settings_that_change_the_bits_share_a_folder_and_nothing_in_it(ask, tiny_llama, setting):
    assert [ask(tiny_llama, **each)[1] for each in ({}, setting) * 2] == [0, 0, 288, 288]


def test_a_change_to_the_weights_that_their_fingerprint_passes_over_is_another_model(
    ask, tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.setattr(fingerprint, "digest", lambda paths: "the same")
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    assert [ask(model)[1], ask(model)[1]] == [0, 288]
    overwrite_keeping_size_and_time(model)
    assert ask(model)[1] == 0


def test_another_version_finds_nothing(ask, tiny_llama, monkeypatch):
    ask(tiny_llama)
    monkeypatch.setattr("tokenloom.runtime.prefixes._SOFTWARE", "another")
    assert ask(tiny_llama)[1] == 0


def test_a_damaged_file_costs_only_time_and_is_written_anew(ask, hybrid, caplog):
    loaded = load_model(EngineConfig(model=hybrid, device="cpu", threads=1))
    expected, _ = ask(hybrid, loaded=loaded)

    def flipped(data, at):
        return data[:at] + bytes([data[at] ^ 16]) + data[at:][1:]

    harms = [lambda data, at=at: flipped(data, at) for at in (999, -60, -1)]
    harms += [lambda data: b"", lambda data: data + data]
    harms += [lambda data: b"\xff" * 512 + data[512:]]  # not a number
    for harm, pool in ((harm, pool) for harm in harms for pool in (".blocks", ".states")):
        for path in (path for path in ask.files() if path.suffix == pool):
            path.write_bytes(harm(path.read_bytes()))
        caplog.clear()
        assert ask(hybrid, loaded=loaded) == (expected, 0)
        assert "cannot be used" in caplog.text
        again, cached = ask(hybrid, loaded=loaded)
        assert again == expected and cached >= 272


def test_one_tenant_s_file_under_the_name_of_another_s_is_not_read(ask, tiny_llama):
    ask(tiny_llama, fields={"tenant": "a", "max_length": 1})
    (theirs,) = ask.files()
    expected = ask(tiny_llama, PROMPT[::-1], fields={"max_length": 1})
    (ours,) = set(ask.files()) - {theirs}
    shutil.copy(theirs, ours)
    assert ask(tiny_llama, PROMPT[::-1], fields={"max_length": 1}) == expected


def fill_midway(monkeypatch):
    def pieces(*given):
        yield next(whole(*given))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    whole = RunFiles._pieces
    monkeypatch.setattr(RunFiles, "_pieces", pieces)


def nearly_fill(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=1e9, free=1e8))


@pytest.mark.parametrize("fill", [fill_midway, nearly_fill])
def test_a_full_disk_costs_one_warning_and_leaves_nothing(ask, tiny_llama, caplog, fill):
    with pytest.MonkeyPatch.context() as patch:
        fill(patch)
        expected, _ = ask(tiny_llama)
    assert (ask.files(), caplog.text.count("Cannot keep prefixes")) == ([], 1)
    assert [ask(tiny_llama), ask(tiny_llama)] == [(expected, 0), (expected, 288)]


def test_only_its_owner_can_open_anything_and_a_lowered_bound_spares_other_files(ask, tiny_llama):
    (inner := ask.folder / "prefixes").mkdir(0o755, parents=True)
    (own := inner / "notes.txt").touch(0o600)
    ask(tiny_llama)
    assert {stat.S_IMODE(path.stat().st_mode) for path in ask.folder.rglob("*")} == {0o600, 0o700}
    ask(tiny_llama, prefix_cache_gb=0)
    assert ask.files() == [own]


def test_a_folder_that_cannot_be_private_or_a_flag_without_effect_stops_the_start(ask, tiny_llama, tmp_path):
    with pytest.raises(StartupError, match="--no-prefix-cache"):
        ask(tiny_llama, prefix_cache=False)
    ask.folder.write_text("a file")
    with pytest.raises(StartupError, match=r"--prefix-cache-dir: cannot use .*cache: file exists"):
        ask(tiny_llama)
    ask.folder.unlink()
    ask.folder.mkdir()
    (ask.folder / "prefixes").symlink_to(tmp_path)
    with pytest.raises(StartupError, match="it is a link"):
        ask(tiny_llama)
