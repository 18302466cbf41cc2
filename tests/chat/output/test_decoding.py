"""A chat's text is what transformers decodes from its tokens, with any kind of tokenizer."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from tests.chat.scripted import model, outputs_of
from tests.tiny import byte_tokenizer
from tests.tokenizers import sentencepiece_tokenizer
from tokenloom.chat import Chat, Conversation, gather
from tokenloom.tokenizer.foreign import adopt
from tokenloom.tokenizer.vocabulary import Vocabulary

CORPUS = ["It isn't the fox's box, is it? We 've said ' no ' to them. Café!"]


def trained(model, trainer, pre_tokenizer, decoder, **options):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    tokenizer.train_from_iterator([*CORPUS, "a"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", **options)


SIZE = {"vocab_size": 70, "special_tokens": ["[UNK]", "</s>"], "show_progress": False}
TOKENIZERS = {
    "byte level": byte_tokenizer,
    "byte fallback": sentencepiece_tokenizer,
    "bytes": ByT5Tokenizer,
    "metaspace": lambda: trained(
        models.BPE(), trainers.BpeTrainer(**SIZE), pre_tokenizers.Metaspace(), decoders.Metaspace()
    ),
    "word suffix": lambda: trained(
        models.BPE(end_of_word_suffix="</w>"),
        trainers.BpeTrainer(end_of_word_suffix="</w>", **SIZE),
        pre_tokenizers.Whitespace(),
        decoders.BPEDecoder(),
    ),
    "word piece": lambda: trained(
        models.WordPiece(),
        trainers.WordPieceTrainer(**SIZE),
        pre_tokenizers.BertPreTokenizer(),
        decoders.WordPiece(),
        clean_up_tokenization_spaces=True,
    ),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_random_tokens_read_as_transformers_decodes_them(kind, tmp_path):
    tokenizer, rng = TOKENIZERS[kind](), random.Random(0)
    vocabulary = Vocabulary(adopt(tokenizer), len(tokenizer))
    (template := tmp_path / "plain.jinja").write_text("{{ messages[0].content }}")
    messages = [{"role": "user", "content": CORPUS[0]}]
    turn = Chat(vocabulary, None, template_file=str(template)).prepare(Conversation(messages=messages))
    natural = tokenizer.encode(CORPUS[0], add_special_tokens=False)
    for _ in range(200):
        start = rng.randrange(len(natural))
        tokens = [
            *rng.choices(range(vocabulary.size), k=rng.randint(0, 5)),
            *natural[start : start + rng.randint(0, 9)],
        ]
        reader, outputs = turn.reader(), outputs_of(vocabulary, turn.request, tokens)
        text = gather(event for output in outputs for event in reader.read(output)).content
        assert text == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
@pytest.mark.parametrize("fields", [{}, {"regex": "the fox"}, {"choice": ["the fox", "no"]}, {"stop": "x!"}])
def test_the_space_that_sentencepiece_puts_first_is_neither_shown_nor_ruled_out(template, fields):
    served = model(template, "sentencepiece")
    tokens = served.vocabulary.encode("the fox", start=False)
    assert served.vocabulary.pieces[tokens[0]] == b" the"
    answer = served.wanting(served.turn(fields=fields), tokens)
    assert (answer.tokens, answer.content) == (tokens, "the fox")
