"""The one exception that users see."""


class GsqflowError(Exception):
    """A problem that the user can act on. It is shown as a message, without a traceback."""
