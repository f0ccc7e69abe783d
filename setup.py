"""Compiles the code that does no I/O with mypyc. Everything else is in pyproject.toml.

PGWLM_COMPILE is `yes` (fail without a C compiler), `no`, or `auto` (compile if there is one).
"""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

COMPILED = (
    "wire/**/*.py",
    "sql/**/*.py",
    "wlm/**/*.py",
    "session/**/*.py",
    "control/store/rows.py",
)
# Such a module spends its time inside sqlglot, so compiling it would gain nothing.
DRIVES_SQLGLOT = re.compile(rb"^\s*(from|import) sqlglot\b", re.MULTILINE)


def has_compiler() -> bool:
    """Asked beforehand, so that no failure of the real build is mistaken for a missing compiler."""
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    command = [*compiler, "-I", sysconfig.get_path("include"), "-fsyntax-only", "-xc", "-"]
    try:
        subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def extensions() -> list[Extension]:
    wanted = os.environ.get("PGWLM_COMPILE") or "auto"
    if wanted not in ("yes", "no", "auto"):
        sys.exit(f"PGWLM_COMPILE is {wanted!r}. Set it to yes, no or auto.")
    if wanted == "no" or "bdist_wheel" not in sys.argv:
        return []
    if wanted == "auto" and not has_compiler():
        print("No C compiler or no Python headers: pgwlm will be pure Python.", file=sys.stderr)
        return []

    from mypyc.build import mypycify

    modules = [
        str(path)
        for pattern in COMPILED
        for path in sorted(Path("proxy/pgwlm").glob(pattern))
        if path.name != "__init__.py" and not DRIVES_SQLGLOT.search(path.read_bytes())
    ]
    # Blind to installed packages, so that every environment compiles the same code.
    options = ["--no-site-packages", "--follow-imports=silent"]
    return mypycify([*options, *modules], group_name="pgwlm._native", debug_level="0")


setup(ext_modules=extensions())
