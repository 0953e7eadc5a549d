"""Decode steps that are started before the last one has ended, so that the host works while the Device does.

A step names its tokens as the last step's draws, which the host has not seen yet. To a lane, the later steps are drafts
that are always right, so whatever ran past its end is taken back as a wrong draft is.
"""

from collections.abc import Mapping, Sequence

from runtime_host.spec import Batch, Drawn, Emit, Overlapping

from .lane import Lane
from .programs import Programs


def steps_ahead(lanes: Sequence[Lane]) -> int:
    """How many steps' draws can be described now. Masks and penalties need the tokens before them."""
    if any(lane.guide or lane.generation.sampling.penalised for lane in lanes):
        return 1
    steps = [lane.end - len(lane.tokens) for lane in lanes]
    return min(steps + [max(lane.masker.unmasked_steps, 1) for lane in lanes if lane.masker])


def run_ahead(
    programs: Programs, program: Overlapping, lanes: Sequence[Lane], steps: int, emits: Mapping[int, Emit]
) -> int:
    """Returns how many steps it ran, which are fewer if a lane stops."""
    generations, count = [lane.generation for lane in lanes], len(lanes)
    drawn: list[Sequence[Drawn]] = []
    waits = []
    for step in range(steps):
        segments = [lane.state.segment(lane.position + step, int(not step), int(step > 0)) for lane in lanes]
        tokens = [~index if step else lane.tokens[-1] for index, lane in enumerate(lanes)]
        draws = [lane.draw_after([0] * step, lane.generation.alternatives) for lane in lanes]
        waits.append(program.start(programs.completed(Batch(segments, tokens, range(count), draws), generations)))
        if step:
            drawn.append(waits[-2]().drawn)
            if any(
                new.token < 0 or new.token in its.stop_tokens for new, its in zip(drawn[-1], generations, strict=True)
            ):
                break
    drawn.append(waits[-1]().drawn)
    for lane, results in zip(lanes, zip(*drawn, strict=True), strict=True):
        lane.advance(1, [result.token for result in results[:-1]], results, emits[lane.id])
    return len(drawn)
