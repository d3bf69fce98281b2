"""Fetch the console's libraries again: python scripts/vendor.py. It needs npm.

To upgrade one, change its version here, and run this and the console's tests.
"""

import hashlib
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "gateway" / "console" / "vendor"
FILES = {  # by release: each file's path in it, and its name here
    "@highlightjs/cdn-assets@11.13.0": {
        "es/highlight.min.js": "highlight.js",
        "LICENSE": "highlight.LICENSE",
    },
    "markdown-it@15.2.2": {
        "dist/browser/markdown-it.esm.min.mjs": "markdown-it.js",
        "LICENSE": "markdown-it.LICENSE",
    },
    "temml@0.14.0": {
        "dist/temml.min.js": "temml.js",
        "LICENSE": "temml.LICENSE",
    },
    # The licences of what markdown-it's file bundles.
    "entities@8.1.0": {"LICENSE": "entities.LICENSE"},
    "linkify-it@6.1.3": {"LICENSE": "linkify-it.LICENSE"},
    "mdurl@2.1.0": {"LICENSE": "mdurl.LICENSE"},
    "punycode.js@2.3.1": {"LICENSE-MIT.txt": "punycode.LICENSE"},
    "uc.micro@3.0.0": {"LICENSE.txt": "uc.micro.LICENSE"},
}
_HEADING = """\
# Other people's code

These files are copied unchanged from npm releases by `scripts/vendor.py`, which also writes this
list. Each library is under the licence that stands beside it.

| File | Release | Path in it | SHA-256 |
|---|---|---|---|
"""


def fetch(release: str) -> dict[str, bytes]:
    """The wanted files, by their paths in it."""
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["npm", "pack", "--silent", release], cwd=scratch, check=True)
        with tarfile.open(next(Path(scratch).iterdir())) as archive:
            archive.extractall(scratch, filter="data")
        return {path: Path(scratch, "package", path).read_bytes() for path in FILES[release]}


def listing() -> str:
    """Of the files as they are now."""
    rows = (
        (name, release, path, hashlib.sha256((FOLDER / name).read_bytes()).hexdigest())
        for release, files in FILES.items()
        for path, name in files.items()
    )
    return _HEADING + "".join(f"| `{'` | `'.join(row)}` |\n" for row in rows)


def main() -> None:
    fetched = {FILES[r][path]: body for r in FILES for path, body in fetch(r).items()}
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for name, body in fetched.items():
        (FOLDER / name).write_bytes(body)
    (FOLDER / "README.md").write_text(listing())


if __name__ == "__main__":
    main()
