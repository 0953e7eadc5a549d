"""Draws tokens. The grid is (draws, chunks of the vocabulary), so even one row is spread over many processors.

`adjust` makes the scores, `narrow` finds where top-k and top-p cut them, `race` adds the noise, and `report` gathers
the chunks. Nothing is sorted, and no sum is atomic.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from runtime_host import spec

from .rows import table

FIELDS = constexpr(12)
"""A draw is this many float64 numbers."""
KEY_LOW, KEY_HIGH, COLDNESS, TOP_K, TOP_P, MIN_P, LISTED, GIVEN, MASK, EDITS, EDITS_END, PENALTY = map(
    constexpr, range(FIELDS)
)
MOST_LISTED = constexpr(spec.MOST_ALTERNATIVES)
REPORT = constexpr(2 + 2 * spec.MOST_ALTERNATIVES)
"""The words of a result: a token and its logprob, for the token drawn and then for each alternative."""
TURNS = constexpr(8)
"""`narrow` finds four bits of a cut in each."""
LEAST, NOBODY = constexpr(-(2**31)), constexpr(-(2**63))
LARGEST = constexpr(3.4028234663852886e38)
GOLDEN, NOISE_BITS = constexpr(spec.GOLDEN), constexpr(spec.NOISE_BITS)
(SHIFT_1, FACTOR_1), (SHIFT_2, FACTOR_2), (SHIFT_3, _) = (map(constexpr, pair) for pair in spec.MIX)


@triton.jit
def _field(draws: tensor, pick: tensor, FIELD: constexpr) -> tensor:
    return tl.load(table(draws)[1].to(tl.pointer_type(tl.float64)) + pick * FIELDS + FIELD)


@triton.jit
def _rank(x: tensor) -> tensor:
    """An int32 that sorts as the float does."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _entrant(x: tensor, token: tensor, runs: tensor) -> tensor:
    """An int64 whose maximum has the largest `x`, and of equals the lowest token."""
    return tl.where(runs, _rank(x).to(tl.int64) << 32 | (0x7FFFFFFF - token).to(tl.int64), NOBODY)


@triton.jit
def _token(entrant: tensor) -> tensor:
    return tl.where(entrant == NOBODY, -1, 0x7FFFFFFF - (entrant & 0x7FFFFFFF)).to(tl.int32)


@triton.jit
def _across(summaries: tensor, pick: tensor, other: constexpr, CHUNKS: constexpr) -> tensor:
    """A number from each of a row's chunks."""
    chunk = tl.arange(0, triton.next_power_of_2(CHUNKS))
    return tl.load(summaries + pick * CHUNKS + chunk, chunk < CHUNKS, other)


@triton.jit
def _cooled(score: tensor, peak: tensor, coldness: tensor) -> tensor:
    """The log of a token's odds against the likeliest. In halves, the widest difference does not overflow."""
    return tl.where(score > float("-inf"), (score * 0.5 - peak * 0.5) * (coldness * 2).to(tl.float32), score)


