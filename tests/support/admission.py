"""A client of the admission protocol, which like the original polls and never renews by itself."""

import re
import uuid

from .keys import admin_headers, bearing
from .servers import Server, eventually


def admission_door(server):
    """The server's other port."""
    door = Server(server.process, None, None)
    door.port = int(re.search(r"Admission on .*:(\d+)", server.log)[1])
    return door


def issue(server, execution, **fields):
    status, grant = server.call("/admin/admission/tokens", {"executionId": execution, **fields}, admin_headers())
    assert status == 201, grant
    return grant


class Agent:
    def __init__(self, server, execution=None, model="m", **fields):
        self.door, self.execution, self.model = admission_door(server), execution or str(uuid.uuid4()), model
        self.grant = issue(server, self.execution, **fields)
        self.headers = bearing(self.grant["token"])

    def post(self, call, **fields):
        body = {"protocolVersion": 1, "executionId": self.execution} | fields
        return self.door.call(f"/v1/{call}", body, self.headers)

    def outcome(self, call, **fields):
        status, reply = self.post(call, **fields)
        assert (status, reply["kind"], [*reply]) == (200, f"{call}_result", ["kind", "outcome"]), reply
        return reply["outcome"]

    def asking(self, request_id):
        return {"logicalAgentId": "agent", "provider": "local", "model": self.model, "inferenceRequestId": request_id}

    def request(self, request_id, **fields):
        return self.outcome("request", **self.asking(request_id) | fields)

    def status(self, request_id):
        path = f"/v1/status?executionId={self.execution}&inferenceRequestId={request_id}"
        status, reply = self.door.call(path, headers=self.headers)
        assert (status, reply["kind"]) == (200, "status_result"), reply
        return reply["status"]

    def wait(self, request_id):
        return eventually(lambda: self.status(request_id).get("admitted"))

    def release(self, admitted, state="COMPLETED"):
        return self.outcome("release", admitted=admitted, outcome={"state": state, "usage": {"input": 5, "output": 7}})
