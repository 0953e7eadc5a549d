"""Prints the backends as a last line of JSON, for a host that must import no plugin itself."""

import json

from .plugins import discover

if __name__ == "__main__":
    print(f"\n{json.dumps([listing.summary() for listing in discover()])}")