@triton.jit
def adjust(
    draws: tensor, masks: tensor, edits: tensor, logits: tensor, scores: tensor, peaks: tensor, masses: tensor,
    tops: tensor, listed: tensor, cuts: tensor, WIDTH: constexpr, CHUNK: constexpr, CHUNKS: constexpr,
) -> None:  # fmt: skip
    """Sum up the logits, then apply the mask and the edits: (token, bias, whether it was seen, amount to take off)."""
    pick, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if pick >= tl.load(draws):
        return
    logits, scores, own = logits + pick * WIDTH, scores + pick * WIDTH, pick * CHUNKS + chunk
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    real = token < WIDTH
    x = tl.load(logits + token, real, float("-inf"))
    peak = tl.max(x, 0)
    tl.store(peaks + own, peak)
    tl.store(masses + own, tl.sum(tl.where(real, tl.exp(x - peak) + x * 0.0, 0.0), 0))  # NaN unless all are finite.
    entrants = _entrant(x, token, real)
    for index in range(_field(draws, pick, LISTED).to(tl.int32)):
        best = tl.max(entrants, 0)
        tl.store(listed + own * MOST_LISTED + index, best)
        entrants = tl.where(entrants == best, NOBODY, entrants)
    first, last = _field(draws, pick, EDITS).to(tl.int32), _field(draws, pick, EDITS_END).to(tl.int32)
    if first < last:
        tl.store(scores + token, x, real)
        tl.debug_barrier()
        penalty, records = _field(draws, pick, PENALTY), table(edits)[1].to(tl.pointer_type(tl.float64))
        for start in range(first, last, 256):
            at = start + tl.arange(0, 256)
            edited = tl.load(records + 4 * at, at < last, 0.0).to(tl.int32)
            mine = (at < last) & (edited // CHUNK == chunk)
            y = tl.load(logits + edited, mine, 0.0).to(tl.float64) + tl.load(records + 4 * at + 1, mine, 0.0)
            y = tl.where(tl.load(records + 4 * at + 2, mine, 0.0) == 0, y, tl.where(y > 0, y / penalty, y * penalty))
            y = (y - tl.load(records + 4 * at + 3, mine, 0.0)).to(tl.float32)
            tl.store(scores + edited, tl.minimum(tl.maximum(y, -LARGEST), LARGEST), mine)
        tl.debug_barrier()
        x = tl.load(scores + token, real, float("-inf"))
        tl.debug_barrier()
    mask = _field(draws, pick, MASK).to(tl.int32)
    words = tl.load(table(masks)[1] + mask + token // 32, real & (mask >= 0), -1)
    x = tl.where(words >> token % 32 & 1 == 1, x, float("-inf"))
    tl.store(scores + token, x, real)
    tl.store(tops + own, tl.max(x, 0))
    tl.store(cuts + (2 * pick + tl.arange(0, 2)) * (TURNS + 1) + TURNS, LEAST, chunk == 0)


@triton.jit(do_not_specialize=["turn"])
def narrow(
    chosen: tensor, draws: tensor, scores: tensor, tops: tensor, tallies: tensor, cuts: tensor, turn: tensor,
    BY_MASS: constexpr, WIDTH: constexpr, CHUNK: constexpr, CHUNKS: constexpr,
) -> None:  # fmt: skip
    """Find the highest rank at which the tokens from there up are k in number, or have a share p of the mass.

    Each turn first settles four more bits from the last turn's tallies, then tallies 16 values for the next four.
    """
    count, chosen = table(chosen)
    if tl.program_id(0) >= count:
        return
    pick, chunk, digit = tl.load(chosen + tl.program_id(0)).to(tl.int64), tl.program_id(1), tl.arange(0, 16)
    cuts, tallies = cuts + 2 * pick * (TURNS + 1), tallies + pick * (TURNS * CHUNKS * 16)
    own_cuts = cuts + BY_MASS * (TURNS + 1)
    cut = tl.full((), LEAST, tl.int32)
    if turn > 0:
        every = tl.arange(0, triton.next_power_of_2(CHUNKS))[:, None]
        at = tallies + every * 16 + digit[None, :]
        tally = tl.sum(tl.load(at + (turn - 1) * (CHUNKS * 16), every < CHUNKS, 0.0), 0)
        if BY_MASS:
            goal = _field(draws, pick, TOP_P).to(tl.float32) * tl.max(tl.sum(tl.load(at, every < CHUNKS, 0.0), 0), 0)
        else:
            goal = _field(draws, pick, TOP_K).to(tl.float32)
        reached = tl.max(tl.where((tally >= goal) & (tally > 0), digit, 0), 0)
        cut = tl.load(own_cuts + turn - 1) + (reached << 32 - 4 * turn)
    tl.store(own_cuts + turn, cut, chunk == 0)
    if turn < TURNS:
        trials = (cut + (digit << 28 - 4 * turn))[:, None]
        if BY_MASS:
            top, floor = tl.max(_across(tops, pick, float("-inf"), CHUNKS), 0), tl.load(cuts + TURNS)
            coldness = _field(draws, pick, COLDNESS)
        sums = tl.zeros((16, 256), tl.float32)
        for start in tl.static_range(0, CHUNK, 256):
            token = chunk * CHUNK + start + tl.arange(0, 256)[None, :]
            score = tl.load(scores + pick * WIDTH + token, token < WIDTH, float("-inf"))
            rank = _rank(score)
            weight = tl.where(rank >= floor, tl.exp(_cooled(score, top, coldness)), 0.0) if BY_MASS else 1.0
            sums += tl.where(rank >= trials, weight, 0.0)
        tl.store(tallies + (turn * CHUNKS + chunk) * 16 + digit, tl.sum(sums, 1))


@triton.jit
def race(
    draws: tensor, scores: tensor, tops: tensor, cuts: tensor, winners: tensor, WIDTH: constexpr, CHUNK: constexpr,
    CHUNKS: constexpr,
) -> None:  # fmt: skip
    """Each chunk's winner. A negative coldness is greedy."""
    pick, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if pick >= tl.load(draws):
        return
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    score = tl.load(scores + pick * WIDTH + token, token < WIDTH, float("-inf"))
    runs, coldness = score > float("-inf"), _field(draws, pick, COLDNESS)
    if coldness >= 0:
        runs &= _rank(score) >= tl.max(tl.load(cuts + (2 * pick + tl.arange(0, 2)) * (TURNS + 1) + TURNS), 0)
        score = _cooled(score, tl.max(_across(tops, pick, float("-inf"), CHUNKS), 0), coldness)
        runs &= tl.exp(score) >= _field(draws, pick, MIN_P).to(tl.float32)
        key = _field(draws, pick, KEY_HIGH).to(tl.uint64) << 32 | _field(draws, pick, KEY_LOW).to(tl.uint64)
        z = key + token.to(tl.uint64) * tl.full((), GOLDEN, tl.uint64)
        z = (z ^ z >> SHIFT_1) * tl.full((), FACTOR_1, tl.uint64)
        z = (z ^ z >> SHIFT_2) * tl.full((), FACTOR_2, tl.uint64)
        bits = ((z ^ z >> SHIFT_3) >> 64 - NOISE_BITS).to(tl.int32)
        score -= tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-NOISE_BITS))
    tl.store(winners + pick * CHUNKS + chunk, tl.max(_entrant(score, token, runs), 0))


