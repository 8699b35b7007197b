"""Every download here comes from a loopback server of the test's own."""

import hashlib
import http.server
import io
import json
import random
import tarfile
import threading

import pytest

from asr import prepare
from asr.corpus import read_corpus
from common.cli import command

AN4 = {
    "an4/etc/an4_train.fileids": b"ann/u1",
    "an4/etc/an4_test.fileids": b"ann/u1",
    "an4/etc/an4_train.transcription": b"YES (u1)",
    "an4/wav/ann/u1.sph": random.Random(0).randbytes(30_000),
}


def packed(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            member.mode = 0o4700
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.resumes else 0
        server.starts.append(start)
        body = server.content[start:]
        self.send_response(404 if not server.content else 416 if not body else 206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.drops_after])

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.resumes, server.drops_after, server.starts = packed(AN4), True, None, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(*arguments):
        flags = [f"--mirror=http://127.0.0.1:{server.server_port}", f"--output_dir={tmp_path}/out", "--json"]
        status = command.run(prepare.main, prepare.FLAGS, "", [*arguments, *flags], takes_arguments=True)
        result = json.loads(capsys.readouterr().out)
        assert status == (2 if "error" in result else 0)
        return result.get("error") or result["manifests"]

    return run


def test_a_dropped_connection_resumes_and_a_second_run_fetches_nothing(server, run, tmp_path):
    server.drops_after = 8000
    manifests = run("an4", f"--md5={hashlib.md5(server.content).hexdigest()}")
    assert {name: (tmp_path / "out" / name).read_bytes() for name in AN4} == AN4
    assert read_corpus(manifests[0])[0].text.strip() == "YES"
    assert run("an4") == manifests and server.starts == [0, 8000, 16000, 24000]


@pytest.mark.parametrize(("resumes", "kept"), [(True, 999), (False, 999), (True, None)])
def test_an_earlier_runs_part_is_completed(server, run, tmp_path, resumes, kept):
    server.resumes = resumes
    (tmp_path / "out").mkdir()
    (tmp_path / "out/an4_sphere.tar.gz.part").write_bytes(server.content[:kept])
    run("an4")
    assert (tmp_path / "out/an4_sphere.tar.gz").read_bytes() == server.content


def test_a_wrong_checksum_leaves_nothing_behind(server, run, tmp_path):
    server.content = packed({"LibriSpeech/dev-clean/1/2/1-2.trans.txt": b"1-2-0 HI"})
    assert "not 42e2234ba48799c1f50f24a7926300a1" in run("librispeech", "dev-clean")
    assert not list((tmp_path / "out").iterdir())
    (manifest,) = run("librispeech", "dev-clean", f"--md5={hashlib.md5(server.content).hexdigest()}")
    assert read_corpus(manifest)[0].text == "HI"


@pytest.mark.parametrize("part", prepare.LIBRISPEECH)
def test_every_part_of_librispeech_is_checked(server, run, part):
    server.content = packed({f"LibriSpeech/{part}/1/2/1-2.trans.txt": b"1-2-0 HI"})
    assert "was discarded" in run("librispeech", part)


@pytest.mark.parametrize("member", ["../../escaped", "{}/escaped", "link"])
def test_an_archive_cannot_write_outside_its_folder(server, run, tmp_path, member):
    link = {"an4/link": str(tmp_path), "an4/link/escaped": b"x"}
    server.content = packed(AN4 | (link if member == "link" else {member.format(tmp_path): b"x"}))
    assert "not safe to unpack" in run("an4")
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "an4_sphere.tar.gz"}


def test_unpacked_files_take_neither_the_archives_modes_nor_its_dates(run, tmp_path):
    (tmp_path / "usual").touch()
    usual = (tmp_path / "usual").stat()
    run("an4")
    unpacked = (tmp_path / "out/an4/wav/ann/u1.sph").stat()
    assert unpacked.st_mode == usual.st_mode and unpacked.st_mtime >= usual.st_mtime


def test_damage_is_found_without_a_checksum(server, run, tmp_path):
    server.content = server.content[:9000] + b"damage" + server.content[9006:]
    assert "is damaged" in run("an4")
    assert not (tmp_path / "out/an4").exists()


def test_a_failed_download_or_a_wrong_name_is_one_message(server, run):
    server.content = b""
    assert "an4_sphere.tar.gz: Not Found" in run("an4")
    assert "Did you mean dev-clean?" in run("librispeech", "dev_clean")
    assert "name one corpus" in run()
