from runtime_host.api.guards import admin_key


def bearing(key):
    return {"authorization": f"Bearer {key}"}


def admin_headers():
    return bearing(admin_key())
