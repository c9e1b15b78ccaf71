"""Failures that the run recovers from."""


class Replaced(Exception):
    """An actor died. A new one is ready, and has not heard the call."""


class Broken(Exception):
    """An exchange among the learners failed, because one of them has left."""
