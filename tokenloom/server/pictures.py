"""Fetches and opens a request's pictures, without keeping a thread waiting."""

from dataclasses import replace
from functools import partial

from tokenloom.chat import Conversation
from tokenloom.chat.pictures.sources import check_count, sources_in, urls_of, with_pictures
from tokenloom.server.body import too_large
from tokenloom.server.job import current_ticket
from tokenloom.server.service import Service


def check_text_size(service: Service) -> None:
    """For a body that might have had pictures, once they are no longer counted."""
    if current_ticket.get().body_bytes > service.config.max_body_bytes:
        raise too_large(service.config, pictures=True)


async def open_pictures(conversation: Conversation, service: Service) -> Conversation:
    """The conversation with its pictures fetched and their heads read. Call it once for a request.

    From here on, the request's size is that of its text alone.
    """
    ticket, config, runtime = current_ticket.get(), service.config, service.runtime
    sources = sources_in(conversation.messages)
    sent = sum(source.size for source in sources)
    ticket.body_bytes = max(0, ticket.body_bytes - sent)
    check_text_size(service)
    if sent > config.max_picture_bytes:
        raise too_large(config, pictures=True)
    if not sources or not runtime.chat.sees:
        return conversation
    check_count(sources)
    fetched: dict[str, bytes] = {}
    if urls := urls_of(sources):
        from tokenloom.chat.pictures.fetching import fetch

        hold = partial(service.picture_memory.hold, ticket)
        fetched = await fetch(urls, runtime.config.media_host, config.max_picture_bytes - sent, hold)
    lane = service.lanes.for_pictures(sent + sum(map(len, fetched.values())))
    messages = await lane.run(ticket.key, partial(with_pictures, conversation.messages, sources, fetched))
    return replace(conversation, messages=messages)
