"""Names an engine's weights by their contents: its tensors, or else the files that it started from."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._digests import loaded_files
from ..identity import Facts, digest_files, digest_tensors, facts_of, weight_files
from .settings import arguments

# With each of these, some weights are outside the model's tensors, or move between ranks by themselves.
_HIDING = """
    kt_weight_path enable_paged_experts ple_offload_embedding engram_config enable_hi_engram enable_eplb
    elastic_ep_backend
""".split()
_MOVING = re.compile(r"expert|engram|\bple\b|\bple_")
# What these name is no tensor of the model.
_SIDE_FILES = "quantization_param_path", "uno_lora_path", "kt_weight_path"


def runners(scheduler: Any) -> dict[str, Any]:
    """The model's runner, and those of its drafts, whose KV is in the pages too."""
    workers = filter(None, [scheduler.tp_worker, scheduler.draft_worker])
    found = [runner for worker in workers for _, runner in worker.weight_update_runners()]
    return {f"draft{index}" if index else "model": runner for index, runner in enumerate(found)}


def why_hidden(scheduler: Any) -> str | None:
    """Why the tensors of this engine do not show all of its weights, or None if they do."""
    given = arguments()
    if flags := [name for name in _HIDING if given.get(name)]:
        return f"with --{flags[0].replace('_', '-')}, the model's tensors do not show them"
    for runner in runners(scheduler).values():
        for name, layer in runner.model.named_modules():
            own = dict(layer.named_parameters(recurse=False))
            if any(each.is_meta for each in own.values()):
                return f"{name} is offloaded"
            # Some quantization methods move a layer's matrices into objects of their own.
            if any(kind.__name__ in ("LinearBase", "FusedMoE") for kind in type(layer).__mro__) and not any(
                each.numel() and "bias" not in key and "scale" not in key and each.dim() > 1
                for key, each in own.items()
            ):
                return f"{name} keeps its weights outside its parameters"
    return None


def live_digest(scheduler: Any) -> str:
    """Of this rank's part of the weights."""
    return digest_tensors(_tensors(scheduler))


def visible_digest(scheduler: Any) -> str:
    """Of the tensors that SGLang leaves in place although it hides others. They show a trainer's writes."""
    return digest_tensors(
        (name, each) for name, each in _tensors(scheduler) if not each.is_meta and not _MOVING.search(name)
    )


def _tensors(scheduler: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for role, runner in runners(scheduler).items():
        state = runner.model.state_dict(prefix=f"{role}.")
        yield from ((name, each) for name, each in state.items() if isinstance(each, torch.Tensor))


def adapter_facts(scheduler: Any) -> Facts:
    """The adapters of --lora-paths have ids that follow from their names and paths, and a page's key has only the id.

    An adapter that is loaded later gets a random id, so it shares no page with any other.
    """
    facts: Facts = {}
    if not (manager := getattr(scheduler.tp_worker.model_runner, "lora_manager", None)):
        return facts
    for key, adapter in manager.loras.items():
        if (known := manager.lora_refs[key]).lora_id == known.deterministic_id(known.lora_name, known.lora_path):
            tables = [
                adapter.embedding_layers,
                adapter.added_tokens_embeddings,
                *(each.weights for each in adapter.layers),
            ]
            weights = digest_tensors(each for table in tables for each in table.items())
            facts |= facts_of({"weights": weights, "config": adapter.config}, f"adapter.{key}")
    return facts


def side_file_facts() -> Facts:
    """A fact is empty where the files are not to be seen."""
    given = arguments()
    return {f"files.{name}": _digest(weight_files(given[name])) for name in _SIDE_FILES if given.get(name)}


def checkpoint_facts(scheduler: Any = None) -> Facts:
    """Of the files that the engine has loaded. A fact is empty where they are not to be seen, or have changed since."""
    given = arguments()
    if given["load_format"] not in ("auto", "safetensors", "gguf") or given["model_loader_extra_config"] not in (
        "{}",
        {},
    ):
        return {"files.model": ""}
    commit = scheduler and getattr(scheduler.model_config.hf_config, "_commit_hash", None)
    sources = {"model": (given["model_path"], commit or given["revision"])}
    if given["speculative_draft_model_path"]:
        sources["draft"] = given["speculative_draft_model_path"], given["speculative_draft_model_revision"]
    find = loaded_files if scheduler else weight_files
    return {f"files.{role}": _digest(find(*source, given["download_dir"])) for role, source in sources.items()}


def _digest(files: list[Path]) -> str:
    return digest_files(files) if files else ""
