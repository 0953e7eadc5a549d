"""How long each command's --help takes, from the start of its process to its end."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from runtime_host.cli import main

ROUNDS = 5


def seconds(words):
    began = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("runtime-host"), *words, "--help"], capture_output=True, check=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    for name, command in {"": main, **main.commands}.items():
        for inner in ["", *getattr(command, "commands", ())] if name else [""]:
            times = [seconds(f"{name} {inner}".split()) for _ in range(ROUNDS)]
            print(f"{name:<11}{inner:<8} median {statistics.median(times):.3f} s, slowest {max(times):.3f} s")