@triton.jit
def _tell(at: tensor, token: tensor, logits: tensor, peak: tensor, log_mass: tensor) -> None:
    tl.store(at, token)
    tl.store(at + 1, (tl.load(logits + token, token >= 0, 0.0) - peak - log_mass).to(tl.int32, bitcast=True))


@triton.jit
def report(
    draws: tensor, logits: tensor, peaks: tensor, masses: tensor, listed: tensor, winners: tensor, results: tensor,
    WIDTH: constexpr, CHUNKS: constexpr,
) -> None:  # fmt: skip
    pick = tl.program_id(0).to(tl.int64)
    if pick >= tl.load(draws):
        return
    logits, results = logits + pick * WIDTH, results + pick * REPORT
    chunk_peaks = _across(peaks, pick, float("-inf"), CHUNKS)
    peak = tl.max(chunk_peaks, 0)
    mass = tl.sum(_across(masses, pick, 0.0, CHUNKS) * tl.exp(chunk_peaks - peak), 0)
    given, log_mass = _field(draws, pick, GIVEN).to(tl.int32), tl.log(mass)
    token = tl.where(given >= 0, given, _token(tl.max(_across(winners, pick, NOBODY, CHUNKS), 0)))
    _tell(results, tl.where(mass == mass, token, -1), logits, peak, log_mass)
    wanted = _field(draws, pick, LISTED).to(tl.int32)
    chunk = tl.arange(0, triton.next_power_of_2(CHUNKS))[:, None]
    rank = tl.arange(0, triton.next_power_of_2(MOST_LISTED))[None, :]
    entrants = tl.load(
        listed + (pick * CHUNKS + chunk) * MOST_LISTED + rank, (chunk < CHUNKS) & (rank < wanted), NOBODY
    )
    for index in range(wanted):
        best = tl.max(tl.max(entrants, 1), 0)
        _tell(results + 2 + 2 * index, _token(best), logits, peak, log_mass)
        entrants = tl.where(entrants == best, NOBODY, entrants)
