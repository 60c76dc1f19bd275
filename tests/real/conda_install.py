"""Usage: conda_install.py PREFIX CHANNEL SPEC...

Create a conda environment where there is no micromamba. Needs py-rattler.
"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def create(prefix: str, channel: str, *specs: str) -> None:
    records = await solve([channel], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    asyncio.run(create(*sys.argv[1:]))
