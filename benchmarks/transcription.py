"""Transcription in Q8_0 against faster-whisper in int8: both greedy, on the same cores, taking turns.

python benchmarks/transcription.py CLIPS --peer PYTHON CONVERTED [--model MODEL] [--minutes N] [--at-once N]

CLIPS is a folder with a transcripts.jsonl, whose lines have a `file` and its `text`. They are timed one by one, or
with --minutes, joined by pauses into one file of that length. PYTHON is an interpreter that has faster-whisper, and
CONVERTED is the model in its format. A turn runs from the file's path to its text.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

Transcribe = Callable[[list[Path]], list[str]]


def be_the_peer(model: str, threads: str) -> None:
    from faster_whisper import WhisperModel

    whisper = WhisperModel(model, "cpu", compute_type="int8", cpu_threads=int(threads))
    for line in sys.stdin:
        files, settings = json.loads(line)
        found = (whisper.transcribe(file, beam_size=1, temperature=0, **settings)[0] for file in files)
        print(json.dumps(["".join(segment.text for segment in segments) for segments in found]), flush=True)


@contextmanager
def peer(python: str, model: str, threads: int, settings: dict[str, object]) -> Iterator[Transcribe]:
    command = [python, __file__, "--be-the-peer", model, str(threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def transcribe(files: list[Path]) -> list[str]:
            print(json.dumps([[*map(str, files)], settings]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield transcribe


def samples_of(file: Path) -> bytes:
    from runtime_host.chat.audio import Recording

    with file.open("rb") as opened:
        (recording := Recording(opened)).decode_to(sys.maxsize)
        return recording.take(0, recording.decoded).tobytes()


def joined(clips: dict[Path, str], minutes: float, file: Path) -> dict[Path, str]:
    texts = []
    with wave.open(str(file), "wb") as out:
        out.setparams((1, 2, 16000, 0, "NONE", ""))
        for clip, pause in zip(itertools.cycle(clips), itertools.cycle((0.3, 0.8, 0.5, 1.2, 0.4))):
            if out.getnframes() >= minutes * 60 * 16000:
                break
            out.writeframes(samples_of(clip) + bytes(2 * int(pause * 16000)))
            texts.append(clips[clip])
    return {file: " ".join(texts)}


def main() -> None:
    from runtime_host.cli.options import stay_light

    stay_light()
    import jiwer
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    import runtime_host
    from runtime_host.spec import available_threads

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--peer", nargs=2, metavar=("PYTHON", "CONVERTED"))
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--language", help="by default, both sides detect it")
    parser.add_argument("--history", action="store_true", help="show both sides their previous text")
    parser.add_argument("--kv-cache")
    parser.add_argument("--at-once", type=int, default=1, help="how many of the files our side is sent together")
    parser.add_argument("--rounds", type=int, default=3)
    given, plain = parser.parse_args(), EnglishTextNormalizer({})
    lines = map(json.loads, (given.clips / "transcripts.jsonl").read_text().splitlines())
    clips = {given.clips / line["file"]: line["text"] for line in lines}
    with ExitStack() as stack:
        folder, warm_up = Path(stack.enter_context(tempfile.TemporaryDirectory())), [*clips][-1:]
        clips = joined(clips, given.minutes, folder / "long.wav") if given.minutes else clips
        model = stack.enter_context(runtime_host.load(given.model, quantize="q8_0", kv_cache=given.kv_cache))
        pool = stack.enter_context(ThreadPoolExecutor(given.at_once))
        settings = {"language": given.language, "condition_on_previous_text": given.history}
        ours = partial(model.transcribe, fallback=False, **settings)
        sides = {"runtime-host": lambda files: [transcript.text for transcript in pool.map(ours, files)]}
        if given.peer:
            sides["faster-whisper"] = stack.enter_context(peer(*given.peer, available_threads(), settings))
        seconds, texts = {name: [] for name in sides}, {}
        for transcribe in sides.values():
            transcribe(warm_up)
        for _, (name, transcribe) in itertools.product(range(given.rounds), sides.items()):
            began = time.perf_counter()
            texts[name] = transcribe([*clips])
            seconds[name].append(time.perf_counter() - began)
        length = sum(len(samples_of(file)) for file in clips) / 32000
    print(f"{given.model}, {len(clips)} files, {length:.0f} s of audio, median of {given.rounds}")
    medians = [statistics.median(taken) for taken in seconds.values()]
    for name, median in zip(sides, medians, strict=True):
        errors = jiwer.wer([*map(plain, clips.values())], [*map(plain, texts[name])])
        print(f"{name:15} {median:7.3f} s  {length / median:6.1f} x real time  word error rate {errors:.2%}")
    if given.peer:
        print(f"faster-whisper / runtime-host {medians[1] / medians[0]:.2f}")


if __name__ == "__main__":
    be_the_peer(*sys.argv[2:]) if sys.argv[1:2] == ["--be-the-peer"] else main()
