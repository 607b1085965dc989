"""The sources that would be compiled."""

from unittest import mock

from tests.emulator import Emulator, emulated


def programs_of(load):
    """The program of each kernel that `load()` asks for. Nothing is compiled."""
    programs = {}

    def launcher(self, program, kernel):
        programs[kernel] = program
        return lambda *values: None

    with emulated(), mock.patch.object(Emulator, "launcher", launcher):
        load()
    return programs
