"""The checks themselves, run in this process with fixed seeds."""

import pickle
from contextlib import closing

import pytest

from runtime_host import spec
from runtime_host.executor.lowering import lower, with_spaces
from runtime_host.kit.tiny import save_tiny_model
from runtime_host.models import load_model
from runtime_host.verify.checks import Checker
from runtime_host.verify.miniature import VOCABULARY, miniature
from runtime_host.verify.reference import ReferenceDevice
from runtime_host.verify.signatures import check_names
from runtime_host.verify.specimens import specimens
from runtime_host_cpu_amx.device import CpuDevice
from support import tiny_models
from support.faulty import DEVICES


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(save_tiny_model(tmp_path_factory.mktemp("model")))


def checks(device, graph, kind="", seed=0):
    checker = Checker(device, pickle.loads(pickle.dumps(miniature(graph, seed))), seed)
    return {name: checker.check(name) for name in check_names(graph) if name.startswith(kind)}


def failed(found):
    return {name.partition("(")[0] for name, check in found.items() if check.status == "fail"}


@pytest.mark.parametrize(
    ("fault", "kernel", "quantize"),
    [
        ("scaled", "Linear", None),
        ("scaled", "Linear", "bf16"),
        ("scaled", "Linear", "q8_0"),
        ("one_value", "Linear", "q8_0"),
        ("half_precision", "Reduce", None),
        ("softmax_scale", "Attend", None),
        ("forgetful", "Attend", None),
        ("stale", "Attend", None),
        ("half_a_page", "Step", None),
        ("crossed", "Step", None),
        ("no_mask", "Sample", None),
        ("no_top_p", "Sample", None),
        ("own_noise", "Sample", None),
        ("penalises_the_prompt", "Sample", None),
    ],
)
def test_a_subtly_wrong_kernel_fails(model, fault, kernel, quantize):
    """`scaled` is out by 0.02%, far less than bf16 or q8_0 rounds by."""
    for name, outcome in (fault, {kernel}), ("sampler", set()):
        device = DEVICES[name]()
        assert (
            failed(checks(device, lower(model.sampler if device.ops else model.decoder, device, quantize), kernel))
            == outcome
        )


@pytest.mark.parametrize(("fault", "kernel"), [("wide_window", "Attend"), ("no_rollback", "Scan")])
def test_windows_and_rollback_are_exercised(fault, kernel):
    device = DEVICES[fault]()
    assert any(failed(checks(device, graph, kernel)) for graph in specimens(device))


@pytest.mark.parametrize(
    ("fault", "reading", "writing"),
    [("sound", set(), set()), ("short_sighted", {"Attend"}, set()), ("stores_wrongly", {"Attend", "Step"}, {"Step"})],
)
def test_each_side_of_cross_attention_is_checked_alone(fault, reading, writing):
    space, (x, y) = spec.KVSpace("cross", 2, 2, 16, "f32"), (spec.Input(name, 32) for name in "xy")
    reader = spec.Graph({"out": spec.Attend(x, space, 1, 0.25, causal=False)})
    writer = spec.Graph({}, (spec.Store(x, y, space, 1),))
    assert [failed(checks(DEVICES[fault](), graph)) for graph in (reader, writer)] == [reading, writing]


def test_a_fault_that_only_the_whole_step_has_fails_only_there(model):
    device = DEVICES["fused"]()
    assert failed(checks(device, lower(model.decoder, device))) == {"Step"}


def test_one_bit_that_depends_on_the_batch_is_accurate_but_not_invariant(model):
    device = DEVICES["unsteady"]()
    found = checks(device, lower(model.decoder, device))
    assert not failed(found)
    assert {name.partition("(")[0] for name, check in found.items() if not check.invariant} == {"Linear", "Step"}


@pytest.mark.parametrize(("quantize", "kv_cache"), [("bf16", "bf16"), ("q4_0", "turboquant_q4")])
def test_right_kernels_stay_well_within_their_tolerances_on_any_draw(model, quantize, kv_cache):
    with closing(CpuDevice(1)) as device:
        graph = lower(with_spaces(model, format=kv_cache).sampler, device, quantize)
        for seed in range(4):
            for name, check in checks(device, graph, seed=seed).items():
                assert check.error < 0.75 * check.tolerance and check.invariant, name


def test_the_specimens_hold_every_op_and_format():
    class Omnivore(ReferenceDevice):
        ops = frozenset(kind for kind in vars(spec).values() if isinstance(kind, type) and issubclass(kind, spec.Op))
        formats = frozenset(spec.BLOCKS)

    ops = [op for device in (Omnivore(), ReferenceDevice()) for graph in specimens(device) for op in graph.ops]
    assert {type(op) for op in ops} == Omnivore.ops - {spec.Op}
    assert {op.weight.format for op in ops if isinstance(op, spec.Linear)} == Omnivore.formats
    assert {op.space.format for op in ops if isinstance(op, spec.Attend)} >= {"f32", "q8_0", *spec.CODED_FORMATS}


def test_the_sampling_specimen_embeds_every_token_that_it_can_draw():
    class Sampler(ReferenceDevice):
        ops = frozenset({spec.Sample})

    (graph,) = (graph for graph in specimens(Sampler()) if graph.effects)
    small = miniature(graph, 0).graph
    assert [op.table.shape[0] for op in small.ops if isinstance(op, spec.Embed)] == [small.effects[0].logits.width]


def test_a_miniature_keeps_each_kind_of_layer_once(tmp_path):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    folder = tiny_models.save_tiny_model(
        tmp_path, "gemma3_text", num_hidden_layers=18, layer_types=kinds * 3, vocab_size=5000, sliding_window=64
    )
    graph = lower(load_model(folder).sampler, device := DEVICES["sampler"]())
    small = miniature(graph, 0)
    attention = [op for op in small.ops if isinstance(op, spec.Attend)]
    assert len(attention) <= 4 and {op.window is None for op in attention} == {True, False}
    assert set(check_names(graph)[:-1]) <= set(small.kernels)
    assert (small.vocabulary, small.graph.effects[0].logits.width) == (5000, VOCABULARY)
    assert not failed(checks(device, graph, "Step"))
