"""How each format lays out a matrix, and multiplies by it.

A matrix is cut into *panels* of 32 outputs, and a panel into *blocks* of 32 inputs. Within a block, the 32 outputs
lie side by side, each with the few inputs that one lane multiplies at once. So a product reads memory straight
through, and never adds across lanes: each output is summed in the order of its inputs, however many rows there are.

The other operand is *encoded* rows, in groups of up to `tile_rows`: the group's first block of each row, then the
second, and so on. A tile reads those straight through as well.
"""

from runtime_host.spec import FLOAT_TYPES, Format

from ..jit.isa import Isa
from .amx import AmxFloatForm, AmxQuantisedForm
from .base import MOST_TILE_ROWS, Form, blocks_for
from .floats import FloatForm
from .quantised import QuantisedForm, ScaledInputsForm

__all__ = ["MOST_TILE_ROWS", "FloatForm", "Form", "QuantisedForm", "ScaledInputsForm", "blocks_for", "form_for"]


def form_for(isa: Isa, format: Format) -> Form:
    if format in FLOAT_TYPES:
        return AmxFloatForm(isa) if isa.amx and format == "bf16" else FloatForm(isa, format)
    return AmxQuantisedForm(isa, format) if isa.amx else QuantisedForm(isa, format)
