"""End tokens that are known by name, since checkpoints often list only some of theirs. The names are llama.cpp's."""

from collections.abc import Iterable

_OF_A_TURN = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<|calls|>", "<|flush|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<EOT>"),
    *("_<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "<｜end▁of▁sentence｜>", "[e~["),
}
# A model that fills in the middle may go on to pad, or to the next file or repository.
OF_A_GAP = {
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
}


def turn_ends(tokens: Iterable[str]) -> set[str]:
    """Those of a vocabulary's tokens that end a turn."""
    ends = _OF_A_TURN.intersection(tokens)
    if "<|return|>" in ends or "<|flush|>" in ends:
        ends.discard("<|end|>")  # in gpt-oss it ends a message, and the turn goes on
    return ends
