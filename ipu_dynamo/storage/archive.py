"""A zip file of one JSON document and the numbered blobs that it refers to. Zip's checksums cover them all."""

import json
import zipfile
from typing import Any, BinaryIO

from ipu_dynamo.storage.forms import COUNT, check

_DOCUMENT = "contents.json"


class Blobs:
    """The bulky parts of a document that is being written."""

    def __init__(self) -> None:
        self.contents: list[bytes | memoryview] = []

    def add(self, content: bytes | memoryview) -> int:
        self.contents.append(content)
        return len(self.contents) - 1


def write_archive(file: BinaryIO, document: dict[str, Any], blobs: Blobs) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        # A `ZipInfo` has a fixed date, so that equal contents give equal files.
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), json.dumps(document, allow_nan=False), zipfile.ZIP_DEFLATED)
        for number, content in enumerate(blobs.contents):
            archive.writestr(zipfile.ZipInfo(f"blobs/{number}"), content)


class Archive:
    """What a damaged one raises depends on where the damage is."""

    def __init__(self, file: BinaryIO) -> None:
        self._zip = zipfile.ZipFile(file)
        self.document = json.loads(self._zip.read(_DOCUMENT))

    def blob(self, number: Any) -> bytes:
        check(number, COUNT, "a blob's number")
        return self._zip.read(f"blobs/{number}")
