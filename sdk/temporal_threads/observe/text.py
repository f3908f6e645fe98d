"""Making users' text safe to put in a protobuf message."""


def clip(text: str, most: int = 100) -> str:
    """Shorten ``text`` to ``most`` characters. Replace lone surrogates, which protobuf refuses."""
    text = text if len(text) <= most else text[: most - 1] + "…"
    return text if text.isascii() else text.encode(errors="replace").decode()
