"""Reads a file behind an http(s) URL as if it were on a disk.

fsspec's HTTP files would not do: they cannot seek on a server without ranges, nor go on after a dropped connection.
"""

import base64
import http.client
import io
import string
import time
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from ...errors import without_secrets

_TRIES = 4
_MAX_SKIPPED_BYTES = 2**18  # reading past so many is quicker than a new request


class WebFile(io.RawIOBase):
    """A seekable stream of a URL's bytes. It seeks by asking for a range, or without ranges, by reading up to there."""

    def __init__(self, url: str):
        self._url = url
        self._position = 0  # of the next byte that the caller wants
        self._response_position = 0  # of the next byte that the open response gives
        self._response: Any = None
        self._connect()
        response: Any = self._response
        self.has_ranges = response.status == 206
        self.size = int(response.headers.get("Content-Length") or 0)  # 0 if the server does not say

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self.size and self._position >= self.size:
            return 0
        for attempt in range(_TRIES):  # servers drop a connection that waits while the model trains
            try:
                gap = self._position - self._response_position
                if attempt or gap < 0 or (self.has_ranges and gap > _MAX_SKIPPED_BYTES):
                    self._connect()
                self._skip_to_position()
                count = self._response.readinto(buffer)
                if not count and self.size:
                    raise ConnectionError(f"the connection ended at byte {self._response_position} of {self.size}")
                self._response_position += count
                self._position = self._response_position
                return count
            except (OSError, http.client.HTTPException) as error:
                failure = error
                time.sleep(attempt)
        raise OSError(str(failure)) from failure

    def close(self) -> None:
        if self._response:
            self._response.close()
        super().close()

    def _skip_to_position(self) -> None:
        while self._response_position < self._position:
            skipped = self._response.read(min(self._position - self._response_position, 2**20))
            if not skipped:
                return
            self._response_position += len(skipped)

    def _connect(self) -> None:
        if self._response:
            self._response.close()
        # The libraries' own errors may quote the URL, so they are not chained.
        try:
            self._response = urllib.request.urlopen(self._request(), timeout=60)
        except urllib.error.HTTPError as error:
            hint = ". If the link is signed, it may have expired: give a new one." if error.code in (401, 403) else ""
            raise OSError(without_secrets(str(error)) + hint) from None
        except (ValueError, http.client.InvalidURL):
            raise OSError("the URL is not valid. In a password, write / as %2F, ? as %3F and # as %23.") from None
        except http.client.HTTPException as error:
            raise OSError(without_secrets(str(error))) from None
        self._response_position = self._position if self._response.status == 206 else 0

    def _request(self) -> urllib.request.Request:
        """Returns the request for the rest of the file. urllib would take user:password@ for a part of the host."""
        parts = urllib.parse.urlsplit(self._url)
        credentials, _, host = parts.netloc.rpartition("@")
        path, query = (urllib.parse.quote(part, safe=string.punctuation) for part in (parts.path, parts.query))
        url = urllib.parse.urlunsplit((parts.scheme, host, path, query, ""))
        request = urllib.request.Request(url, headers={"Range": f"bytes={self._position}-", "User-Agent": "meshlm"})
        if credentials:
            pair = urllib.parse.unquote_to_bytes(credentials if ":" in credentials else f"{credentials}:")
            # Unredirected, so that the password does not follow a redirect to another server.
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
        return request
