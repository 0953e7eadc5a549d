"""pluggy's markers for this project."""

import pluggy

PROJECT = "runtime_host"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)
