"""Fuzzes framing and the session around it: python -m fuzz.fuzz_framing -max_total_time=600"""

import sys

import atheris

with atheris.instrument_imports(include=["pgwlm"]):
    from tests.unit.random_conversation import converse

if __name__ == "__main__":
    atheris.Setup(sys.argv, converse)
    atheris.Fuzz()
