"""Reads the sections of a .litertlm file."""

import mmap
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flatbuffers import Table
from google.protobuf.message import DecodeError
from litert_lm_builder import litertlm_core as layout
from litert_lm_builder.litertlm_header_schema_py_generated import AnySectionDataType, LiteRTLMMetaData
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from runtime_host.spec import LoadError

SIGNATURES_FIELD, KEY_FIELD = 18, 8
"""In TFLite's flatbuffer, the offsets of `Model.signature_defs` and `SignatureDef.signature_key`."""


class Container:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading() as data:
            if data[:8] != layout.HEADER_MAGIC_BYTES:
                raise LoadError(f"{path} is not a .litertlm file.")
            if (version := struct.unpack_from("<I", data, 8)[0]) != layout.LITERTLM_MAJOR_VERSION:
                raise LoadError(f"{path} is in version {version} of its format, which LiteRT-LM cannot read.")
            (end,) = struct.unpack_from("<Q", data, layout.HEADER_END_LOCATION_BYTE_OFFSET)
            listed = LiteRTLMMetaData.GetRootAs(data[layout.HEADER_BEGIN_BYTE_OFFSET : end]).SectionMetadata()
            sections = map(listed.Objects, range(listed.ObjectsLength()))
            self._sections = [(each.DataType(), slice(each.BeginOffset(), each.EndOffset())) for each in sections]
            if any(span.stop > len(data) for _, span in self._sections):
                raise LoadError(f"{path} is truncated.")
            if not (spans := self._spans(AnySectionDataType.LlmMetadataProto)):
                raise LoadError(f"{path} holds no language model.")
            self.metadata: Any = LlmMetadata.FromString(data[spans[0]])

    def tokenizer(self) -> tuple[str, bytes]:
        """The name that transformers gives to its kind of tokenizer, and the content."""
        with self._reading() as data:
            for span in self._spans(AnySectionDataType.SP_Tokenizer):
                return "tokenizer.model", data[span]
            for span in self._spans(AnySectionDataType.HF_Tokenizer_Zlib):
                return "tokenizer.json", zlib.decompress(data[span][8:])
        raise LoadError(f"{self.path} holds no tokenizer.")

    def prefill_lengths(self) -> list[int]:
        """How many rows each of the graph's prefill signatures runs, where its name says so."""
        names = []
        with self._reading() as data:
            for span in self._spans(AnySectionDataType.TFLiteModel):
                model = Table(data, span.start + struct.unpack_from("<I", data, span.start)[0])
                field = model.Offset(SIGNATURES_FIELD)
                for index in range(model.VectorLen(field) if field else 0):
                    signature = Table(data, model.Indirect(model.Vector(field) + 4 * index))
                    names.append(signature.String(signature.Pos + signature.Offset(KEY_FIELD)))
        return [int(rows) for name in names if (rows := name.removeprefix(b"prefill_")).isdigit()]

    def _spans(self, kind: int) -> list[slice]:
        return [span for found, span in self._sections if found == kind]

    @contextmanager
    def _reading(self) -> Iterator[mmap.mmap]:
        try:
            with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield data
        except OSError as error:
            raise LoadError(f"Cannot read {self.path}: {error.strerror}") from error
        except (ValueError, TypeError, AttributeError, struct.error, zlib.error, DecodeError) as error:
            raise LoadError(f"{self.path} is truncated or damaged: {error}") from error
