"""Text in and text out: the one Request and the one Stream that every protocol shares."""

from .catalogue import Catalogue
from .checked import Checked, RequestError
from .constraints import Constraint, JsonObject, JsonSchema, OneOf, Regex, StructuralTags
from .events import CallPiece, Choice, Logprob, Reply, Usage
from .model import Model
from .request import Alternatives, Message, NamedTool, Occasion, Request, TokenIds, Tool
from .stream import Stream
from .vocabulary import Detokenizer

__all__ = [
    "Alternatives",
    "CallPiece",
    "Catalogue",
    "Checked",
    "Choice",
    "Constraint",
    "Detokenizer",
    "JsonObject",
    "JsonSchema",
    "Logprob",
    "Message",
    "Model",
    "NamedTool",
    "Occasion",
    "OneOf",
    "Regex",
    "Reply",
    "Request",
    "RequestError",
    "Stream",
    "StructuralTags",
    "TokenIds",
    "Tool",
    "Usage",
]
