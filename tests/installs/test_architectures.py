import struct

import pytest

from gpupipe.tools.doctor.architectures import Code, code_in

MARK = bytes.fromhex("50ed55ba01001000")


def fat_binary(*entries):
    body = b""
    for kind, architecture in entries:
        header = struct.pack("<HHIQ12xI", kind, 0x101, 64, 8, architecture).ljust(64, b"\0")
        body += header + b"somecode"
    return MARK + struct.pack("<Q", len(body)) + body


def test_code_is_found_among_other_bytes_and_false_marks(tmp_path):
    cut_short = fat_binary((2, 35), (2, 37))[:-20]
    by_chance = MARK + struct.pack("<Q", 80) + fat_binary((2, 50))[16:] + bytes(8)  # 8 too many
    parts = b"\x7fELF", fat_binary((2, 70), (1, 90)), by_chance, fat_binary((2, 120)), cut_short
    (tmp_path / "lib.so").write_bytes(b"".join(parts))
    assert str(code_in(tmp_path / "lib.so")) == "sm 70 120; PTX 90"


def test_an_empty_or_missing_file_holds_none(tmp_path):
    (tmp_path / "empty.so").touch()
    assert not code_in(tmp_path / "empty.so") and not code_in(tmp_path / "missing.so")


@pytest.mark.parametrize(
    ("capability", "runs"),
    [((3, 0), False), ((3, 7), True), ((5, 0), False), ((7, 0), False), ((12, 0), True)],
)
def test_machine_code_serves_its_major_version_and_ptx_all_later(capability, runs):
    assert Code(frozenset({35, 75}), frozenset({90})).runs_on(capability) == runs
