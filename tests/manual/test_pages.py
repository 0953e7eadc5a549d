"""What the manual points at exists: its links, and the commands, flags and extras of its examples."""

import re
import shlex
from itertools import pairwise, takewhile
from urllib.parse import unquote, urlsplit

import click
import pytest

from support.manual import PAGES, PROJECT, commands, examples, subcommand, tokens

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    titles = [text.content for opening, text in pairwise(tokens(page)) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    for token in tokens(page):
        if (target := token.attrGet("href") or token.attrGet("src")) and not (url := urlsplit(target)).scheme:
            yield (page.parent / unquote(url.path)).resolve() if url.path else page, url.fragment


def dead_links(page):
    return [(file, part) for file, part in links(page) if not file.exists() or (part and part not in anchors(file))]


def unknown_words(page):
    for command in (each for language, code in examples(page) if language == "sh" for each in commands(code)):
        if "runtime-host" in (words := shlex.split(command)):
            ours = takewhile(lambda word: word not in ("|", ">", "<"), words[words.index("runtime-host") + 1 :])
            known, rest = subcommand(list(ours))
            flags = {
                flag for each in known.get_params(click.Context(known)) for flag in each.opts + each.secondary_opts
            }
            for word in rest:
                if word.partition("=")[0] not in flags if word.startswith("--") else isinstance(known, click.Group):
                    yield word


@every_page
def test_links_resolve(page):
    assert not dead_links(page)


@every_page
def test_examples_name_real_commands_flags_and_extras(page):
    assert not list(unknown_words(page))
    for extras in re.findall(r"(?:\.|runtime-host)\[([a-z,]+)\]['\" ]", page.read_text()):
        assert set(extras.split(",")) <= set(PROJECT["optional-dependencies"])


def test_a_page_that_is_wrong_is_caught(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# The `first` one\n\n| [a](#the-first-one) | [b](#second) |\n|---|---|\n| ![c](absent.png) | `[d](code)` |\n\n"
        "```sh\nruntime-host run MODEL 'a # b\nc' \\\n  --hot && runtime-host lock forge  # --cold\n```\n"
    )
    assert dead_links(page) == [(page, "second"), (tmp_path / "absent.png", "")]
    assert list(unknown_words(page)) == ["--hot", "forge"]
