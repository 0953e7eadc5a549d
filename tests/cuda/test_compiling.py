"""Every kernel compiles for real GPUs, at real models' shapes. That needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

from support.compiling import SHARED_BYTES

KERNELS = {"rows", "reduce", "multiply", "multiply_routed", "route", "choose", "enqueue", "combine", "attend", "merge"}
KERNELS |= {"convolve", "remember", "gated_delta", "adjust", "narrow", "race", "report", "project_down", "project_up"}
MOST_SPILLED = 128


@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma"), (90, "wgmma")])
def test_every_kernel_compiles_and_fits(tmp_path, capability, instruction):
    changes = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(
        [sys.executable, "-m", "support.compiling", str(capability)], env=os.environ | changes
    )
    kernels = [json.loads(line) for line in output.splitlines()]

    assert {facts["kernel"] for facts in kernels} == KERNELS
    for facts in kernels:
        assert facts["shared"] <= SHARED_BYTES[capability] and facts["spilled"] <= MOST_SPILLED, facts
        if facts["kernel"].startswith("multiply"):  # Exactness needs one kind of instruction for any number of rows.
            assert facts["products"] == [instruction], facts
        if facts["kernel"] == "attend" or facts["kernel"].startswith("multiply"):
            assert facts["products"], facts
            if facts["settings"].get("FORMAT") == "bf16":  # Or else the weights are not read ahead.
                assert not facts["narrow loads"], facts
