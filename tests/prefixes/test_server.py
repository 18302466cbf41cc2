"""Prefixes outlast a swap of models, a shutdown, and a process that is killed while it writes."""

import shutil

from tests.server.serving import serving
from tests.server.test_process import process
from tests.server.watching import content, generate, metrics, until

ASKED = {"max_length": 4, "eos": [], "logprobs": True}
# While the file in HOLD exists, the writer stops in the middle of any file but its first. It is slow in any case.
STALLING = """
import os, sys, time
from tokenloom.cli import main
from tokenloom.engine.cache.disk.runs import RunFiles

def write(self, keys, places, check, rest, write=RunFiles.write, written=[]):
    def stall():
        time.sleep(1.5 * bool(written))
        while written and os.path.exists(os.environ["HOLD"]):
            time.sleep(0.01)
    written.append(write(self, keys, places, stall, rest))
    return written[-1]

RunFiles.write = write
sys.exit(main())
"""


def cached(answer):
    return answer["usage"]["cached_tokens"]


def test_a_prompt_outlasts_a_swap_of_models_and_serves_no_other_model(tiny_llama, tmp_path):
    names = [tiny_llama, str(shutil.copytree(tiny_llama, tmp_path / "other"))]
    with serving(names, {"max_loaded_models": 1}, threads=1, prefix_cache_dir=str(tmp_path / "cache")) as server:
        answers = [generate(server, model=name, prompt="abc" * 100, **ASKED) for name in names * 2]
        assert list(map(cached, answers)) == [0, 0, 288, 288]
        assert content(answers[2]) == content(answers[0])
        assert server.client.get("/info", params={"model": names[1]}).json()["prefix_cache_on_disk"]


def test_a_kill_loses_only_the_file_under_way_and_a_signal_loses_nothing(tiny_llama, tmp_path):
    folder, prompts = tmp_path / "cache", ["abc" * 100, "xyz" * 100]
    flags = "serve", tiny_llama, "--device", "cpu", "--cache-tokens", "4096", "--prefix-cache-dir", str(folder)
    with process(tmp_path, STALLING, *flags) as server:
        computed = [content(generate(server, prompt=prompt, **ASKED)) for prompt in prompts]
        until(lambda: [*folder.glob("*/*.blocks")] and [*folder.glob("*/*.part")])
    with process(tmp_path, STALLING, *flags) as server:
        server.hold.unlink()
        until(lambda: not [*folder.glob("*/*.part")])
        answers = [generate(server, prompt=prompt, **ASKED) for prompt in [*prompts, "ijk" * 100]]
        assert (list(map(content, answers[:2])), list(map(cached, answers))) == (computed, [288, 0, 0])
        assert metrics(server)["prefix_cache_disk_hits_total"] == 288
        server.child.terminate()
        assert server.child.wait(60) == 0
    assert [path.suffix for path in folder.glob("*/*.*")] == [".blocks"] * 3
