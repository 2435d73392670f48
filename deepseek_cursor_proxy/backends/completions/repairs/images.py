"""Which images can be sent at all. A damaged one would get its chat refused with every later message."""

import base64
import re

from ....chat import Image

IMAGE_NOTE = "[An image was attached here, but this model cannot see it.]"
BROKEN_IMAGE_NOTE = "[An image was attached here, but it is damaged, or is not a PNG, JPEG, GIF or WebP.]"

_INLINE = re.compile(r"data:([^;,]{0,100});base64,")
_MAX_LINK_CHARS = 8192


def image_or_note(image: Image, role: str, has_files: bool = True) -> Image | str:
    """`has_files` says whether the provider knows DeepSeek's file ids."""
    is_link = image.url.startswith(("http://", "https://")) and len(image.url) <= _MAX_LINK_CHARS
    inline = _INLINE.match(image.url)
    if role not in ("user", "tool") or not (inline or is_link or (image.file_id and has_files)):
        return IMAGE_NOTE
    if not inline:
        return image
    try:
        data = base64.b64decode(image.url[inline.end() :] + "==")  # Padding is often left out, and more does no harm.
    except ValueError:
        return BROKEN_IMAGE_NOTE
    kind = _kind_if_whole(data)  # The bytes decide the type, because tools often give a screenshot the wrong one.
    if not kind:
        return BROKEN_IMAGE_NOTE
    return image._replace(url=f"data:image/{kind};base64,{base64.b64encode(data).decode()}")


def _kind_if_whole(data: bytes) -> str:
    """The format, known by its first bytes, if its end is there too."""
    if data.startswith(b"\x89PNG\r\n\x1a\n") and b"IEND\xaeB`\x82" in data:
        return "png"
    if data.startswith(b"\xff\xd8\xff") and data.find(b"\xff\xd9", _start_of_jpeg_pixels(data)) > 0:
        return "jpeg"
    if data.startswith((b"GIF87a", b"GIF89a")) and data.rstrip(b"\0\r\n").endswith(b";"):
        return "gif"
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP" and len(data) >= 8 + int.from_bytes(data[4:8], "little"):
        return "webp"
    return ""


def _start_of_jpeg_pixels(data: bytes) -> int:
    """Skip the segments ahead of the pixels, since a thumbnail in one of them has an end mark of its own."""
    position = 2
    while data[position : position + 1] == b"\xff" and data[position + 1 : position + 2] not in (b"\xda", b"\xff"):
        position += 2 + int.from_bytes(data[position + 2 : position + 4], "big")
    return position
