"""schemathesis, aimed at a port by that port's own /openapi.json."""

from collections import Counter

import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import response_schema_conformance

SESSION = requests.Session()
SESSION.trust_env = False


def operations(port, headers):
    url = f"http://127.0.0.1:{port}"
    schema = schemathesis.openapi.from_dict(SESSION.get(f"{url}/openapi.json", headers=headers).json())
    schema.config.update(base_url=url)
    schema.config.generation.update(with_security_parameters=False)
    return {result.ok().label: result.ok() for result in schema.get_all_operations()}


def fuzz(operation, headers, good, examples, number=0):
    """The statuses of valid and invalid requests.

    A random body is mostly refused for its first fault, so each of its fields is also sent within what `good` gives.
    """
    statuses, cases = Counter(), operation.as_strategy()
    if operation.body or operation.query:
        cases |= operation.as_strategy(GenerationMode.NEGATIVE)

    def send(case):
        response = case.call(session=SESSION, headers=headers, timeout=120)
        failed = response.status_code >= 500 or any(
            kind in response.content for kind in (b'"server_error"', b'"api_error"')
        )
        assert not failed, f"{operation.label} {case.body!r}\n{response.text}"
        case.validate_response(response, checks=[response_schema_conformance])
        statuses[response.status_code] += 1

    @seed(number)
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases)
    def run(case):
        send(case)
        if good and isinstance(fields := case.body, dict):
            named = {name: value for name, value in good().items() if name in ("model", "executionId")}
            for changes in ({}, fields | named, *({name: value} for name, value in fields.items())):
                case.body = good() | changes
                send(case)

    run()
    return statuses
