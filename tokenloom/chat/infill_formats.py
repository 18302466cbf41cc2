"""How each family of models is asked to fill in the middle. A vocabulary's markers tell which family it is of."""

import re
from dataclasses import dataclass, replace

MARKER = re.compile(r"(▁?<[^>]+>|\[[A-Z]+\])")


@dataclass(frozen=True)
class InfillFormat:
    """Templates of markers and text. Other files come before the gap, between `opening` and `closing`.

    Editors name neither their project nor the file that is being edited, so those names are stand-ins.
    """

    gap: str
    file: str = "# {filename}\n{text}\n\n"
    opening: str = ""
    closing: str = ""
    for_chat: bool = False  # only a model with a chat template reads it; its base has the same vocabulary

    @property
    def markers(self) -> list[str]:
        return MARKER.findall(self.opening + self.file + self.closing + self.gap)


_BARRED = InfillFormat("<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>")
_BARE = InfillFormat("<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>")
_ROLE = "<|start_of_role|>{}<|end_of_role|>"

# The first whose markers are all in the vocabulary is the model's.
INFILL_FORMATS = {
    "qwen": replace(
        _BARRED, opening="<|repo_name|>project\n", file="<|file_sep|>{filename}\n{text}", closing="<|file_sep|>file\n"
    ),
    "codegemma": replace(_BARRED, file="{filename}\n{text}<|file_separator|>"),
    "granite-chat": InfillFormat(
        f"{_ROLE.format('user')}{_BARRED.gap}<|end_of_text|>\n{_ROLE.format('assistant')}",
        opening=_ROLE.format("system"),
        closing="<|end_of_text|>\n",
        for_chat=True,
    ),
    "granite": _BARRED,
    "starcoder2": replace(
        _BARE, opening="<repo_name>project", file="<file_sep>{filename}\n{text}", closing="<file_sep>"
    ),
    "starcoder": _BARE,
    "santacoder": InfillFormat("<fim-prefix>{prefix}<fim-suffix>{suffix}<fim-middle>"),
    "deepseek": InfillFormat("<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>"),
    "codellama": InfillFormat("▁<PRE>{prefix}▁<SUF>{suffix}▁<MID>"),
    "codestral": InfillFormat("[SUFFIX]{suffix}[PREFIX]{prefix}", file="+++++ {filename}\n{text}\n\n"),
    "seed-coder": InfillFormat("<[fim-suffix]>{suffix}<[fim-prefix]>{prefix}<[fim-middle]>"),
    "glm": InfillFormat("<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>"),
    "falcon-h1": InfillFormat("<|prefix|>{prefix}<|suffix|>{suffix}<|middle|>"),
}

# A gap ends as a document does, and a model that was tuned for chat may no longer count these among its end tokens.
GAP_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "▁<EOT>", "[MIDDLE]"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|filename|>", "<filename>", "<|reponame|>", "<reponame>"),
)
