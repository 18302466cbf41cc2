"""From a model's name to its GGUF files."""

import re
from pathlib import Path

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.kinds import not_supported
from tokenloom.models.checkpoints.source import MMPROJ, PREDICTION_FILE, Source

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
# A multimodal projector, an importance matrix, or a head that drafts tokens. A whole model that includes such a
# head may have MTP within its name.
_NO_MODEL = re.compile(r"(?i)mmproj|imatrix|(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$")
_IN_REPOSITORY = re.compile(r"([\w.-]+/[\w.-]+)/(.+\.gguf)")
_NOT_THE_MODEL = re.compile(r"mmproj|model|gguf|ud|i1|(b?f|fp|mxfp|[it]?q)\d\w*")  # words in a file's name
_HUB_ADDRESS = re.compile(r"^(https://)?(hf|huggingface)\.co/")  # as Ollama takes a name, and a browser shows it


def find_gguf(name: str, revision: str | None) -> tuple[Source, list[Path]]:
    """Where the model's files lie, and the parts of its GGUF file in order. There are none if it has another format."""
    name = name if Path(name).exists() else _HUB_ADDRESS.sub("", name)
    path = Path(name)
    if path.is_file():
        source, file = Source(str(path.parent)), path.name
    elif ":" in name and not path.exists():
        repository, _, tag = name.rpartition(":")
        if "/" not in repository and not Path(repository).is_dir():
            raise StartupError(
                f"Cannot load {name}: Ollama's names are not supported. Give a repository of GGUF files on the Hub, "
                "as OWNER/REPO:Q4_K_M, or the path of a file."
            )
        source = Source(repository, revision)
        file = _choose(source, tag)
    elif path.suffix.lower() == ".gguf" and not path.is_dir():
        if path.parent.is_dir() or name.startswith(".") or not (parts := _IN_REPOSITORY.fullmatch(name)):
            raise StartupError(f"Cannot load {name}: there is no such file.")
        source, file = Source(parts[1], revision), parts[2]
    else:
        source = Source(name, revision)
        if source.file("config.json") or source.file("adapter_config.json"):
            return source, []
        file = _choose(source, None)
    names = [file]
    if split := _PART.search(file):
        names = [_PART.sub(f"-{number:05}-of-{split[2]}", file) for number in range(1, max(1, int(split[2])) + 1)]
    found = {each: source.file(each) for each in names}
    if missing := [each for each, path in found.items() if path is None]:
        raise source.lacks(missing[0])
    return source, [path for path in found.values() if path]


def _choose(source: Source, tag: str | None) -> str:
    """The one model whose name has the tag."""
    listing = source.listing()
    files = [each for each in listing if each.endswith(".gguf") and not _NO_MODEL.search(each)]
    models = {_PART.sub("", each): each for each in sorted(files)}  # a whole file wins over the same one in parts
    if not models and "model_index.json" in listing:
        raise not_supported(source.name, "it is a diffusion pipeline")
    if not models:
        raise StartupError(
            f"Cannot load {source.name}: it has {'no' if tag else 'neither config.json nor a'} .gguf file."
        )
    found = list(models)
    if tag:
        wanted = re.escape(tag.strip().removesuffix(".gguf"))
        last, anywhere = rf"(?i)(^|[-._/]){wanted}\.gguf$", rf"(?i)(^|[-./]){wanted}[-./]"
        found = [each for each in found if re.search(last, each)] or [
            each for each in found if re.search(anywhere, each)
        ]
        # Unsloth's UD-Q4_K_M is a type of its own, beside the plain one.
        found = [each for each in found if not re.search(rf"(?i)UD-{wanted}", each)] or found
    if len(found) != 1:
        problem = f"no .gguf file of type {tag}" if not found else "several .gguf files"
        raise StartupError(
            f"{source.name} has {problem}. Give {source.name}:TYPE, with the end of one of these names as the type: "
            + ", ".join(sorted(found or models))
        )
    return models[found[0]]


def find_mmproj(source: Source, model: Path, given: str | None) -> Path | None:
    """The file with a GGUF model's encoder of pictures: the one given, or one beside the model that is surely its."""
    if given:
        path = Path(given).expanduser()
        if path.is_file():
            found = Source(str(path.parent)).file(path.name)
        elif (parts := _IN_REPOSITORY.fullmatch(_HUB_ADDRESS.sub("", given))) and not given.startswith("."):
            found = Source(parts[1]).file(parts[2], expected=True)
        else:
            found = source.file(given, expected=True)
        if found is None:
            raise StartupError("there is no such file.")
        return found
    name = _beside(source, model, MMPROJ, ("bf16", "f16", "f32"))
    return source.file(name, expected=True) if name else None


def find_prediction_file(source: Source, model: Path) -> str | None:
    """The name of a file beside a GGUF model that surely holds its head for multi-token prediction."""
    return _beside(source, model, PREDICTION_FILE, ("q8_0", "q4", "q"))


def _beside(source: Source, model: Path, kind: re.Pattern[str], types: tuple[str, ...]) -> str | None:
    """The model's own file of this kind. If there is one for each type of weight, `types` has the preferred ones."""
    files = source.gguf_files()
    candidates = [name for name in files if kind.search(name) and "imatrix" not in name]
    own = [name for name in candidates if _stem(name) == _stem(model.name)]
    # A name that says nothing, or any name in a repository, will do if there is no other model that it might be for.
    if not own and len({_stem(name) for name in files if not _NO_MODEL.search(name)}) == 1:
        own = [name for name in candidates if not _stem(name) or not Path(source.name).is_dir()]
    if len({*map(_stem, own)}) != 1:
        return None
    return next(name for each in (*types, "") for name in own if each in name.lower())


def _stem(name: str) -> str:
    """What a GGUF file's name says of its model, without the type of its weights."""
    words = re.split(r"[-.]", _PART.sub("", Path(name).name).lower().removeprefix("mtp-"))
    return "-".join(word for word in words if not _NOT_THE_MODEL.fullmatch(word))
