"""A real Valkey server."""

import contextlib
import socket
import subprocess
import time

from redis.asyncio import Redis

from loadtest.processes import free_ports
from tests.real import programs

PASSWORD = "p@ss/word"
IN_URL = "p%40ss%2Fword"


class Valkey:
    def __init__(self, directory, *lines, flags=()):
        self._program = programs.conda("valkey-server") / "valkey-server"
        [self.port] = free_ports(1)
        self.url = f"redis://:{IN_URL}@127.0.0.1:{self.port}/0"
        self._config, self._flags = directory / f"valkey-{self.port}.conf", flags
        usual = ["bind 127.0.0.1", "port {port}", f"dir {directory}", f"requirepass {PASSWORD}"]
        self._config.write_text("\n".join([*usual, *lines]).format(port=self.port))

    def __enter__(self):
        command = [self._program, self._config, *self._flags]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while True:
            assert self.process.poll() is None
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return self
            time.sleep(0.02)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    async def command(self, *words):
        async with Redis.from_url(self.url) as client:
            return await client.execute_command(*words)
