"""Downloads a public corpus and unpacks it, ready to train on. Run it again to resume.

    python -m asr.prepare an4
    python -m asr.prepare librispeech [PART ...]     # by default train-clean-5 and dev-clean-2

The parts are train-clean-5, dev-clean-2, train-clean-100, train-clean-360, train-other-500,
dev-clean, dev-other, test-clean and test-other.
"""

import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from absl import flags

from common.cli import command
from common.io.download import download, unpack
from common.io.errors import Refusal, suggest

FLAGS = command.new_flags()
OUTPUT_DIR = flags.DEFINE_string("output_dir", "data", "Where the corpus goes.", flag_values=FLAGS)
MIRROR = flags.DEFINE_string("mirror", "", "The URL of a folder that holds the same archives.", flag_values=FLAGS)
MD5 = flags.DEFINE_string("md5", "", "The checksum to expect of one archive, if not Keel's.", flag_values=FLAGS)


class Archive(NamedTuple):
    url: str
    md5: str  # Empty where none is known.
    folder: str  # That it unpacks to.
    manifests: tuple[str, ...]  # Inside that folder.


def _librispeech(part: str, resource: int, md5: str) -> tuple[str, Archive]:
    """`resource` is OpenSLR's number for the corpus."""
    url = f"https://www.openslr.org/resources/{resource}/{part}.tar.gz"
    return part, Archive(url, md5, f"LibriSpeech/{part}", (".",))


# Addresses and checksums are as public recipes give them. None has been checked against its host.
AN4 = Archive(
    "https://dldata-public.s3.us-east-2.amazonaws.com/an4_sphere.tar.gz",
    "",
    "an4",
    ("etc/an4_train.fileids", "etc/an4_test.fileids"),
)
LIBRISPEECH = dict(
    [
        _librispeech("train-clean-5", 31, "5df7d4e78065366204ca6845bb08f490"),
        _librispeech("dev-clean-2", 31, "6d7ab67ac6a1d2c993d050e16d61080d"),
        _librispeech("dev-clean", 12, "42e2234ba48799c1f50f24a7926300a1"),
        _librispeech("test-clean", 12, "32fa31d27d2e1cad72775fee3f4849a9"),
        _librispeech("train-clean-100", 12, "2a93770f6d5c6c964bc36631d331a522"),
        _librispeech("train-clean-360", 12, "c0e676e450a7ff2f54aeade5171606fa"),
        _librispeech("train-other-500", 12, "d1a0fd59409feb2c614ce4d30c387708"),
        _librispeech("dev-other", 12, "c8d0bcc9cca99d4f8b62fcc847357931"),
        _librispeech("test-other", 12, "fb5a50374b501bb3bac4815ee91d3135"),
    ]
)


def main(arguments: list[str]) -> command.Outcome:
    archives = _choose(arguments)
    folder = Path(OUTPUT_DIR.value).expanduser()
    if MD5.value and len(archives) > 1:
        raise Refusal("--md5 is the checksum of one archive. Name one part.")
    manifests = [manifest for archive in archives for manifest in _prepare(archive, folder)]
    lines = ["Ready:", *(f"  {manifest}" for manifest in manifests)]
    if any("train" in manifest.name for manifest in manifests):
        uses = [f"--{use}_manifest={path}" for path in manifests for use in ("train", "dev") if use in path.name]
        recipe = "ds2_an4" if archives == [AN4] else "ds2"
        lines += ["To train:", f"  python -m asr.train --config=configs/{recipe}.py {shlex.join(uses)}"]
    return command.Outcome({"manifests": [str(manifest) for manifest in manifests]}, "\n".join(lines))


def _choose(arguments: list[str]) -> list[Archive]:
    match arguments:
        case ["an4"]:
            return [AN4]
        case ["librispeech", *parts]:
            for part in parts:
                if part not in LIBRISPEECH:
                    raise Refusal(f"LibriSpeech has no part {part!r}. {suggest(part, LIBRISPEECH)}")
            return [LIBRISPEECH[part] for part in dict.fromkeys(parts or ["train-clean-5", "dev-clean-2"])]
    raise Refusal("name one corpus: python -m asr.prepare an4, or python -m asr.prepare librispeech [PART ...].")


def _prepare(archive: Archive, folder: Path) -> list[Path]:
    """Downloads and unpacks it, unless it is there already. Returns its manifests."""
    name = archive.url.rpartition("/")[2]
    url = f"{MIRROR.value.rstrip('/')}/{name}" if MIRROR.value else archive.url
    try:
        if not (folder / archive.folder).exists():
            folder.mkdir(parents=True, exist_ok=True)
            download(url, folder / name, MD5.value or archive.md5)
            unpack(folder / name, folder, archive.folder)
    except OSError as error:
        raise Refusal(f"can't write to {folder}: {error.strerror}. Choose another --output_dir.") from error
    manifests = [folder / archive.folder / manifest for manifest in archive.manifests]
    for manifest in manifests:
        if not manifest.exists():
            raise Refusal(f"{folder / archive.folder} is there but lacks {manifest.name}. Move it away and run again.")
    return manifests


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
