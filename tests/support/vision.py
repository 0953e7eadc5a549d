"""A tiny random SmolVLM that can be served, pictures for it, and transformers as its oracle."""

import base64
import json
from io import BytesIO

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

from runtime_host.kit.images import save_tiny_vision_model

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
"""Like many, it takes only lists of parts."""
TILE_ROWS = 16


def vision_model(folder, model_type="idefics3"):
    file = save_tiny_vision_model(folder, model_type) / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": TEMPLATE}))
    return folder


def picture(seed=0, size=(90, 41)):
    """Patches of colour, with soft edges."""
    colours = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def encoded(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{encoded(image)}"


def parts(*content, detail=None):
    """Text and images, as OpenAI's chat has them."""
    return [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_url", "image_url": {"url": data_url(each), "detail": detail}}
        for each in content
    ]


def asking(*content, detail=None):
    return [{"role": "user", "content": parts(*content, detail=detail)}]


def oracle_inputs(folder, content, rows=TILE_ROWS, **options):
    """What transformers makes of one user's turn of text and images."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    shown = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in content]
    turn = {"role": "user", "content": shown}
    text = tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, rows)
    images = [each for each in content if not isinstance(each, str)]
    return processor(images=[images], text=text, add_special_tokens=False, return_tensors="pt", **options)


def oracle_logprobs(folder, inputs, reply):
    """In float32, with a row for each token of the reply."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.tensor([[*inputs["input_ids"][0].tolist(), *reply[:-1]]])
    with torch.no_grad():
        logits = model(tokens, pixel_values=inputs["pixel_values"], logits_to_keep=len(reply)).logits
    return logits[0].log_softmax(-1).numpy()
