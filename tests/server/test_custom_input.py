"""A custom tool's input, read from a call's arguments as they stream."""

import json
import random

import pytest

from tokenloom.server.dialects.custom_input import InputDecoder


@pytest.mark.parametrize("seed", range(4))
def test_the_input_is_what_a_json_parser_reads_however_the_arguments_are_cut(seed):
    rng = random.Random(seed)
    for _ in range(200):
        text = "".join(rng.choices(['"', "\\", "u", "d83e", "\n", "é", "🦩", "}", " ", "\0"], k=rng.randrange(12)))
        arguments = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 2]))
        cuts = sorted(rng.choices(range(len(arguments)), k=rng.randrange(40)))
        pieces = [arguments[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(map(InputDecoder().push, pieces)) == text


def test_half_a_surrogate_pair_is_replaced_and_the_text_goes_on():
    assert "".join(map(InputDecoder().push, r'{"input": "a\ud83eb\udda9\ud83e"}')) == "a\ufffdb\ufffd\ufffd"
