from runtime_host.serving.keys import admin_key


def bearing(key):
    return {"authorization": f"Bearer {key}"}


def admin_headers():
    return bearing(admin_key())
