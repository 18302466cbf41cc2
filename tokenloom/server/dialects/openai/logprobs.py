"""Log-probabilities in the two shapes of OpenAI's API."""

import codecs
from typing import Any

from tokenloom.engine.output import Output
from tokenloom.tokenizer.vocabulary import Vocabulary

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def _spelled(vocabulary: Vocabulary, token: int) -> bytes:
    """A token's bytes, with a special token by its name."""
    return vocabulary.pieces[token] or (vocabulary.tokenizer.name(token) or "").encode()


def _label(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class ChatScores:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def write(self, output: Output) -> dict[str, Any]:
        content = [
            self._entry(pick.token, pick.logprob) | {"top_logprobs": [self._entry(*each) for each in pick.top]}
            for pick in output.scores or ()
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        # `bytes` is what the token adds to the content, so that clients can join them.
        label, added = _label(_spelled(self._vocabulary, token)), list(self._vocabulary.pieces[token])
        return {"token": label, "logprob": max(logprob, _FLOOR), "bytes": added}


class TextScores:
    """For one answer, whose text begins with `echo`."""

    def __init__(self, vocabulary: Vocabulary, prompt: list[int], echo: str) -> None:
        self._vocabulary, self._prompt, self._echo = vocabulary, prompt, echo
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def write(self, output: Output) -> dict[str, list[Any]]:
        vocabulary, picks = self._vocabulary, output.scores or []
        tokens, offsets = [], []
        logprobs: list[float | None] = []
        tops: list[dict[str, float] | None] = []
        if output.prompt_scores is not None:
            tokens, logprobs, tops = [_label(_spelled(vocabulary, self._prompt[0]))], [None], [None]
            offsets = [self._advance(_spelled(vocabulary, token)) for token in self._prompt]
            # The tokenizer may have put a start token or a space before the caller's text.
            offsets = [max(0, offset + len(self._echo) - self._offset) for offset in offsets]
            self._offset, picks = len(self._echo), output.prompt_scores + picks
            self._decoder.reset()
        offsets += [self._advance(vocabulary.pieces[token]) for token in output.token_ids]
        for pick in picks:
            top: dict[str, float] = {}
            for token, logprob in (*pick.top, (pick.token, pick.logprob)):
                top.setdefault(label := _label(_spelled(vocabulary, token)), max(logprob, _FLOOR))
            tokens.append(label)
            logprobs.append(max(pick.logprob, _FLOOR))
            tops.append(top)
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}

    def _advance(self, piece: bytes) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(piece))
        return start
