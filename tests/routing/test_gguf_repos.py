"""Which of a repository's GGUF files a label chooses."""

import pytest

from runtime_host.routing.gguf_repos import gguf_models, labelled

SIDECARS = ["mmproj-Q4_K_M", "m.mmproj-Q4_K_M", "m-eagle3-Q4_K_M", "imatrix_unsloth", "m-imatrix", "MTP/mtp-m-Q4_K_M"]
SIDECARS += [f"{kind}-m-Q4_K_M" for kind in ("eagle3", "dflash", "dspark", "mtp", "DFlash")]
SHARDS = ["Q4_K_M/m-Q4_K_M-00001-of-00002", "Q4_K_M/m-Q4_K_M-00002-of-00002"]


@pytest.mark.parametrize(
    ("names", "label", "chosen"),
    [
        (["m-BF16", "m-Q4_K_M", "m-Q4_K_S", "m-Q8_0"], "", ["m-Q4_K_M"]),
        (["m-BF16", "m-Q4_K_M"], "latest", ["m-Q4_K_M"]),
        (["m-BF16", "m-Q8_0"], "", ["m-Q8_0"]),
        (["m-Q6_K", "m-Q5_K_M"], "", ["m-Q5_K_M"]),
        (["m-UD-Q4_K_M", "m-Q4_K_M", "m-UD-Q4_K_XL"], "", ["m-Q4_K_M"]),
        (["m-UD-Q4_K_M", "m-Q4_K_M"], "Q4_K_M", ["m-Q4_K_M"]),
        (["m-UD-Q4_K_M", "m-Q4_K_M"], "ud-q4_k_m", ["m-UD-Q4_K_M"]),
        (["m-UD-Q4_K_M", "m-Q8_0"], "Q4_K_M", ["m-UD-Q4_K_M"]),
        (["m.i1-Q4_K_M", "m.Q4_K_M", "old/m.Q4_K_M"], "Q4_K_M", ["m.Q4_K_M"]),
        (["m-fp16", "m-q4_k_m"], "", ["m-q4_k_m"]),
        (["m-Q4_K_M-imat", "m-Q8_0-imat"], "Q4_K_M", ["m-Q4_K_M-imat"]),
        (["m-MTP-Q4_K_M", "m-MTP-Q8_0"], "", ["m-MTP-Q4_K_M"]),
        (["m-mtp-Q4_K_M", "m-mtp-Q8_0"], "", ["m-mtp-Q4_K_M"]),
        (["m-BF16", "m-F16"], "F16", ["m-F16"]),
        (["m-IQ4_XS", "m-Q4_K_M"], "Q4_K", []),
        (["m-Q4_K_M", "m-Q8_0"], "M-Q8_0.GGUF", ["m-Q8_0"]),
        (["a-Q4_K_M", "b-Q4_K_M"], "", ["a-Q4_K_M", "b-Q4_K_M"]),
        ([*SHARDS, "m-Q8_0"], "", ["Q4_K_M/m-Q4_K_M"]),
        ([SHARDS[0], "m-Q8_0"], "", ["m-Q8_0"]),
        ([*SIDECARS, "m-Q4_K_M"], "Q4_K_M", ["m-Q4_K_M"]),
        ([*SIDECARS, "m-Q8_0"], "", ["m-Q8_0"]),
        ([*SIDECARS, "z-Q6_K"], "", ["z-Q6_K"]),
    ],
)
def test_a_label_chooses_the_plain_model(names, label, chosen):
    assert labelled(gguf_models(["README.md", *(f"{name}.gguf" for name in names)]), label) == chosen
