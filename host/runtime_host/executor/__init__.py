"""Makes an Engine out of a Device."""

from .opening import open_engine

__all__ = ["open_engine"]
