"""Text in and text out: the one Request and the one Stream that every protocol shares."""

from .events import Choice, Logprob, Reply, Usage
from .model import Model
from .request import Alternatives, Checked, Message, Request, RequestError, TokenIds
from .stream import Stream
from .vocabulary import Detokenizer

__all__ = [
    "Alternatives",
    "Checked",
    "Choice",
    "Detokenizer",
    "Logprob",
    "Message",
    "Model",
    "Reply",
    "Request",
    "RequestError",
    "Stream",
    "TokenIds",
    "Usage",
]
