"""A model under a lock. Every protocol's request passes through here, so none can go round it."""

import asyncio
import json
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime_host.serving import Unavailable, Worker
from runtime_host.spec import LoadError

from .checked import RequestError
from .model import Model
from .request import Request
from .stream import Stream

if TYPE_CHECKING:
    from runtime_host.documents import Terms

FREE = {
    "steering",
    "messages",
    "continue_final_message",
    "add_generation_prompt",
    "prompt",
    "suffix",
    "input_extra",
    "echo",
    "logprobs",
    "constraint",
    "tool_choice",
    "cache_salt",
    "prompt_cache_key",
}
FREE |= {"tenant", "occasion", "priority"}
"""What a request asks, as opposed to how it is answered. Every other field is locked, if only at its default."""
BOUNDED = {"max_tokens", "tools"}
LONGEST_MS = 10**12


def seconds(milliseconds: int) -> float:
    """No more than a timer can hold."""
    return min(milliseconds, LONGEST_MS) / 1000


class LockedModel(Model):
    locked = True

    def __init__(self, worker: Worker, chat_template: Path | None, terms: "Terms") -> None:
        super().__init__(worker, chat_template)
        self._terms, self._limits = terms, terms.limits
        if terms.date and self._template:
            self._template.pin_date(terms.date)
        locked = locked_request(self, terms)
        free = FREE | BOUNDED | ({"reasoning_effort"} if terms.any_effort else set())
        if terms.any_effort or locked.reasoning_effort:  # Anthropic's clients ask for an effort by giving a budget.
            free.add("thinking_token_budget")
        self._fixed = {name: getattr(locked, name) for name in Request.model_fields if name not in free}
        self._preparing = 0
        self._open: dict[Stream, asyncio.TimerHandle] = {}
        """With their timeouts, in the scheduler's order: the first are running, and the rest wait for a lane."""
        self._epoch = secrets.token_hex(8)
        """Cached state is shared only within an epoch, so each starts with an empty cache."""
        self._idle_since: float | None = None

    def settled(self, request: Request) -> Request:
        for name, locked in self._fixed.items():
            if name in request.model_fields_set and not _same(getattr(request, name), locked):
                shown = "leaves it unset" if locked in (None, {}) else f"fixes it at {json.dumps(locked)}"
                raise _conflict(name, f"the lock {shown}")
        most = self._terms.max_output_tokens
        if request.max_tokens is not None and not 1 <= request.max_tokens <= most:
            raise _conflict("max_tokens", f"the lock allows 1 to {most}")
        if request.tools and not self._terms.tools:
            raise _conflict("tools", "the lock allows none")
        if len(request.prompt) > 1:
            raise _conflict("prompt", "the lock allows one reply to a request")
        return request.model_copy(update=self._fixed | {"max_tokens": request.max_tokens or most})

    async def start(self, request: Request) -> Stream:
        request = self.settled(request)
        running, queued = self._limits.max_running_requests, self._limits.max_queued_requests
        if len(self._open) + self._preparing >= running + queued:
            message = f"The lock allows {running} running and {queued} waiting requests, and all places are taken."
            raise RequestError(message, code="inference_capacity_exceeded", status=429)
        self._preparing += 1
        try:
            stream = await super().start(request.model_copy(update={"cache_salt": self._namespace(request)}))
        finally:
            self._preparing -= 1
        self._time(stream, running=len(self._open) < running)
        self._idle_since = None
        stream.on_end.append(self._leave)
        return stream

    def _namespace(self, request: Request) -> str:
        idle = self._idle_since is not None and asyncio.get_running_loop().time() - self._idle_since
        if self._limits.prefix_cache.mode == "disabled" or (idle and idle >= seconds(self._limits.idle_ttl_ms)):
            self._epoch, self._idle_since = secrets.token_hex(8), None
        return f"{self._epoch}\n{request.cache_salt or request.prompt_cache_key}"

    def _time(self, stream: Stream, running: bool) -> None:
        kind = "request" if running else "queue"
        limit = self._limits.request_timeout_ms if running else self._limits.queue_timeout_ms
        failure = Unavailable(f"The lock's {kind} timeout of {limit} ms has passed.", f"inference_{kind}_timeout", 502)
        self._open[stream] = asyncio.get_running_loop().call_later(seconds(limit), stream.fail, failure)

    def _leave(self, stream: Stream) -> None:
        lanes, order = self._limits.max_running_requests, list(self._open)
        self._open.pop(stream).cancel()
        if order.index(stream) < lanes < len(order):
            self._open[order[lanes]].cancel()
            self._time(order[lanes], running=True)
        if not self._open:
            self._idle_since = asyncio.get_running_loop().time()


def locked_request(model: Model, terms: "Terms") -> Request:
    """The lock's settings as a request. Raises LoadError unless the model can answer one."""
    try:
        # A lock's seed is always a fixed one, even if a request would take that number as "random".
        request = Request.parse(terms.settings).model_copy(update={"seed": terms.settings.get("seed")})
        model.check_settings(request)
    except RequestError as error:
        raise LoadError(f"The lock's settings cannot be served. {error}") from error
    return request


def _same(given: Any, locked: Any) -> bool:
    return set(given) == set(locked) if isinstance(locked, list) and isinstance(given, list) else given == locked


def _conflict(param: str, reason: str) -> RequestError:
    return RequestError(f"Invalid {param}: {reason}.", param, "inference_parameter_conflict")
