"""The admin key, which the server and the commands that manage it find in the same place."""

import os
import secrets
from contextlib import suppress

from runtime_host.spec import data_folder, write_whole

ADMIN_KEY = "RUNTIME_HOST_ADMIN_KEY"


def admin_key() -> str:
    """Empty if there is none. The file is read each time, so that it can be changed."""
    with suppress(OSError, ValueError):
        return os.environ.get(ADMIN_KEY) or (data_folder() / "admin.key").read_text("utf-8-sig").strip()
    return ""


def make_admin_key() -> str:
    """Make one if there is none. Returns where it is, or why it is not."""
    file = data_folder() / "admin.key"
    try:
        if not admin_key():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, f"{secrets.token_urlsafe()}\n".encode())
    except OSError as error:
        return f"none, since {file} cannot be written: {error.strerror}"
    return ADMIN_KEY if os.environ.get(ADMIN_KEY) else str(file)
