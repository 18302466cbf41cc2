import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch
from torch import nn

import tokenloom
from tests.tiny import END, byte_tokenizer


class Recurrent(nn.Module):
    """Nothing that transformers knows, and wrong unless it is put in eval mode."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.cell = nn.Embedding(END + 1, 24), nn.GRU(24, 24, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(24, END + 1))

    def forward(self, ids):
        return self.head(self.cell(self.embed(ids))[0])


def test_a_wrapped_network_is_served_until_ctrl_c():
    script = """if True:
        from tests.library.test_serving import *
        signal.signal(signal.SIGINT, signal.default_int_handler)
        wrapper = tokenloom.AutoregressiveWrapper(Recurrent(), max_seq_len=40)
        tokenloom.serve(wrapper, byte_tokenizer().backend_tokenizer, port=0, threads=1, served_model_name="mine")
        print("training", wrapper.net.training)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2], **pipes) as process:
        try:
            log = ""
            while not (ready := re.search(r"Ready at (\S+)", log)):
                line = process.stdout.readline()
                assert line, log
                log += line
            with httpx.Client(base_url=ready[1], timeout=60, trust_env=False) as client:
                info = client.get("/info").json()
                plain = client.post("/generate", json={"prompt": [5, 6], "max_length": 12, "eos": []}).json()
                digits = client.post(
                    "/v1/completions", json={"model": "mine", "prompt": "a", "regex": "[0-9]{4}"}
                ).json()
            process.send_signal(signal.SIGINT)
            rest = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert (info["model"], info["backend"], info["limits"]["context_length"]) == ("mine", "fallback", 40)
    network, tokens = Recurrent().eval(), [5, 6]
    for _ in range(12):
        tokens.append(network(torch.tensor([tokens]))[0, -1].argmax().item())
    assert plain["token_ids"] == tokens[2:]
    assert re.fullmatch("[0-9]{4}", digits["choices"][0]["text"])
    assert process.returncode == 0
    assert "training True" in rest


@pytest.mark.parametrize("bad", [{"net": "gpt2"}, {"tokenizer": "gpt2"}, {"dtype": "float16"}, {"device": "cpu"}])
def test_what_cannot_be_served_as_asked_is_refused_by_name(bad):
    with pytest.raises(tokenloom.StartupError, match=f"^{next(iter(bad))} "):
        tokenloom.serve(**{"net": Recurrent(), "tokenizer": byte_tokenizer(), "port": 0} | bad)
