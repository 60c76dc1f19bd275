"""The agent's one way to make a request: bounded in time and size, and failing with OSError."""

import asyncio
import os
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp

_IDLE_CONNECTION = 4.0  # Engines close theirs at 5 s.


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: Mapping[str, str]


class Http:
    """It follows no redirect and uses no HTTP proxy. Make it inside the event loop."""

    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=_IDLE_CONNECTION),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        url: str,
        *,
        timeout: float,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        limit: int = 64 * 1024,
    ) -> Reply:
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.request(
                    method, url, headers=headers, data=body, allow_redirects=False
                ) as response,
            ):
                content = bytearray()
                async for piece in response.content.iter_any():
                    content += piece
                    if len(content) > limit:
                        raise OSError(f"its answer is over {limit} bytes")
                return Reply(response.status, bytes(content), response.headers)
        except TimeoutError:
            raise TimeoutError(f"no answer within {timeout:g} s") from None
        except aiohttp.ClientSSLError as error:
            raise OSError(str(error.os_error)) from None
        except aiohttp.ClientConnectorError as error:
            code = error.os_error.errno or 0
            raise OSError(os.strerror(code) if code > 0 else error.strerror) from None
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
            raise ConnectionResetError("it closed the connection") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise OSError(f"no usable answer ({type(error).__name__})") from None
