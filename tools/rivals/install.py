"""Builds kvside, and installs each rival into an environment of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PIP_ARGUMENTS = {
    "mooncake": ["mooncake-transfer-engine-non-cuda==0.3.13.post1"],
    "datasystem": ["openyuanrong-datasystem==0.8.1"],
    "lmcache": ["lmcache[nixl]==0.5.7.post1"],
    "nixl": ["--no-deps", "nixl==1.5.2", "nixl-cu12==1.5.2", "numpy==2.4.6"],  # It asks for torch, and needs none.
    "valkey": ["valkey==6.2.0", "libvalkey==4.2.1"],
    "plot": ["matplotlib==3.11.2"],
}
VALKEY_SERVER = "valkey-server=9.1.0"


def execute(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def install(name: str, scratch: Path) -> Path:
    """Returns the environment's Python."""
    if name == "kvside":
        execute(ROOT / "tools/setup")
        execute(ROOT / "tools/build", "python-package")
        return Path(sys.executable)

    home = scratch / name
    python, receipt, wanted = home / "bin/python", home / "installed", " ".join(PIP_ARGUMENTS[name])
    if not receipt.exists() or receipt.read_text() != wanted:
        print(f"Installing {name} in {home}", file=sys.stderr)
        execute(sys.executable, "-m", "venv", home)
        execute(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *PIP_ARGUMENTS[name])
        receipt.write_text(wanted)
    if name == "valkey" and not (home / "bin/valkey-server").exists():
        (home / "bin/valkey-server").symlink_to(valkey_server(home / "server"))
    return python


def valkey_server(prefix: Path) -> Path:
    if conda := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None):
        execute(conda, "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", VALKEY_SERVER)
        return prefix / "bin/valkey-server"
    if found := shutil.which("valkey-server") or shutil.which("redis-server"):
        print(f"There is no micromamba or conda to install {VALKEY_SERVER}, so {found} stands in.", file=sys.stderr)
        return Path(found)
    raise RuntimeError("Valkey needs micromamba, conda, valkey-server or redis-server on PATH")
