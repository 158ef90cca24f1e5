"""A file behind an http(s) URL, read as one on a disk."""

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


class WebFile(io.RawIOBase):
    """Seeks by asking for a range. Where the server has no ranges, it reads up to the place."""

    def __init__(self, url: str):
        self._url, self._at, self._reached = url, 0, 0
        self._response: Any = None
        self._connect()
        first: Any = self._response
        self.has_ranges = first.status == 206
        self.size = int(first.headers.get("Content-Length") or 0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self.size and self._at >= self.size:
            return 0
        for attempt in range(_TRIES):  # servers drop a connection that waits while the model trains
            try:
                if attempt or self._at < self._reached or (self.has_ranges and self._at > self._reached + 2**18):
                    self._connect()
                while self._reached < self._at and (
                    passed := self._response.read(min(self._at - self._reached, 2**20))
                ):
                    self._reached += len(passed)
                count = self._response.readinto(buffer)
                if not count and self.size:
                    raise ConnectionError(f"the connection ended at byte {self._reached} of {self.size}")
                self._at = self._reached = self._reached + count
                return count
            except (OSError, http.client.HTTPException) as error:
                failure = error
                time.sleep(attempt)
        raise OSError(str(failure)) from failure

    def close(self) -> None:
        if self._response:
            self._response.close()
        super().close()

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
        self._reached = self._at if self._response.status == 206 else 0

    def _request(self) -> urllib.request.Request:
        """Returns the request for the rest of the file. urllib would take user:password@ for a part of the host."""
        parts = urllib.parse.urlsplit(self._url)
        credentials, _, host = parts.netloc.rpartition("@")
        path, query = (urllib.parse.quote(each, safe=string.punctuation) for each in (parts.path, parts.query))
        url = urllib.parse.urlunsplit((parts.scheme, host, path, query, ""))
        request = urllib.request.Request(url, headers={"Range": f"bytes={self._at}-", "User-Agent": "meshlm"})
        if credentials:
            pair = urllib.parse.unquote_to_bytes(credentials if ":" in credentials else f"{credentials}:")
            # Unredirected, so that the password does not follow a redirect to another server.
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
        return request
