"""A head for multi-token prediction drafts what llama-server drafts from the same file."""

import re
import shutil
import time

import pytest
import torch

from tests.llama_cpp import peer
from tests.llama_cpp.models import MODELS
from tests.llama_cpp.test_models import SETTINGS, TOKENS, error, write_files
from tests.models.steps import drafts_after, model_of

DRAFTED, ANSWER = 3, 12
# Before each draft, its log says how many tokens one could have. Then come the best three of each drafted position,
# with their probabilities among the best ten.
STEP = re.compile(r"max possible draft: (\d+)")
CANDIDATE = re.compile(r"draft candidate +\d, pos +\d+: +(\d+) \( *([\d.]+)\)")


def their_drafts(path):
    """Each whole draft: the tokens of the answer before it, and [DRAFTED, 3] candidates with their probabilities."""
    log = path.with_suffix(".log")
    flags = f"--spec-type draft-mtp --spec-draft-n-max {DRAFTED} --spec-draft-p-min 0 --no-spec-draft-backend-sampling"
    with peer.llama_server(path, *flags.split(), "-ctkd", "f32", "-ctvd", "f32", "-v", "--log-file", str(log)) as post:
        options = {"temperature": 0, "ignore_eos": True, "return_tokens": True, "logit_bias": [["a", 3]]}
        answer = post("/completion", prompt=TOKENS, n_predict=ANSWER, **options)
        for _ in range(100):  # a thread of its own writes the log
            if len(CANDIDATE.findall(text := log.read_text(errors="replace"))) >= 3 * answer["timings"]["draft_n"]:
                break
            time.sleep(0.1)
    parts = STEP.split(text)
    for room, lines in zip(parts[1::2], parts[2::2], strict=True):
        if len(found := CANDIDATE.findall(lines)) == 3 * DRAFTED:
            tokens, shares = torch.tensor([[*map(float, each)] for each in found]).view(DRAFTED, 3, 2).unbind(-1)
            yield answer["tokens"][: ANSWER - 1 - int(room)], tokens.long(), shares


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "glm4_moe_lite"])
def test_each_drafted_token_is_llama_servers_with_its_probability(name, in_converters_process, tmp_path):
    files = write_files(MODELS[name], tmp_path, in_converters_process, head=True)
    # GLM's head has copies of the token table and of the matrix for logits. llama.cpp reads those, and we read the
    # model's own, which its quantizer rounds more finely.
    path = files.gguf if name.startswith("glm") else files.quantized
    from_folder, from_file, model = (
        model_of(each, dtype="float32", **SETTINGS) for each in (files.folder, files.gguf, path)
    )
    assert error(drafts_after(from_file, TOKENS, [], 1), drafts_after(from_folder, TOKENS, [], 1)) < 1e-3
    (apart := tmp_path / "apart").mkdir()
    files.convert(apart / "m-BF16.gguf"), files.convert(apart / "mtp-m-BF16.gguf", True, True)
    from_two = model_of(apart / "m-BF16.gguf", dtype="float32", **SETTINGS)
    assert drafts_after(from_two, TOKENS, [], 2).equal(drafts_after(from_file, TOKENS, [], 2))
    # llama.cpp rounds a quantized matrix's inputs, so it is given the same values in float32.
    drafts = list(their_drafts(peer.quantize(path, "F32")))
    assert len(drafts) > 2
    for answer, tokens, expected in drafts:
        best = drafts_after(model, TOKENS + answer, [], DRAFTED).topk(10)
        assert best.indices[:, 0].tolist() == tokens[:, 0].tolist()
        torch.testing.assert_close(best.values.softmax(-1)[:, :3], expected, atol=1.5e-3, rtol=0)
    shutil.rmtree(tmp_path)
