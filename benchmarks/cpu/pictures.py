"""Seconds to the first token of an answer about a picture, against transformers and any peer, on equal pixels.

python -m benchmarks.cpu.pictures [--size 1024 768] [--rounds 3] [--peer NAME URL COMMAND] [--check]
"""

import argparse
import base64
import io
import json
import random
import statistics
import time
import urllib.request
from contextlib import ExitStack
from functools import partial

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.harness import contenders
from benchmarks.harness.comparison import heading, row
from tokenloom.host import usable_cores

WORDS = ["HARBOUR", "LANTERN", "MEADOW", "GRANITE", "WHISTLE", "ORCHARD"]
QUESTION = {"type": "text", "text": "What word is written?"}


def sign(word: str, size: tuple[int, int]) -> str:
    """As a data URL. Its colour is new each time, so that no server has seen any part of it."""
    image, file = Image.new("RGB", size, tuple(random.choices(range(200, 256), k=3))), io.BytesIO()
    font = ImageFont.load_default(min(size[0] // 7, size[1] // 2))
    ImageDraw.Draw(image).text((size[0] // 2, size[1] // 2), word, "black", font, anchor="mm")
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask_server(server: contenders.Server, picture: str, tokens: int) -> tuple[int, str]:
    """The prompt's length, and the greedy answer."""
    content = [{"type": "image_url", "image_url": {"url": picture}}, QUESTION]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens, "temperature": 0}
    with server.turn() as url:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            answer = json.load(response)
    return answer["usage"]["prompt_tokens"], answer["choices"][0]["message"]["content"].strip()


@torch.inference_mode()
def ask_transformers(network, processor, picture: str, tokens: int) -> tuple[int, str]:
    image = Image.open(io.BytesIO(base64.b64decode(picture.partition(",")[2])))
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, QUESTION]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options)
    length, generated = inputs["input_ids"].shape[1], network.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return length, processor.decode(generated[0, length:], skip_special_tokens=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="bfloat16", help="transformers'; without bfloat16 in the CPU, give float32")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--peer", nargs=3, action="append", default=[], metavar=("NAME", "URL", "COMMAND"))
    parser.add_argument("--check", action="store_true", help="first compare whole answers with transformers'")
    arguments = parser.parse_args()
    size = tuple(arguments.size)
    torch.set_num_threads(arguments.threads)
    network = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=arguments.dtype)
    with ExitStack() as stack:
        ours = stack.enter_context(contenders.tokenloom(arguments.model, "--threads", str(arguments.threads)))
        asks = {"tokenloom": partial(ask_server, ours)}
        asks["transformers"] = partial(ask_transformers, network, AutoProcessor.from_pretrained(arguments.model))
        for name, url, command in arguments.peer:
            asks[name] = partial(ask_server, stack.enter_context(contenders.peer(url, command)))
        picture = sign(WORDS[0], size if arguments.check else (512, 32))
        answers = {name: ask(picture, 12 if arguments.check else 1) for name, ask in asks.items()}  # and a warm-up
        print("Tokens in the prompt, and the answer:", answers)
        if arguments.check and answers["tokenloom"] != answers["transformers"]:
            raise SystemExit("tokenloom's prompt or answer is not transformers'.")

        heading("round", *asks, "the fastest other's time over tokenloom's")
        rounds = []
        for number in range(1, 1 + arguments.rounds):
            picture, seconds = sign(WORDS[number % len(WORDS)], size), []
            for ask in asks.values():
                begun = time.perf_counter()
                ask(picture, 1)
                seconds.append(time.perf_counter() - begun)
            rounds.append([*seconds, min(seconds[1:]) / seconds[0]])
            row(number, *rounds[-1])
        if rounds:
            row("median", *map(statistics.median, zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
