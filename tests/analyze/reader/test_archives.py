import io
import shlex
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path

import pytest

from tapreport.analyze.reader import unpack
from tests.toy import TWINS, record, scale

FORMAT1 = Path(__file__).parents[3] / "fixtures" / "taps" / "format1"
NAME = "tap-rank0.jsonl"


def packed(folder, kind):
    return Path(shutil.make_archive(str(folder), kind, folder.parent, folder.name))


def tar_of(path, members, mode="w:gz"):
    with tarfile.open(path, mode) as archive:
        for name, data, kind in members:
            info = tarfile.TarInfo(name)
            info.size, info.type, info.linkname = len(data), kind, "elsewhere"
            archive.addfile(info, io.BytesIO(data))
    return path


def zip_of(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data, kind in members:
            info = zipfile.ZipInfo(name)
            info.external_attr = (stat.S_IFLNK if kind == tarfile.SYMTYPE else stat.S_IFREG) << 16
            archive.writestr(info, data, compression)
    return path


def refusal(result):
    assert (result.code, "Traceback" in result.err) == (2, False)
    return result.err


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_an_archive_reads_as_its_folder(tap, tmp_path, report, kind):
    record(tap, TWINS, scale(3, 4, "two", "L1.kv"), ranks=2)
    record(tap / "older", head={"run": "other", "started": 9.0})
    (tap / f"._{NAME}").write_bytes(b"\0\5")
    good = record(tmp_path / "good", ranks=2)
    archive = packed(tap, kind).rename(tmp_path / "download")
    assert report(archive).out.replace(f"{archive}/tap", str(tap)) == report(tap).out
    assert report(archive / "tap" / "older").json["run"]["id"] == "other"
    assert report("diff", packed(good, kind), archive).first("checkpoint") == ("L1.kv",)


def test_the_next_command_reads_dumps_from_the_archive(tmp_path, report):
    archive = packed(shutil.copytree(FORMAT1, tmp_path / "tap"), "zip")
    command = shlex.split(report(archive).findings[0]["next"])
    assert (command[2].startswith(str(archive)), report(*command[1:]).first("checkpoint")) == (True, ("L13.kv",))


def test_names_from_windows(tmp_path, report):
    data = (FORMAT1 / NAME).read_bytes()
    assert report(zip_of(tmp_path / "a.zip", [(f"a\\b\\c\\d\\e\\f\\{NAME}", data, tarfile.REGTYPE)])).code == 1


@pytest.mark.parametrize("make", [tar_of, zip_of])
@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([(f"../{NAME}", b"{}", tarfile.REGTYPE)], "leads out"),
        ([(f"/{NAME}", b"{}", tarfile.REGTYPE)], "leads out"),
        ([(f"C:\\{NAME}", b"{}", tarfile.REGTYPE)], "leads out"),
        ([(NAME, b"", tarfile.SYMTYPE)], "has a link"),
        ([(NAME, bytes(16 << 20), tarfile.REGTYPE)], "over 100 times"),
        ([(f"{n}.txt", b"", tarfile.REGTYPE) for n in range(11)], "limit of 10 members"),
        ([("notes.txt", b"", tarfile.REGTYPE)], "no tap-rank"),
    ],
)
def test_limits(tmp_path, report, monkeypatch, make, members, cause):
    monkeypatch.setattr(unpack, "MOST_MEMBERS", 10)
    (folder := tmp_path / "in").mkdir()
    assert cause in refusal(report(make(folder / "archive", members)))
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "archive"]


def test_a_zip_that_cannot_be_bounded_is_refused(tmp_path, report):
    assert "deflate" in refusal(report(zip_of(tmp_path / "a.zip", [(NAME, b"{}", tarfile.REGTYPE)], zipfile.ZIP_LZMA)))


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_a_damaged_archive_is_never_clean(tap, tmp_path, report, kind):
    record(tap, max_bytes=1 << 20)
    data = packed(tap, kind).read_bytes()
    used = len(data.rstrip(b"\0"))
    copies = [data[: used // 2], data[: used - 9], data[: -(-used // 512) * 512 if kind == "tar" else -1]]
    at = data.rindex(b"ustar") - 200 if kind == "tar" else used // 2
    for number, copy in enumerate([*copies, data[:at] + b"\xff\0\xff" + data[at + 3 :]]):
        (path := tmp_path / f"copy{number}").write_bytes(copy)
        assert "damaged archive" in refusal(report(path))
