"""A limit on a request's headers, which uvicorn would gather without end before any key is checked."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MOST_HEAD_BYTES = 2**20


class BoundedProtocol(HttpToolsProtocol):
    _outside = 0
    """Bytes in the reads since the last that held some body, or a request's end. So trailers are limited too."""

    def data_received(self, data: bytes | memoryview) -> None:
        self._outside += len(data)
        super().data_received(data)
        if self._outside > MOST_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers may be at most {MOST_HEAD_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._outside = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._outside = 0
        super().on_message_complete()
