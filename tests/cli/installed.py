"""What must work after `pip install`, and nothing else. tools/test-install runs it in each environment."""

import importlib
import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import kvside

package, source, scripts = Path(kvside.__file__).parent, Path(sys.argv[1]), Path(sys.prefix, "bin")
assert package.is_relative_to(sys.prefix)
assert kvside.__version__ == version("kvside")
wanted = [path.relative_to(source) for path in source.rglob("*") if path.suffix in (".py", ".pyi", ".typed")]
assert wanted and not [path for path in wanted if not (package / path).is_file()]

for module in package.glob("*.abi3.so"):
    importlib.import_module(f"kvside.{module.name.partition('.')[0]}")
libraries = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libkvside" in line}
assert libraries and all(Path(library).is_relative_to(sys.prefix) for library in libraries), libraries

with tempfile.TemporaryDirectory(dir="/dev/shm") as home:
    place = f"{home}/cache"
    with subprocess.Popen([scripts / "kvsided", "--dir", place, "--size", "4MiB"]) as sidecar:
        try:
            with kvside.connect(place) as client:
                client.put(client.namespace("default"), ["greeting"], [b"hello"])
                assert client.report()["pid"] == sidecar.pid
            assert subprocess.check_output([scripts / "kvctl", "--dir", place, "get", "greeting"]) == b"hello"
        finally:
            sidecar.terminate()
    assert sidecar.returncode == 0

with kvside.Sidecar("4MiB") as private, private.connect() as client:
    client.ping()
assert json.loads(subprocess.check_output([scripts / "kvctl", "--json", "bench", "lookup"]))["lookup"]["ours"] > 0
