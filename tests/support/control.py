"""An administrator's view of a server's models."""

from uuid import uuid4

from .keys import admin_headers
from .servers import eventually, gone


def card(server, name):
    listing = server.call("/admin/models", None, admin_headers())[1]
    assert listing["memory"]["usedBytes"] <= listing["memory"]["limitBytes"]
    return next(each for each in listing["data"] if name in (each["id"], *each["aliases"]))


def reaches(server, name, **fields):
    return eventually(lambda: (found := card(server, name)).items() >= fields.items() and found)


def control(server, name, action, **fields):
    body = {"model": name, "action": action, "operationId": uuid4().hex}
    body["expectedRevision"] = card(server, name)["revision"]
    return server.call("/admin/models", body | fields, admin_headers())


def reload(server, name):
    """It returns while the new worker loads."""
    worker = card(server, name)["pid"]
    control(server, name, "stop")
    reaches(server, name, phase="stopped")
    assert gone(worker)
    control(server, name, "activate")
