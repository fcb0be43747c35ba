"""The errors that ortweld raises on purpose. Each message is one line that names the cause."""


class OrtweldError(Exception):
    """Something that the caller can put right."""


class ModelError(OrtweldError, ValueError):
    """A model that cannot be read, or cannot be rewritten as asked."""


class OptionError(OrtweldError, ValueError):
    """An option or input with a value that makes no sense."""


class SetupError(OrtweldError, RuntimeError):
    """A package, kernel or device that is needed and missing."""


def first_cause(error: BaseException) -> str:
    """The innermost error's message, on one short line."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = error.args[0] if error.args and isinstance(error.args[0], bytes) else str(error)
    words = (text.decode(errors="replace") if isinstance(text, bytes) else text).split()
    line = "".join(c if c.isprintable() else "?" for c in " ".join(words)[:400])
    return line or type(error).__name__
