"""The one exception that kilnlm raises on purpose."""


class KilnError(Exception):
    """An expected failure, whose message names the cause and can be shown as it is."""
