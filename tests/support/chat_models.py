"""Tiny random models with a tokenizer and a chat template, which can be served."""

from .formats import CONTROL, TAG, template_source
from .text_models import TEMPLATE, save_text_model
from .tiny_models import save_tiny_model

# Its generation prompt opens a thought, which the history then leaves out.
FORGETFUL = TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")


def chat_model(folder, architecture, template=None, dtype="bfloat16", **config):
    source = template_source(template) if template else FORGETFUL
    save_text_model(folder, template=source, special=set(CONTROL.findall(source)), added=set(TAG.findall(source)))
    (folder / "generation_config.json").rename(kept := folder / "kept")
    save_tiny_model(folder, architecture, dtype=dtype, vocab_size=352, max_position_embeddings=4096, **config)
    kept.replace(folder / "generation_config.json")
    return folder
