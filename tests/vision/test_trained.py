"""SmolVLM, trained, from the chat's messages to its answer. benchmarks/cpu/pictures.py does so at its full size."""

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

import tokenloom
from tests.vision.seeing import SMOLVLM
from tokenloom.models.vision.sight import Sight


def sign(word):
    image = Image.new("RGB", (640, 200), "white")
    ImageDraw.Draw(image).text((60, 50), word, fill="black", font=ImageFont.load_default(100))
    return image


def asking(image):
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What word is written?"}]
    return [{"role": "user", "content": content}]


def test_smolvlm_reads_a_drawn_word_as_it_does_in_transformers(monkeypatch):
    messages, processor = asking(sign("HARBOUR")), AutoProcessor.from_pretrained(SMOLVLM)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options, processor_kwargs={"size": {"longest_edge": 512}})
    with torch.inference_mode():
        generated = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32").generate(
            **inputs, max_new_tokens=8, do_sample=False
        )
    prompts, spans = [], Sight.spans
    monkeypatch.setattr(
        Sight, "spans", lambda self, tokens, *rest: prompts.append(tokens) or spans(self, tokens, *rest)
    )
    with tokenloom.load(SMOLVLM, device="cpu", picture_tokens=64, context_length=256) as model:
        answer = model.chat(messages, max_length=8, temperature=0)
    assert prompts == inputs["input_ids"].tolist()
    assert answer["token_ids"] == generated[0, len(prompts[0]) :].tolist()
    assert "HARBOUR" in answer["text"]
