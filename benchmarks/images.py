"""The time to the first token of a reply about an image, beside transformers; or how far the two's logprobs differ."""

import time
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from threading import Thread

import click
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

import runtime_host
from runtime_host.spec import available_threads

QUESTION = "What is in this image?"


def asking(file, detail, before="", after=QUESTION):
    content = [{"type": "image", "image": file, "detail": detail}, {"type": "text", "text": after}]
    return [{"role": "user", "content": [{"type": "text", "text": before}] * bool(before) + content}]


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class Peer:
    def __init__(self, folder, dtype):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), self.tokenizer, 64)
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, dtype))

    @torch.inference_mode()
    def logprobs(self, file, detail, reply=()):
        """A row for each token of the reply, and one more."""
        text = self.tokenizer.apply_chat_template(asking(file, detail), tokenize=False, add_generation_prompt=True)
        images, split = [[Image.open(file)]], detail != "low"
        inputs = self.processor(images=images, text=text, do_image_splitting=split, return_tensors="pt")
        tokens = torch.tensor([[*inputs["input_ids"][0].tolist(), *reply]])
        logits = self.model(tokens, pixel_values=inputs["pixel_values"], logits_to_keep=len(reply) + 1).logits
        return logits[0].float().log_softmax(-1)


def race(model, peer, file, detail, rounds):
    ask, times = partial(model.chat, max_tokens=1, temperature=0), {}
    ask(asking(file, "low")), peer and peer.logprobs(file, "low")
    for salt in map(str, range(rounds)):
        for name, messages in {
            "a new image": asking(file, detail),
            "its encoding cached": asking(file, detail, before="Look."),
            "its prefix cached": asking(file, detail, after="Describe it."),
        }.items():
            times.setdefault(name, []).append(seconds(partial(ask, messages, cache_salt=salt)))
        if peer:
            times.setdefault("transformers", []).append(seconds(partial(peer.logprobs, file, detail)))
    print(f"{ask(asking(file, detail), cache_salt='0').usage.prompt_tokens} tokens")
    for name, each in times.items():
        print(f"{name:20} {median(each):7.3f} s")


def pauses(model, file, detail):
    """Those between the tokens of one reply, while an image is read for another."""
    reader, moments = Thread(target=partial(model.chat, asking(file, detail), max_tokens=1, cache_salt="new")), []
    for number, _ in zip(count(), model.stream_complete("Once", ignore_eos=True, logprobs=0)):
        reader.start() if not number else None
        moments.append(time.perf_counter())
        if not reader.is_alive():
            break
    gaps = [later - earlier for earlier, later in pairwise(moments)]
    print(f"a neighbour's pauses {median(gaps):7.3f} s, and at most {max(gaps):.3f} s")


def fidelity(model, peer, file, detail):
    [choice] = model.chat(asking(file, detail), max_tokens=32, temperature=0, logprobs=5).choices
    tokens = [each.token for each in choice.logprobs]
    rows = peer.logprobs(file, detail, tokens[:-1])
    pairs = zip(choice.logprobs, rows, strict=True)
    errors = [abs(other.logprob - row[other.token].item()) for each, row in pairs for other in each.alternatives]
    agreed = (rows.argmax(-1) == torch.tensor(tokens)).sum()
    print(f"{choice.text!r}\n{agreed} of {len(tokens)} tokens are transformers' likeliest")
    print(f"the five largest logprobs differ by {sum(errors) / len(errors):.5f}, and at most {max(errors):.5f}")


@click.command(help=__doc__)
@click.argument("file", type=Path)
@click.option("--model", "name", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option("--detail", type=click.Choice(["high", "low"]), default="high")
@click.option("--quantize", type=click.Choice(["q8_0", "q4_0"]))
@click.option("--peer", "dtype", type=click.Choice(["bfloat16", "float32", "none"]), default="bfloat16")
@click.option("--rounds", default=3)
@click.option("--logprobs", is_flag=True, help="Compare logprobs, and time nothing.")
def main(file, name, detail, quantize, dtype, rounds, logprobs):
    torch.set_num_threads(available_threads())
    with runtime_host.load(name, backend="cpu_amx", quantize=quantize, draft="off") as model:
        peer = None if dtype == "none" else Peer(model.artifact.path, dtype)
        if logprobs:
            return fidelity(model, peer, file, detail)
        race(model, peer, file, detail, rounds)
        return pauses(model, file, detail)


if __name__ == "__main__":
    main()
