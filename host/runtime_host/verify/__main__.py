"""The process that runs unproven kernels, and may crash. It reads a Job, and writes a line of JSON for each check."""

import faulthandler
import os
import pickle
import pkgutil
import signal
import sys
import traceback

from runtime_host.spec import LoadError

from .checks import Checker
from .process import PATIENCE_SECONDS, RAISED, Job
from .records import Check


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a plugin prints must not mix with them.
    faulthandler.enable()
    signal.alarm(PATIENCE_SECONDS)
    job: Job = pickle.load(sys.stdin.buffer)
    backends = pkgutil.resolve_name(job.site.plugin).runtime_host_backends()
    targets = next(backend for backend in backends if backend.name == job.site.backend).targets(job.site.options)
    print(Check(status="pass", report="listed").model_dump_json(), file=answers)
    device = targets[job.site.target].open()
    print(Check(status="pass", report="opened").model_dump_json(), file=answers)
    for miniature, names in job.work:
        checker = Checker(device, miniature, job.seed)
        for name in names:
            signal.alarm(PATIENCE_SECONDS)
            try:
                check = checker.check(name)
            except (MemoryError, OSError, LoadError):
                raise  # These say something of the machine today, and nothing of the kernel.
            except Exception as error:
                cause = " ".join(traceback.format_exception_only(error)[-1].split())
                check = Check(status="fail", report=f"it raised {cause}")
            print(check.model_dump_json(), file=answers)
    device.close()


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
        sys.exit(RAISED)
