"""Text in and text out: the one Request and the one Stream that every protocol shares."""

from .catalogue import Catalogue
from .checked import Checked, RequestError
from .constraints import Constraint, Grammar, JsonObject, JsonSchema, OneOf, Regex, StructuralTags
from .events import CallPiece, Choice, Logprob, Reply, Usage
from .loading import AdapterSource, Recipe
from .model import Model
from .request import Alternatives, Message, NamedTool, Occasion, Request, TokenIds, Tool
from .stream import Stream
from .vocabulary import Detokenizer

__all__ = [
    "AdapterSource",
    "Alternatives",
    "CallPiece",
    "Catalogue",
    "Checked",
    "Choice",
    "Constraint",
    "Detokenizer",
    "Grammar",
    "JsonObject",
    "JsonSchema",
    "Logprob",
    "Message",
    "Model",
    "NamedTool",
    "Occasion",
    "OneOf",
    "Recipe",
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
