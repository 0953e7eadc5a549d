"""Tiny random models that embed or rerank, in the files of sentence-transformers, which then serves as the oracle."""

import json
import random

from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, TokenizersBackend

from runtime_host.kit.tiny import byte_tokenizer

from .tiny_models import FAMILIES, SIZES, randomise

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ENCODERS = "bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet"
SENTENCE = "Tea is grown on steep hills, and the ROCKET left its pad at dawn; naïve 猫 cats slept through all 12 of it."


def mixed_texts(count, longest):
    """Up to `longest` words each."""
    rng, words = random.Random(0), SENTENCE.split()
    return [" ".join(rng.choices(words, k=1 + rng.randrange(longest) // rng.choice((1, 4)))) for _ in range(count)]


def write(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def save_embedder(folder, model_type, pooling="mean", *after, positions=160, **switches):
    """`pooling` is a mode or several; None leaves modules.json out, and "score" makes a cross-encoder.

    `after` are more modules: "Normalize", or one of sentence-transformers' own that has weights.
    """
    sizes = {name: SIZES[name] for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
    inner = {"hidden_dim" if model_type == "distilbert" else "intermediate_size": SIZES["intermediate_size"]}
    fields = sizes | inner if model_type in ENCODERS else SIZES | FAMILIES.get(model_type.removesuffix("_text"), {})
    fields |= {"vocab_size": 259, "max_position_embeddings": positions, "pad_token_id": 1, "num_labels": 1}
    loader = AutoModelForSequenceClassification if pooling == "score" else AutoModel
    randomise(loader.from_config(AutoConfig.for_model(model_type, **fields))).save_pretrained(folder)
    tokenizer = byte_tokenizer(["<s>", "</s>", "<pad>"])
    pair = "<s> $A </s> $B:1 </s>:1" if model_type == "bert" else "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [("<s>", 256), ("</s>", 257)])
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (model_type == "bert")]
    settings = {
        "pad_token": "<pad>",
        "eos_token": "</s>",
        "model_max_length": positions - 2,
        "model_input_names": names,
    }
    TokenizersBackend(tokenizer_object=tokenizer, **settings).save_pretrained(folder)
    if pooling in (None, "score"):
        return folder
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    write(folder / "1_Pooling/config.json", {"embedding_dimension": 64, "pooling_mode": pooling, **switches})
    for number, module in enumerate(after, 2):
        kind = module if isinstance(module, str) else type(module).__name__
        modules.append((f"{number}_{kind}", kind))
        if not isinstance(module, str):
            (folder / modules[-1][0]).mkdir()
            randomise(module, number).save(str(folder / modules[-1][0]))
    listed = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(modules)
    ]
    write(folder / "modules.json", listed)
    return folder
