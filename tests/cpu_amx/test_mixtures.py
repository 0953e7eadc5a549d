"""Phases whose sizes are found during the step, as those of experts are."""

from runtime_host.executor.lowering import compile_graph
from runtime_host.models import load_model
from runtime_host_cpu_amx.device import CpuDevice
from support.running import MOST_ROWS, Sequences, random_tokens
from support.tiny_models import save_tiny_model


def test_threads_that_come_late_change_nothing(tmp_path):
    """There are more threads than cores, so some join a step many layers after it began."""
    model = load_model(save_tiny_model(tmp_path, "qwen3_5_moe", num_hidden_layers=8, layer_types=None, num_experts=24))
    prompts, results = [random_tokens(length, seed=length) for length in (90, 50, 70)], set()
    for threads in (1, 3, 16):
        device = CpuDevice(threads)
        try:
            program = compile_graph(model.decoder, device, MOST_ROWS, MOST_ROWS)
            state = Sequences(device, model.spaces, len(prompts))
            results |= {b"".join(map(bytes, state.run(program, prompts, chunk))) for chunk in (1, 3, 80)}
        finally:
            device.close()
    assert len(results) == 1
