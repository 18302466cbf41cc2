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
# Its log has the best three of each drafted position, with their probabilities among the best ten.
CANDIDATE = re.compile(r"draft candidate +\d, pos +\d+: +(\d+) \( *([\d.]+)\)")


def their_drafts(path):
    """Its answer, and [drafts, DRAFTED, 3] candidates with their probabilities."""
    log = path.with_suffix(".log")
    flags = f"--spec-type draft-mtp --spec-draft-n-max {DRAFTED} --spec-draft-p-min 0 --no-spec-draft-backend-sampling"
    with peer.llama_server(path, *flags.split(), "-ctkd", "f32", "-ctvd", "f32", "-v", "--log-file", str(log)) as post:
        options = {"temperature": 0, "ignore_eos": True, "return_tokens": True, "logit_bias": [["a", 3]]}
        answer = post("/completion", prompt=TOKENS, n_predict=ANSWER, **options)
        for _ in range(100):  # a thread of its own writes the log
            found = CANDIDATE.findall(log.read_text(errors="replace"))
            if len(found) >= 3 * answer["timings"]["draft_n"]:
                break
            time.sleep(0.1)
    table = torch.tensor([[int(token), float(share)] for token, share in found])
    table = table[: (ANSWER - 1 - DRAFTED) // 2 * DRAFTED * 3].view(-1, DRAFTED, 3, 2)
    return answer["tokens"], table[..., 0].long(), table[..., 1]


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "glm4_moe_lite"])
def test_each_drafted_token_is_llama_servers_with_its_probability(name, in_converters_process, tmp_path):
    files = write_files(MODELS[name], tmp_path, in_converters_process, head=True)
    from_folder, from_file, quantized = (
        model_of(path, dtype="float32", **SETTINGS) for path in (files.folder, files.gguf, files.quantized)
    )
    assert error(drafts_after(from_file, TOKENS, [], 1), drafts_after(from_folder, TOKENS, [], 1)) < 1e-3
    # llama.cpp rounds a quantized matrix's inputs, so it is given the same values in float32.
    answer, candidates, shares = their_drafts(peer.quantize(files.quantized, "F32"))
    known = 1
    for tokens, expected in zip(candidates, shares, strict=True):
        best = drafts_after(quantized, TOKENS + answer[:known], [], DRAFTED).topk(10)
        assert best.indices[:, 0].tolist() == tokens[:, 0].tolist()
        torch.testing.assert_close(best.values.softmax(-1)[:, :3], expected, atol=1.5e-3, rtol=0)
        known += 1 + int((tokens[:, 0] == torch.tensor(answer[known : known + DRAFTED])).cumprod(0).sum())
    assert len(candidates) > 2
    shutil.rmtree(tmp_path)
