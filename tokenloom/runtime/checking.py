"""All that a start would find out about a model, short of reading its weights."""

from dataclasses import dataclass
from typing import NoReturn

from tokenloom.chat import Chat
from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.outlines import without_weights
from tokenloom.models.planning import read_plan, refuse_too_large
from tokenloom.models.survey import with_draft
from tokenloom.models.surveying import survey_of
from tokenloom.runtime.memory import unpromised_memory
from tokenloom.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """`tokenloom check --json` prints it. Where /info has the same field, the name is the same."""

    model: str
    task: str
    pictures: bool
    family: str
    parameters: int
    precision: str
    backend: str
    fallback_reason: str | None
    device: str
    kernels: str
    chat_template: bool
    chat_format: str | None
    context_length: int
    weight_bytes: int
    cache_bytes: int  # for one sequence of the full context
    free_bytes: int
    download_bytes: int


def check(config: EngineConfig) -> Verdict:
    """Raises the error with which a start would stop."""
    with without_weights() as outlines:
        plan = read_plan(config)
        survey = with_draft(config, survey_of(plan), lambda draft: survey_of(read_plan(draft)))
        vocabulary = Vocabulary(plan.tokenizer, plan.width or plan.tokenizer.size, plan.end_tokens)
        chat = Chat(vocabulary, _no_compiler, survey.context, config.chat_template, config.chat_format)
    free = unpromised_memory(config, survey.device)
    refuse_too_large(config.model, survey.weight_bytes, free, survey.device)
    if (stated := (config.cache_tokens or 0) * survey.token_bytes) > (left := free - survey.weight_bytes):
        raise StartupError(
            f"--cache-tokens {config.cache_tokens:,} needs {stated / 1e9:.1f} GB, and {left / 1e9:.1f} GB is free."
        )
    return Verdict(
        model=config.model,
        task=survey.task,
        pictures=survey.pictures,
        family=survey.summary.family,
        parameters=survey.summary.parameters,
        precision=survey.summary.precision,
        backend=survey.backend,
        fallback_reason=plan.missing or None,
        device=survey.device,
        kernels=survey.kernels,
        chat_template=chat.template is not None,
        chat_format=chat.format_name,
        context_length=survey.context,
        weight_bytes=survey.weight_bytes,
        cache_bytes=survey.sequence_bytes,
        free_bytes=free,
        download_bytes=sum(outline.size for outline in outlines.made.values()),
    )


def _no_compiler() -> NoReturn:
    raise AssertionError("No turn is prepared here.")
