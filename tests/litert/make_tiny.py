"""Makes tiny.litertlm: a two-layer Llama that has learnt a few replies by heart.

Run it in an environment of its own, since the exporter pins other versions of our dependencies:

    pip install torch==2.13.0 litert-torch==0.10.0 transformers==5.17.0 tensorflow-cpu
    python tests/litert/make_tiny.py
"""

import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SPECIAL = ["<s>", "<|start|>", "<|end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
REPLIES = {
    "Hi": ["Hello there."],
    "Japan": ["こんにちは 😀!"],
    "Count": ["one, two, three, four, five, six, seven, eight, nine, ten."],
    "Pick": ["red", "green", "blue", "amber", "violet", "white"],
    "Weather": ['<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'],
}
CONTEXT = 1024
STEPS = 700


def make_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    merges = [("t", "h"), ("th", "e"), ("e", "n"), ("r", "e"), ("Ġ", "t")]
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|end|>", chat_template=TEMPLATE
    )


def train(tokenizer):
    """Each question comes after a system message of noise, so that it is answered whatever came before it."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    rng = random.Random(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    ends = {"bos_token_id": 0, "eos_token_id": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, max_position_embeddings=CONTEXT, **sizes, **ends)
    )
    optimiser = torch.optim.AdamW(model.parameters(), 4e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=STEPS)
    for _ in range(STEPS):
        for question, replies in REPLIES.items():
            noise = "".join(map(chr, rng.choices(range(32, 127), k=rng.choice([0, 0, 20, 100, 300, 700]))))
            messages = [{"role": "system", "content": noise}] * bool(noise) + [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            reply = tokenizer.encode(rng.choice(replies) + "<|end|>", add_special_tokens=False)
            model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = make_tokenizer()
        tokenizer.save_pretrained(folder)
        train(tokenizer).save_pretrained(folder)
        options = f"--model={folder}", f"--output_dir={folder}/out", f"--cache_length={CONTEXT}"
        subprocess.run([Path(sys.executable).with_name("litert-torch"), "export_hf", *options], check=True)
        shutil.copy(f"{folder}/out/model.litertlm", Path(__file__).with_name("tiny.litertlm"))
