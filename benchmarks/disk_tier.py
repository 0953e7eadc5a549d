"""What the disk tier gains after a restart, and what saving costs a reply that is being decoded.

python benchmarks/disk_tier.py MODEL

The files that are read back are in the system's page cache.
"""

import os
import statistics
import sys
import tempfile
import time

import runtime_host

TOKENS, ROUNDS = 4096, 3


def first_token(model, prompt):
    began = time.perf_counter()
    reply = model.complete(prompt, max_tokens=1)
    return time.perf_counter() - began, reply.usage.cached_tokens


def decode_speed(model, prompt):
    """Of a reply that is running while a long prompt's state is saved."""
    pieces = model.stream_complete(prompt[:8], max_tokens=500, ignore_eos=True, logprobs=0)
    next(pieces)
    first_token(model, prompt)
    next(pieces)
    arrivals = [(time.perf_counter(), len(piece.logprobs)) for piece in pieces]
    later = [arrival for arrival in arrivals if arrival[0] > arrivals[0][0] + 0.05]  # Past what had queued up.
    return sum(tokens for _, tokens in later[1:]) / (later[-1][0] - later[0][0])


if __name__ == "__main__":
    prompts = ([100 + (round * 7 + at * at) % 9000 for at in range(TOKENS)] for round in range(10 * ROUNDS))
    cold, warm, speeds = [], [], {None: [], 10**10: []}
    with tempfile.TemporaryDirectory() as home:
        os.environ["RUNTIME_HOST_HOME"] = home
        for _ in range(ROUNDS):
            prompt = next(prompts)
            for results in (cold, warm):
                with runtime_host.load(sys.argv[1], cache_disk=10**10) as model:
                    results.append(first_token(model, prompt))
            for cap, results in speeds.items():
                with runtime_host.load(sys.argv[1], cache_disk=cap, draft="off") as model:
                    results.append(decode_speed(model, next(prompts)))
    for name, results in (("cold", cold), ("after a restart", warm)):
        print(f"{name}: {statistics.median(s for s, _ in results):.3f} s, {results[0][1]} of {TOKENS} tokens cached")
    for cap, results in speeds.items():
        print(f"decode {'while saving' if cap else 'with no tier'}: {statistics.median(results):.1f} tok/s")
