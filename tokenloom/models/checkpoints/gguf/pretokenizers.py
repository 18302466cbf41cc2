"""How each byte-level vocabulary cuts a text into words. A GGUF file only names the way, in tokenizer.ggml.pre."""

from dataclasses import dataclass

from tokenloom.models.checkpoints import words


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    starts: bool = False  # a text begins with a start token, unless the file says otherwise
    composes: bool = False  # text is first normalized to NFC, which llama.cpp leaves out


_BY_NAMES = {
    "gpt-2 phi-2 granite-docling gigachat a.x-4.0 mellum trillion roberta-bpe": PreTokenizer((words.GPT2,)),
    "mpt olmo": PreTokenizer((words.GPT2,), composes=True),
    "smollm starcoder refact command-r minerva-7b": PreTokenizer((r"\p{N}", words.GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 lfm2 midm-2.0": PreTokenizer((words.LLAMA3,), whole_words=True, starts=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((words.LLAMA3,)),
    "glm4": PreTokenizer((words.LLAMA3,), whole_words=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((words.QWEN2,), composes=True),
    "stablelm2 kormo megrez": PreTokenizer((words.QWEN2,)),
    "qwen35": PreTokenizer((words.QWEN35,), composes=True),
    # The converter calls Tekken "pixtral" if it adds no start token, as Nemotron's does not. llama.cpp then takes
    # Llama 3's pattern, which is not the one that the vocabulary was made with.
    "tekken pixtral": PreTokenizer((words.TEKKEN,), whole_words=True, starts=True),
    "gpt-4o llama4 minimax-m2 kanana2": PreTokenizer((words.GPT4O,)),
    "kimi-k2": PreTokenizer((words.KIMI,)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}")),
    "deepseek-v3 joyai-llm": PreTokenizer((r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", words.DEEPSEEK_V3)),
}
PRE_TOKENIZERS = {name: rules for names, rules in _BY_NAMES.items() for name in names.split()}
