"""The backend "starved": a sound Device on a machine that, while $STARVED names an error, is short of something."""

import os

from runtime_host.spec import LoadError, Target, hookimpl

from .faulty import Faulty, Sound

ERRORS = {error.__name__: error for error in (MemoryError, OSError, LoadError)}


class StarvedDevice(Sound):
    def compile(self, *arguments):
        if error := ERRORS.get(os.environ.get("STARVED")):
            raise error("no room")
        return super().compile(*arguments)


class Starved(Faulty):
    name = "starved"

    def targets(self, options):
        return [Target("numpy", StarvedDevice)]


@hookimpl
def runtime_host_backends():
    return [Starved()]
