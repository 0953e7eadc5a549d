"""Where images land in a prompt, whatever the template's habits."""

import json

import pytest

from runtime_host.chat import Request, RequestError
from runtime_host.chat.defaults import read_model_text
from runtime_host.chat.gallery import Picture, expanded
from runtime_host.chat.template import Template
from runtime_host.spec import Artifact, Tiling
from support.text_models import save_text_model, spell, user
from support.vision import asking, picture

PARTS = "{% for part in message.content %}{{ '<image>\\n' if part.type == 'image' else part.text }}{% endfor %}"
EITHER = "{% if message.content is string %}{{ message.content }}{% else %}" + PARTS + "{% endif %}"


def prompt(folder, content, messages, turns="messages"):
    """Each image stands as its number. The template is kept where a processor keeps it."""
    save_text_model(folder, template=None, special=["<image>"])
    source = "{% for message in " + turns + " %}" + content + "|{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    tokenizer, request = read_model_text(Artifact(folder)).tokenizer, Request.parse({"messages": messages})
    template, [token] = Template(tokenizer, tokenizer.chat_template), spell(folder, "<image>")
    pictures = {each.mark: Picture(Tiling([], 0, [], f"[{n}]", token)) for n, each in enumerate(request.images)}
    return expanded(template.render(request), pictures, tokenizer.backend_tokenizer, template.controls)[0]


@pytest.mark.parametrize(("content", "gap"), [(PARTS, "\n"), (EITHER, "\n"), ("{{ message.content | upper }}", "")])
def test_images_keep_their_places_among_the_text(tmp_path, content, gap):
    messages = [*asking("1", "2", picture(), picture(), "3"), {"role": "assistant", "content": "4"}, *asking(picture())]
    assert prompt(tmp_path, content, messages) == f"1\n2[0]{gap}[1]{gap}3|4|[2]{gap}|"


def test_an_image_follows_its_turn_and_is_never_dropped(tmp_path):
    messages = [*asking(picture()), {"role": "assistant", "content": "4"}, *asking(picture())]
    assert prompt(tmp_path, EITHER, messages, "messages | reverse") == "[1]\n|4|[0]\n|"
    with pytest.raises(RequestError, match="leaves out"):
        prompt(tmp_path, EITHER, [*messages[:2], *user("5")], "messages[-2:]")
