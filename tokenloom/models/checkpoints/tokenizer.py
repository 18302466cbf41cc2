"""A folder's or repository's tokenizer and chat templates.

`AutoTokenizer` takes only the vocabulary from tokenizer.json, and the rules from a class that the config names. Those
may not be the rules that the model was trained with, so it is left to checkpoints that have no such file.
"""

import inspect
import logging
import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, models, pre_tokenizers

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.source import Source
from tokenloom.models.checkpoints.stored import ChatTemplates, reading
from tokenloom.models.checkpoints.words import LLAMA3, TEKKEN
from tokenloom.tokenizer import Tokenizer
from tokenloom.tokenizer.foreign import adopt, parse

logger = logging.getLogger(__name__)

_VOCABULARY_FILES = re.compile(r"[^/]*(token|vocab|merges|tekken)[^/]*\.(json|txt)|[^/]*\.(model|spm|tiktoken|codes)")


def has_vocabulary(source: Source) -> bool:
    return any(map(source.file, ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")))


def read_tokenizer(source: Source, config: Any, trust_remote_code: bool) -> Tokenizer:
    """`config` is the model's, whose type stands in for a tokenizer class that is not stated."""
    from transformers import AutoTokenizer

    settings = source.json("tokenizer_config.json")
    with reading(f"the tokenizer of {source.name}"):
        if trust_remote_code and "auto_map" in settings:
            return adopt(
                AutoTokenizer.from_pretrained(source.name, config=config, trust_remote_code=True, **source.options)
            )
        if source.file("tokenizer.json"):
            return _as_it_stands(source, settings, config)
        names = list(filter(_VOCABULARY_FILES.fullmatch, source.listing()))
        for name in names:
            if name.endswith(".json"):
                source.json(name)  # transformers' error would not say which file it was reading
        with source.plain_copy(names) as folder:
            return adopt(AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False))


def read_chat_templates(source: Source) -> ChatTemplates:
    """Files of their own come before the entry in tokenizer_config.json, as in transformers."""
    if source.file(default := "chat_template.jinja"):
        files = {"default": default, "tool_use": "additional_chat_templates/tool_use.jinja"}
        return {
            use: (source.text(name), f"{name} of {source.name}") for use, name in files.items() if source.file(name)
        }
    for name in ("tokenizer_config.json", "chat_template.json"):
        if stated := source.json(name).get("chat_template"):
            with reading(place := f"chat_template in {name} of {source.name}"):
                if isinstance(stated, list):
                    stated = {each["name"]: each["template"] for each in stated}
                texts = {"default": stated} if isinstance(stated, str) else stated
                return {use: (text, place) for use, text in texts.items()}
    return {}


def settle_roles(backend: tokenizers.Tokenizer, stated: Mapping[str, str]) -> dict[str, str]:
    """Those that are added tokens. Any other, such as a pad of "!", stays plain text.

    Templates write the start and end tokens as text, so those become added tokens if they are in the vocabulary.
    """
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    for role in ("bos_token", "eos_token"):
        if role in stated and stated[role] not in added and backend.token_to_id(stated[role]) is not None:
            backend.add_special_tokens([AddedToken(stated[role], special=True, normalized=False)])
            added.add(stated[role])
    return {role: name for role, name in stated.items() if name in added}


def _as_it_stands(source: Source, settings: Mapping[str, Any], config: Any) -> Tokenizer:
    with reading(f"tokenizer.json of {source.name}"):
        backend = parse(source.text("tokenizer.json"))
    _restore_tekken_words(backend, source)
    _add_later_tokens(backend, settings, source)
    older = {} if "added_tokens_decoder" in settings else source.json("special_tokens_map.json")
    class_name, defaults = _class_of(settings, config)
    stated = defaults | dict(settings) | older
    extra = stated.get("extra_special_tokens") or []
    named = stated | extra if isinstance(extra, dict) else stated
    roles = {role: name for role, value in named.items() if role.endswith("_token") and (name := _content(value))}
    listed = [*(extra if isinstance(extra, list) else []), *(stated.get("additional_special_tokens") or [])]
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    return Tokenizer(
        backend,
        roles=settle_roles(backend, roles),
        also_special=[name for name in map(_content, listed) if name in added],
        max_length=int(stated.get("model_max_length") or 0) or None,
        truncates_left=stated.get("truncation_side") == "left",
        has_token_types="token_type_ids" in (stated.get("model_input_names") or ()),
        # Many configs of BPE set it, where it would lose spaces that the model wrote.
        cleans_spaces=bool(stated.get("clean_up_tokenization_spaces")) and not isinstance(backend.model, models.BPE),
        class_name=class_name,
    )


def _content(token: object) -> str:
    """A config gives a token as its text, or as an object with its flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _class_of(settings: Mapping[str, Any], config: Any) -> tuple[str, dict[str, Any]]:
    """transformers' class, and what older checkpoints leave to it, such as the name of GPT-2's start token."""
    from transformers import PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    name = settings.get("tokenizer_class") or TOKENIZER_MAPPING_NAMES.get(config.model_type)
    kind = name and tokenizer_class_from_name(name.removesuffix("Fast"))
    if not (kind and issubclass(kind, PreTrainedTokenizerFast)):
        return Tokenizer.class_name, {}
    defaults = {each.name: each.default for each in inspect.signature(kind.__init__).parameters.values()}
    return kind.__name__, defaults | {"model_input_names": kind.model_input_names}


def _add_later_tokens(backend: tokenizers.Tokenizer, settings: Mapping[str, Any], source: Source) -> None:
    """Some makers append tokens in tokenizer_config.json alone."""
    listed = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    later = {index: listed[index] for index in sorted(listed) if backend.id_to_token(index) is None}
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    backend.add_tokens([AddedToken(t["content"], **{f: t[f] for f in flags if f in t}) for t in later.values()])
    for index, token in later.items():
        if backend.token_to_id(token["content"]) != index:
            raise StartupError(
                f"tokenizer_config.json of {source.name} gives {token['content']!r} the id {index:,}, "
                "which does not follow on from the ids in tokenizer.json."
            )


def _restore_tekken_words(backend: tokenizers.Tokenizer, source: Source) -> None:
    """A converter once wrote Llama 3's pattern beside Mistral's Tekken vocabulary, as in Mistral Small 3.1.

    transformers' `fix_mistral_regex` goes by the model's type or tags, and overwrites any pattern. This goes by the
    file: it needs both that pattern and Tekken's first tokens.
    """
    steps = backend.pre_tokenizer
    is_tekken = [backend.id_to_token(index) for index in (1, 2, 3, 4)] == ["<s>", "</s>", "[INST]", "[/INST]"]
    if is_tekken and isinstance(steps, pre_tokenizers.Sequence):
        wrong = pre_tokenizers.Split(Regex(LLAMA3), "isolated")
        if steps[0].__getstate__() == wrong.__getstate__():
            steps[0] = pre_tokenizers.Split(Regex(TEKKEN), "isolated")
            logger.info("tokenizer.json of %s has Llama 3's word pattern. Using Tekken's own.", source.name)
