"""Phases whose sizes are found during the step, as those of experts are."""

from contextlib import closing

from runtime_host.executor.lowering import compile_graph
from runtime_host.models import load_model
from runtime_host.spec import Batch
from runtime_host_cpu_amx.device import CpuDevice
from support.running import MOST_ROWS, Sequences, random_tokens
from support.tiny_models import save_tiny_model


def test_threads_that_come_late_change_nothing(tmp_path):
    """There are more threads than cores, so some join a step many layers after it began."""
    model = load_model(save_tiny_model(tmp_path, "qwen3_5_moe", num_hidden_layers=8, layer_types=None, num_experts=24))
    prompts, results = [random_tokens(length, seed=length) for length in (90, 50, 70)], set()
    for threads in (1, 3, 16):
        with closing(CpuDevice(threads)) as device:
            program = compile_graph(model.decoder, device, MOST_ROWS, MOST_ROWS)
            state = Sequences(device, model.spaces, len(prompts))
            results |= {b"".join(map(bytes, state.run(program, prompts, chunk))) for chunk in (1, 3, 80)}
    assert len(results) == 1


def test_a_step_with_no_picks_runs_none_of_the_last_layers_experts(tmp_path):
    model, tokens = load_model(save_tiny_model(tmp_path, "qwen3_moe", num_experts=24)), random_tokens(40)
    with closing(CpuDevice(1)) as device:
        program, state = compile_graph(model.decoder, device, MOST_ROWS, MOST_ROWS), Sequences(device, model.spaces)
        (every,) = state.run(program, [tokens])
        assert not program(Batch([state.segment(0, 0, 1)], tokens[:1])).outputs["logits"].size
        assert program(Batch([state.segment(0, 1, 39)], tokens[1:], [38])).outputs["logits"].tobytes() == bytes(
            every[-1]
        )
