"""What must work after `pip install`. tools/test-install runs it in each place, beside the README and the sources."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from importlib.metadata import distribution
from pathlib import Path

if "--beside-nixl" in sys.argv:
    import torch
    from nixl import nixl_agent, nixl_agent_config

    agent = nixl_agent("first", nixl_agent_config(backends=["UCX"]))

import kvside
from kvside.device import HAS_CUDA, Device, Layer, Part

HERE, PACKAGE, SCRIPTS = Path(__file__).parent, Path(kvside.__file__).parent, Path(sys.prefix, "bin")
EMULATED = "--emulated" in sys.argv
KVSIDED, KVCTL = (["qemu-aarch64", PACKAGE / name] if EMULATED else [SCRIPTS / name] for name in ("kvsided", "kvctl"))


def libraries_of(pid):
    return {Path(line.split()[-1]) for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if ".so" in line}


@contextmanager
def node(*flags):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as home:
        command = [*KVSIDED, f"--dir={home}/cache", "--size=16MiB", "--listen=127.0.0.1:0", "--peer-timeout=20", *flags]
        with subprocess.Popen(command) as sidecar:
            try:
                with kvside.connect(f"{home}/cache", timeout=60) as client:
                    assert client.report()["pid"] == sidecar.pid
                    yield client, f"{home}/cache"
            finally:
                sidecar.terminate()
        assert sidecar.returncode == 0


def check_files():
    installed = distribution("kvside")
    assert kvside.__version__ == installed.version and not PACKAGE.is_relative_to(HERE)
    wanted = [path for path in (HERE / "kvside").rglob("*") if path.suffix in (".py", ".pyi", ".typed")]
    assert wanted and all((PACKAGE / path.relative_to(HERE / "kvside")).is_file() for path in wanted)
    (plugin,) = installed.entry_points.select(group="vllm.general_plugins")
    plugin.load()()  # With no vLLM, it does nothing.
    ours = {each for each in libraries_of("self") if each.name.startswith("libkvside")}
    assert ours and all(each.is_relative_to(PACKAGE.parent) for each in ours), ours


def check_bundle(sidecar_pid):
    assert HAS_CUDA
    licences = {each.name for each in distribution("kvside").files if each.parent.name == "bundled"}
    assert {"cuda-runtime", "libucx0", "libzmq5", "LGPL-3", "SOURCES"} <= licences
    ucx = {each for each in libraries_of(sidecar_pid) if re.match("libuc[mpst]", each.name)}
    assert len(ucx) >= 4 and all(each.is_relative_to(PACKAGE.parent) for each in ucx), ucx


def check_rdma_modules():
    """Each finds its libraries: libibverbs on the host, and UCX in the wheel."""
    modules = list(PACKAGE.parent.glob("kvside.libs/ucx/*"))
    assert len(modules) == 2
    for module in modules:
        found = subprocess.check_output(["ldd", "-r", module], text=True, stderr=subprocess.STDOUT)
        assert "libibverbs" in found and not re.search(r"not found|undefined|=> /(usr/)?lib/\S*libuc", found), found


def check_beside_nixl(client):
    cache, space = torch.rand(4, 1024), client.namespace("paged")
    agent.register_memory([cache])
    with Device(client, [Layer([cache])]) as device:
        (save := device.save(space, ["block"], [0])).commit()
        save.wait()
        device.load(client.lock(space, ["block"]), [Part([0], [3])]).wait()
    assert torch.equal(cache[0], cache[3]) and agent.get_agent_metadata()


check_files()
with ExitStack() as nodes:
    far, _ = nodes.enter_context(node())
    near, near_dir = nodes.enter_context(node(f"--peer={far.report()['listen']}"))
    value = bytes(range(256)) * 8192
    far.put(far.namespace("default"), ["pulled"], [value])
    with near.lock(near.namespace("default"), ["pulled"]) as lease:
        assert lease.wait().peer_hits == 1 and bytes(lease.view(0)) == value
    assert subprocess.check_output([*KVCTL, "--dir", near_dir, "get", "pulled"]) == value
    if "--bundled" in sys.argv:
        check_bundle(near.report()["pid"])
    if "--rdma" in sys.argv:
        check_rdma_modules()
    if "--beside-nixl" in sys.argv:
        check_beside_nixl(near)

if not EMULATED:
    (example,) = re.findall(r"```python\n(.*?)```", (HERE / "README.md").read_text(), re.DOTALL)
    assert subprocess.check_output([sys.executable, "-I", "-c", example], text=True) == "2 b'second chunk'\n"
    assert json.loads(subprocess.check_output([*KVCTL, "--json", "bench", "lookup"]))["lookup"]["ours"] > 0
if "--beside-nixl" in sys.argv:
    os._exit(0)  # NIXL 1.5.1 crashes as it unloads its own libnl, also in a process without kvside.
