"""A chat as the bridge's one message. It has no field for a system prompt or for earlier turns."""

import re
from collections.abc import Sequence

from ...chat import PART_SEPARATOR, Image, Message
from ...errors import BadRequest
from ...system.jsontext import JsonObject

_PREAMBLE = "Below is a conversation. Follow its system messages, and write only the assistant's next message."


def bridge_message(messages: Sequence[Message], format_instruction: str) -> JsonObject:
    if format_instruction:
        messages = [Message("system", format_instruction), *messages]
    images: list[JsonObject] = []
    texts = [_text(message, images) for message in messages]
    if len(messages) == 1 and messages[0].role == "user":
        text = texts[0]
    else:
        tag = "message"
        while any(f"</{tag}>" in text for text in texts):  # So that no text can pose as another message.
            tag += "_"
        entries = (
            f'<{tag} role="{message.role}">\n{text}\n</{tag}>' for message, text in zip(messages, texts, strict=True)
        )
        text = PART_SEPARATOR.join((_PREAMBLE, *entries))
    return {"text": text, "images": images} if images else {"text": text}


def _text(message: Message, images: list[JsonObject]) -> str:
    pieces = []
    for part in message.parts or [message.text]:
        if isinstance(part, Image):
            images.append(_image(part))
            part = f"[Attached image {len(images)}]"
        pieces.append(part)
    pieces += (f"[Called the tool {call.name} with {call.arguments}]" for call in message.calls)
    return PART_SEPARATOR.join(filter(None, pieces))


def _image(image: Image) -> JsonObject:
    inline = re.match(r"data:(image/[\w.+-]+);base64,", image.url)
    if not inline:
        raise BadRequest("image_url", "must be a base64 data URL: Cursor's local agents do not fetch images.")
    return {"data": {"data": image.url[inline.end() :], "mimeType": inline[1]}}
