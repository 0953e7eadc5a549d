from functools import cache

import pytest

from support.formats import NAMES, OWN, Family


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    return cache(lambda name, tokens=True: Family(tmp_path_factory.mktemp("family"), name, tokens))


@pytest.fixture(
    params=[*((name, True) for name in NAMES), *((name, False) for name in OWN if name != "generic")],
    ids=lambda param: param[0] + ("" if param[1] else "-as-text"),
)
def family(request, families):
    return families(*request.param)
