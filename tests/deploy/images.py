"""Root file systems and images. This host makes them, since only it reaches Debian's packages."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from commands import ROOT, run

CACHE = ROOT / "build-package/images"


def cached(name, inputs, make):
    """Returns an archive that make(path) wrote, which is kept for as long as these texts and files stay the same."""
    digest = hashlib.sha256()
    for each in inputs:
        digest.update(each.read_bytes() if isinstance(each, Path) else each.encode())
    path = CACHE / f"{name}.{digest.hexdigest()[:16]}.tar"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        for stale in CACHE.glob(f"{name}.*"):
            stale.unlink()
        make(unfinished := CACHE / f"{name}.new.tar")
        unfinished.rename(path)
    return path


def debian(name, *packages):
    """A bare Debian 12 with these packages. Debian's slim image is the same, but needs a registry."""
    settings = run("apt-config", "dump", "Acquire::Check-Date", "Acquire::Check-Valid-Until", "Acquire::http::Proxy")
    flags = ["--variant=minbase", f"--aptopt={settings}", "--dpkgopt=force-unsafe-io"]
    flags += [f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in ("info", "locale", "man")]
    flags += [f"--include={package}" for package in packages]
    return cached(name, packages, lambda path: run("mmdebstrap", *flags, "bookworm", path, timeout_s=1800))


def image(name, base, *steps):
    """Returns an archive of the image localhost/NAME:test.

    Each step is a Containerfile and the files of its context. Its BASE is the step before it, or the root `base`.
    """

    def make(path):
        with tempfile.TemporaryDirectory() as scratch:
            buildah = ["buildah", f"--root={scratch}/store", f"--runroot={scratch}/run", "--storage-driver=vfs"]
            container = run(*buildah, "from", "scratch").strip()
            run(*buildah, "add", container, base, "/")
            run(*buildah, "commit", "--rm", container, name)
            (context := Path(scratch, "context")).mkdir()
            for recipe, *files in steps:
                for file in files:
                    shutil.copy(file, context)
                flags = ["--isolation=chroot", "--pull-never", f"--build-arg=BASE=localhost/{name}"]
                run(*buildah, "build", *flags, "--file", recipe, "--tag", name, context)
            run(*buildah, "push", name, f"docker-archive:{path}:localhost/{name}:test")

    return cached(name, [base.name, *(file for step in steps for file in step)], make)


def with_package(name, base, package):
    """The root `base`, after apt has installed the package in it with only what the package depends on."""

    def make(path):
        with tempfile.TemporaryDirectory() as root:
            run("tar", "--extract", "--file", base, "--directory", root)
            shutil.copy(package, f"{root}/kvside.deb")
            steps = "apt-get update && apt-get install -y --no-install-recommends /kvside.deb && apt-get clean"
            run("chroot", root, "env", "DEBIAN_FRONTEND=noninteractive", "sh", "-c", steps)
            run("tar", "--create", "--file", path, "--directory", root, ".")

    return cached(name, [base.name, package], make)
