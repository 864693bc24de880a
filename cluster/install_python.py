"""Install Python and its headers from conda-forge: install_python.py VERSION PREFIX

create_venv.sh runs this with the machine's own Python, which may be as old as 3.10.
"""

import asyncio
import sys

import rattler


async def install_python(version: str, prefix: str) -> None:
    specs = [f"python {version}.* *_cp{version.replace('.', '')}"]  # the build with the GIL
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install_python(*sys.argv[1:]))
    except Exception as error:  # rattler's exceptions share no other base class
        sys.exit(
            f"Cannot install Python {sys.argv[1]} from conda-forge: {error}\n"
            "Install it with its headers, then run make with PYTHON=/path/to/python."
        )
