"""Whether a source holds conversations, and what encodes them."""

import datetime

from torchtitan.config.schema import DataConfig
from torchtitan.data.chat.records import MESSAGES, Conversation
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.tokens.encoding import check_for_text
from torchtitan.errors import InputError, shown
from torchtitan.log import logger
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder, tells_the_date
from torchtitan.tokenizer.chat.templates import with_template


def first_document(text: ShardedText) -> str:
    """Returns the first document that has text, or an empty text if none has."""
    chunks = (chunk for shard in range(len(text.sizes)) for chunk in text.open(shard, FileCursor()))
    return next((chunk.text for chunk in chunks if chunk.text), "")


def chat_for(first: str, tokenizer: Tokenizer, template: str | None, date: str | None) -> ChatEncoder | None:
    """Returns the encoder for a source that begins with `first`, or None if that is plain text.

    `template` and `date` are the values of `data.chat_template` and `data.chat_date`.
    """
    check_for_text(tokenizer, conversations=isinstance(first, Conversation))
    if not isinstance(first, Conversation):
        return None
    chat = ChatEncoder(with_template(tokenizer, template), parse_date(date))
    if date and not tells_the_date(chat.tokenizer):
        logger.warning("note: data.chat_date: no effect, since the chat template asks for no date.")
    if not chat.stop_ids:
        ends = f"ends a turn with {shown(chat.end_markers[0])}, which is not one token" if chat.end_markers else ""
        logger.warning(
            f"note: the chat template {ends or 'ends a turn with no special token'}, so generation will not stop "
            "there. `tokenizer train --special-token` makes one."
        )
    return chat


def warn_of_unused_chat_keys(data: DataConfig) -> None:
    """Warns of the keys for conversations that are set in a job which has none."""
    if data.chat_template:
        logger.warning("note: no source holds conversations, so data.chat_template only goes into the checkpoints.")
    if data.messages_field != MESSAGES:
        logger.warning("note: data.messages_field: no effect, since no source holds conversations.")


def parse_date(text: str | None) -> datetime.date | None:
    try:
        return None if text is None else datetime.date.fromisoformat(text)
    except ValueError:
        raise InputError(f'data.chat_date = {shown(text)} should be a date such as "2025-01-31".') from None
