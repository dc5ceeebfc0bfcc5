"""Adds the libraries that a plain wheel needs, with UCX's modules and all licences, and prints the new wheel's path.

Usage: bundle.py WHEEL ROOT CUDA OUT. ROOT has the libraries of the wheel's architecture, and CUDA its Python packages.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

GLIBC_MINOR_MOST = 35  # Ubuntu 22.04.
WHEEL_BYTES_MOST = 30 << 20
# Their code is compiled in, so no file of the wheel leads to them.
HEADER_PACKAGES = ("cppzmq-dev", "libcli11-dev", "libmsgpack-cxx-dev", "libxxhash-dev", "nlohmann-json3-dev")
# These use the host's libibverbs, which must match the host's providers. On a host without it, UCX has only TCP.
UCX_MODULES = ("libuct_ib", "libuct_rdmacm")
# UCX looks for modules whose names end as that of libucs does: beside libucs, and then in the host's folder. A module
# of the host would load a second libucs and abort, so ours get an ending that no other has.
UCX_ENDING = ".so.kvside"


def run(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def stem(library: str) -> str:
    """The name without auditwheel's hash, and without the version."""
    return re.sub(r"-[0-9a-f]{8}(?=\.)", "", library).partition(".so")[0]


def add_ucx_modules(tree: Path, system: Path) -> None:
    libraries = tree / "kvside.libs"
    (core,) = libraries.glob("libucs-*")
    core.rename(libraries / (core.name.partition(".")[0] + UCX_ENDING))
    (libraries / "ucx").mkdir()
    for name in UCX_MODULES:
        module = shutil.copyfile(system / "ucx" / f"{name}.so.0", libraries / "ucx" / (name + UCX_ENDING))
        run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN:$ORIGIN/..", module)
    ours = {stem(each.name): each for each in libraries.rglob("libuc*")}
    for each in ours.values():
        run("patchelf", "--set-soname", each.name, each)
    for user in *ours.values(), tree / "kvside/kvsided", tree / "kvside/kvside-bench":
        for needed in run("patchelf", "--print-needed", user).split():
            if stem(needed) in ours and needed != ours[stem(needed)].name:
                run("patchelf", "--replace-needed", needed, ours[stem(needed)].name, user)


def add_licences(tree: Path, cuda: Path) -> None:
    """Each architecture has the same Debian packages, so the host's serve for all."""
    (folder,) = (each / "licenses/bundled" for each in tree.glob("*.dist-info"))
    folder.mkdir()
    owners = run("dpkg", "--search", *(f"*-linux-gnu/{stem(each.name)}.so.*" for each in tree.glob("kvside.libs/lib*")))
    packages = sorted({line.partition(":")[0] for line in owners.splitlines()}.union(HEADER_PACKAGES))
    for package in packages:
        text = Path("/usr/share/doc", package, "copyright").read_text()
        (folder / package).write_text(text)
        for name in re.findall(r"/usr/share/common-licenses/([\w.-]*\w)", text):
            if (common := Path("/usr/share/common-licenses", name)).exists():
                shutil.copyfile(common, folder / name)
    (licence,) = cuda.glob("nvidia_cuda_runtime-*.dist-info/licenses/*")
    shutil.copyfile(licence, folder / "cuda-runtime")
    sources = run("dpkg-query", "--show", "--showformat=${Package}: ${source:Package} ${source:Version}\n", *packages)
    (folder / "SOURCES").write_text(f"Each library is built from this source package of Debian 12.\n\n{sources}")


def main(wheel: Path, root: Path, cuda: Path, out: Path) -> None:
    architecture = wheel.stem.partition("linux_")[2]
    folders = [root / top / f"{architecture}-linux-gnu" for top in ("usr/lib", "lib")]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run("auditwheel", "repair", "--ldpaths", ":".join(map(str, folders)), "--wheel-dir", scratch, wheel)
        (repaired,) = scratch.glob("*.whl")
        if min(map(int, re.findall(r"manylinux_2_(\d+)", repaired.name)), default=99) > GLIBC_MINOR_MOST:
            sys.exit(f"wheel: {repaired.name} needs a later system than Ubuntu 22.04; build it on Debian 12")
        run("wheel", "unpack", "--dest", scratch / "tree", repaired)
        (tree,) = (scratch / "tree").iterdir()
        add_ucx_modules(tree, folders[0])
        add_licences(tree, cuda)
        out.mkdir(exist_ok=True)
        run("wheel", "pack", "--dest-dir", out, tree)
        if (size := (out / repaired.name).stat().st_size) > WHEEL_BYTES_MOST:
            sys.exit(f"wheel: it has {size >> 20} MiB, which is past the limit of {WHEEL_BYTES_MOST >> 20}")
        print(out / repaired.name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
