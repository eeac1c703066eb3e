"""The exceptions that kilnlm raises on purpose."""


class KilnError(Exception):
    """An expected failure, whose message names the cause and can be shown as it is."""


class ContextLengthError(KilnError):
    """A prompt that does not fit the model's context."""
