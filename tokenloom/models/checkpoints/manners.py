"""The chat templates and generation settings that adapters of --lora bring along."""

from dataclasses import replace

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.source import Source
from tokenloom.models.checkpoints.tokenizer import has_vocabulary, read_tokenizer
from tokenloom.models.model import Manners
from tokenloom.tokenizer import Tokenizer
from tokenloom.tokenizer.trial import is_a_name, try_template


def manners_of(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Manners:
    return Manners(
        dict(tokenizer.templates),
        dict(tokenizer.roles),
        checkpoint.end_tokens(tokenizer),
        checkpoint.generation_config(),
    )


def adapters_manners(checkpoint: Checkpoint, tokenizer: Tokenizer, *, chats: bool) -> dict[str, Manners]:
    """What each adapter would have as MODEL, where that differs from the model's. `chats`: its template is in use."""
    found, usual = {}, manners_of(checkpoint, tokenizer)
    for name in checkpoint.adapter_numbers:
        adapted, source = checkpoint.as_adapter(name)
        templates = adapted.chat_templates()
        own = replace(tokenizer, templates={use: text for use, (text, _) in templates.items()})
        if has_vocabulary(source):
            own = _with_roles(own, read_tokenizer(source, checkpoint.config, False), source)
        if (manners := manners_of(adapted, own)) != usual:
            found[name] = manners
            for use, (text, place) in templates.items():
                if chats and use in ("default", "tool_use") and not is_a_name(text):
                    try_template(own, text, place, "Mend it, or remove it to use the model's.")
    return found


def _with_roles(tokenizer: Tokenizer, theirs: Tokenizer, source: Source) -> Tokenizer:
    """Fine-tuning often makes another token the end token. One that it adds or renames is not in the model's table."""
    roles = {role: theirs.roles[role] for role in ("bos_token", "eos_token") if role in theirs.roles}
    written = "\n".join([*tokenizer.templates.values(), *roles.values()])
    for index, token in theirs.added.items():
        if token.content in written and getattr(tokenizer.added.get(index), "content", None) != token.content:
            raise StartupError(
                f"--lora: the adapter {source.name} needs the token {token.content!r} as {index:,}, which the model's "
                "tokenizer lacks. Serve it as a MODEL of its own."
            )
    return replace(tokenizer, roles={**tokenizer.roles, **roles})
