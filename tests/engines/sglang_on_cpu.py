"""Importing this lets SGLang run on a CPU with none of its compiled kernels, HiCache included."""
# ruff: noqa: E402

import hashlib
import importlib.abc
import importlib.machinery
import os
import sys
from array import array
from types import SimpleNamespace

import torch

os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1")


class NoKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Each name in `sgl_kernel` can be imported, and raises if it is called."""

    def find_spec(self, name, *_):
        if name == "sgl_kernel.scalar_type":  # SGLang has its own stand-in.
            raise ModuleNotFoundError(name)
        if name.partition(".")[0] == "sgl_kernel":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def kernel(name):
            if name.startswith("__"):
                raise AttributeError(name)

            def run(*_, **__):
                raise NotImplementedError(name)

            return run

        module.__getattr__ = kernel


class Done:
    """A stream or an event. A CPU has finished each copy when its call returns."""

    def __init__(self, *_, **__):
        pass

    def query(self):
        return True

    def elapsed_time(self, _):
        return 1.0

    record = wait = synchronize = wait_event = wait_stream = __init__


sys.meta_path.insert(0, NoKernels())
torch.cpu.Event = Done

from sglang.srt.mem_cache.cpp_utils import native_hash
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost


def python_hash(tokens, digest, page_size):
    """It gives what SGLang's extension of torch gives, without compiling that."""
    hashes = []
    for start in range(0, len(tokens), page_size):
        page = array("I", list(tokens[start : start + page_size]))
        digest = hashlib.sha256((digest or b"") + page.tobytes()).digest()
        hashes.append(digest.hex())
    return hashes


def get_hash(tokens, length, _width, _is_bigram, digest, page_size):
    hashes = python_hash(tokens[:length], digest, page_size or length)
    return hashes if page_size else hashes[0]


def to_host(host, device, host_indices, device_indices, *_):
    for ours, theirs in (host.k_buffer, device.k_buffer), (host.v_buffer, device.v_buffer):
        for layer, rows in enumerate(theirs):
            ours[host_indices, layer] = rows[device_indices]


def to_device(host, device, host_indices, device_indices, layer, *_, **__):
    for ours, theirs in (host.k_buffer, device.k_buffer), (host.v_buffer, device.v_buffer):
        theirs[layer][device_indices] = ours[host_indices, layer]


common._cuda_host_register = lambda *_, **__: None
native_hash._load_native_hash_module = lambda: SimpleNamespace(get_hash=get_hash)
MHATokenToKVPoolHost.backup_from_device_all_layer = to_host
MHATokenToKVPoolHost.load_to_device_per_layer = to_device
