"""A tiny SmolVLM under the scheduler, with transformers as the oracle."""

import pickle
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import Idefics3ImageProcessorPil

from runtime_host.chat.gallery import Picture, with_stand_ins
from runtime_host.chat.pixels import cut
from runtime_host.kit.tiny import save_tiny_model
from runtime_host.models import load_model
from runtime_host.models.idefics3 import Processor
from runtime_host.scheduler import Job, Scheduler
from runtime_host.serving.disk import DiskTier
from runtime_host.serving.shelf import Shelf
from runtime_host.spec import Finish, Generation, LoadError, Media, Sampling, Strategy
from support.engines import Driver, collect, cpu_engine, finish
from support.vision import oracle_inputs, oracle_logprobs, picture, vision_model

SAMPLED = Generation(40, Sampling(temperature=1, repetition_penalty=1.2), sampling_seed=5, alternatives=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def engine(folder):
    with closing(cpu_engine(folder)) as engine:
        yield Driver(engine)


def job_of(engine, folder, number, *content, generation=SAMPLED, **fields):
    images = [each for each in content if not isinstance(each, str)]
    pictures = [Picture(tiling := engine.media_probe(each.size, False), cut(each, tiling)) for each in images]
    tokens, tiles = with_stand_ins(oracle_inputs(folder, content)["input_ids"][0].tolist(), pictures)
    return Job(number, tokens, generation, tiles=tiles, **fields)


@pytest.mark.parametrize("model_type", ["idefics3", "smolvlm"])
def test_logits_match_transformers(tmp_path, model_type):
    folder, content = vision_model(tmp_path, model_type), ["Is", picture(), "like", picture(1, (20, 77)), "?"]
    with closing(cpu_engine(folder)) as engine:
        job = job_of(engine, folder, 1, *content, generation=Generation(4, alternatives=20))
        reply = Driver(engine).schedule([job])[1].tokens
    wanted = oracle_logprobs(folder, oracle_inputs(folder, content), [drawn.token for drawn in reply])
    for drawn, row in zip(reply, wanted, strict=True):
        tokens, logprobs = zip(*drawn.alternatives, strict=True)
        np.testing.assert_allclose(logprobs, row[list(tokens)], atol=2e-4)


@pytest.mark.parametrize("edge", [64, 200, 256])
def test_tiles_are_those_of_transformers(edge):
    sizes = {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": 64}}
    for size in (1, 1), (64, 64), (451, 300), (300, 451), (129, 128), (1000, 3), (2, 900), (333, 167):
        for brief in False, True:
            tiles = cut(image := picture(size=size), Processor(**sizes).tiling(1, 0, size, brief))
            theirs = Idefics3ImageProcessorPil(
                **sizes, do_image_splitting=not brief, do_rescale=False, do_normalize=False
            )
            [wanted] = theirs([[image]], return_tensors="np")["pixel_values"]
            assert [tile.pixels for tile in tiles] == [
                each.transpose(1, 2, 0).astype("u1").tobytes() for each in wanted
            ]


def test_the_bits_are_the_same_batched_drafted_and_preempted(folder, engine):
    jobs = [job_of(engine, folder, number, picture(number % 3), "x" * number) for number in range(5)]
    jobs.append(Job(5, [7, 8, 9], SAMPLED))
    alone = {}
    for job in jobs:
        alone |= engine.schedule([job])
        engine.cache_evict(10**6, 0)
    assert len({tuple(emit.tokens) for emit in alone.values()}) == len(jobs)
    with closing(cpu_engine(folder, 1, context=256, kv_tokens=384)) as small:
        scheduler, emits = Scheduler(small, small.strategy_register(Strategy("self_draft")).slot), {}
        for job in jobs:  # Each displaces the last, in the midst of its image.
            scheduler.submit(job._replace(priority=job.id))
            for _ in range(4):
                collect(emits, (update.emit for update in scheduler.step()))
        assert finish(scheduler, 3, emits) == alone and scheduler.news.preempted > 1
        assert small.memory().held == 0


def test_an_adapter_reads_images_as_its_merged_model_does(folder, engine, tmp_path):
    name, rng = "model.text_model.layers.0.mlp.down_proj", np.random.default_rng(0)
    down, up = (rng.standard_normal(shape, np.float32) / 4 for shape in ((2, 96), (64, 2)))
    pairs = {f"base_model.model.{name}.lora_{part}.weight": each for part, each in zip("AB", (down, up), strict=True)}
    save_file(pairs, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    weights = load_file(file := vision_model(tmp_path / "merged") / "model.safetensors")
    save_file(weights | {f"{name}.weight": weights[f"{name}.weight"] + up @ down}, file)
    generation = Generation(1, alternatives=0, adapter=engine.lora_load([tmp_path])[0].handle)
    [drawn] = engine.schedule([job_of(engine, folder, 1, picture(), generation=generation)])[1].tokens
    [wanted] = oracle_logprobs(file.parent, oracle_inputs(folder, [picture()]), [drawn.token])
    assert drawn.logprob == pytest.approx(wanted[drawn.token], abs=2e-4)


def test_a_job_carries_all_that_another_engine_needs_to_resume_it(folder, engine):
    whole = engine.schedule([job := job_of(engine, folder, 1, picture())])[1].tokens
    with closing(cpu_engine(folder)) as other:
        resumed = pickle.loads(pickle.dumps(job._replace(reply=[drawn.token for drawn in whole[:9]])))
        assert Driver(other).schedule([resumed])[1].tokens == whole[9:]


def test_encoding_is_in_pieces_and_decoding_goes_on_in_each(folder):
    with closing(cpu_engine(folder, max_lanes=2)) as opened:
        scheduler = Scheduler(engine := Driver(opened))
        scheduler.submit(Job(1, [7], Generation(200)))
        scheduler.step()
        scheduler.submit(job := job_of(engine, folder, 2, picture()))
        finish(scheduler, 8)
    encoding = [plan for plan in engine.plans if plan.errands]
    assert len(encoding) >= len(job.tiles) == 7 and all(plan.decodes == [(1, 1)] for plan in encoding)


def test_a_tile_is_encoded_once_for_each_namespace_and_not_at_all_under_a_cached_prefix(folder, engine):
    def ticks(*content, namespace=""):
        start = len(engine.plans)
        engine.schedule([job_of(engine, folder, 1, *content, generation=Generation(1, namespace=namespace))])
        return sum(bool(plan.errands) for plan in engine.plans[start:])

    assert ticks(picture(), "a") == 7
    assert ticks(picture(), "b") == 0
    assert ticks("Look:", picture()) == 1
    assert ticks(picture(), "a", namespace="other") == ticks(picture(1), "a") == 7


def test_a_cancelled_or_faulty_job_leaves_nothing_open(folder, engine):
    scheduler, job = Scheduler(engine), job_of(engine, folder, 1, picture())
    scheduler.submit(job)
    scheduler.step()
    scheduler.cancel(1)
    assert len(engine.plans[-1].cancels) == 6 and not scheduler.busy
    scheduler.submit(job._replace(tiles=[*job.tiles[:-1], (job.tiles[-1][0], Media((1, 1), b"rgb", 16))]))
    [emit] = finish(scheduler).values()
    assert emit.finish == Finish.ERROR and "32 by 32" in emit.error and engine.memory().held == 0


def test_the_disk_tier_tells_images_apart(folder, tmp_path):
    def run(seed):
        with closing(cpu_engine(folder)) as engine, closing(DiskTier(engine, Shelf(tmp_path, 1 << 30))) as tier:
            scheduler, updates = Scheduler(engine, tier=tier), []
            scheduler.submit(job := job_of(engine, folder, 1, picture(seed), "x" * 20))
            while scheduler.busy:
                updates += scheduler.step()
        return [update.emit.tokens for update in updates], updates[0].cached_tokens > job.tiles[0][0]

    (first, _), (other, wrongly), (again, restored) = run(0), run(1), run(0)
    assert first == again != other and restored and not wrongly


def test_a_text_model_says_that_it_reads_no_images(tmp_path):
    with closing(cpu_engine(save_tiny_model(tmp_path))) as engine:
        assert "reads only text" in engine.describe().capability("images")


def test_a_folder_needs_its_processors_settings(tmp_path):
    (file := vision_model(tmp_path) / "preprocessor_config.json").write_text('{"max_image_size": {"longest_edge": 9}}')
    with pytest.raises(LoadError, match="max_image_size should be 32"):
        load_model(tmp_path)
    file.unlink()
    with pytest.raises(LoadError, match=r"cannot read .*preprocessor_config\.json"):
        load_model(tmp_path)
