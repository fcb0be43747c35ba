"""The errors that ortweld raises on purpose. Each message is one line that names the cause."""


class OrtweldError(Exception):
    """Something that the caller can put right."""


class ModelError(OrtweldError, ValueError):
    """A model that cannot be read, or cannot be rewritten as asked."""


class OptionError(OrtweldError, ValueError):
    """An option or input with a value that makes no sense."""


class SetupError(OrtweldError, RuntimeError):
    """A package, kernel or device that is needed and missing."""
