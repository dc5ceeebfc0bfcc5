"""Tiny random models and adapters, and a real engine that takes new ones by each of vLLM's routes."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.lora.request import LoRARequest
from vllm_engine import Driver

TINY = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.2}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TINY_OPTIONS = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 16 << 20}
ROUTES = ("reload", "transfer", "call", "write")
RANK = 8


def save_checkpoint(folder, version):
    """The versions differ in one tensor only, which decides the first layer's values."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY))
    torch.manual_seed(version)
    model.model.layers[0].self_attn.v_proj.weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    return str(folder)


def save_adapter(folder, version):
    """Over whatever is there."""
    Path(folder).mkdir(exist_ok=True)
    noise, layer = torch.Generator().manual_seed(version), "base_model.model.model.layers.0.self_attn.v_proj"
    shapes = {"lora_A": (RANK, TINY["hidden_size"]), "lora_B": (TINY["num_key_value_heads"] * TINY["head_dim"], RANK)}
    tensors = {f"{layer}.{name}.weight": torch.randn(shape, generator=noise) / 3 for name, shape in shapes.items()}
    save_file(tensors, f"{folder}/adapter_model.safetensors")
    settings = {"r": RANK, "lora_alpha": RANK, "target_modules": ["v_proj"]}
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))


def write_in_place(model, checkpoint):
    """Through `.data`, which moves no version counter."""
    fresh = load_file(f"{checkpoint}/model.safetensors")["model.layers.0.self_attn.v_proj.weight"]
    fused = model.model.layers[0].self_attn.qkv_proj
    getattr(fused, "base_layer", fused).weight.data[-len(fresh) :] = fresh


@dataclass
class Update(base.WeightTransferUpdateInfo):
    checkpoint: str


class FileTransfer(base.WeightTransferEngine):
    """A backend of the weight-transfer API that needs no GPU."""

    init_info_cls, update_info_cls = base.WeightTransferInitInfo, Update

    def update_weights(self, update_info):
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info):
        write_in_place(self.model, update_info.checkpoint)

    def _nothing(self, *_):
        pass

    init_transfer_engine = start_weight_update = finish_weight_update = shutdown = _nothing


class Learner(Driver):
    def __init__(self, model, adapter=None, **options):
        WeightTransferEngineFactory.register_engine("files", FileTransfer)
        self.adapter = adapter and LoRARequest("tuned", 1, adapter)
        options |= {"enable_lora": bool(adapter), "max_lora_rank": RANK, "weight_transfer_config": {"backend": "files"}}
        super().__init__(model, **TINY_OPTIONS | options)

    def update(self, route, checkpoint):
        if route == "reload":
            self.llm.collective_rpc("reload_weights", kwargs={"weights_path": checkpoint})
        elif route == "transfer":
            self.llm.start_weight_update()
            self.llm.update_weights({"update_info": {"checkpoint": checkpoint}})
            self.llm.finish_weight_update()
        elif route == "call":
            self.llm.apply_model(lambda model: write_in_place(model, checkpoint))
        else:
            write_in_place(self.core.model_executor.driver_worker.get_model(), checkpoint)

    def reread_adapter(self):
        self.engine.add_lora(LoRARequest("tuned", 1, self.adapter.lora_path, load_inplace=True))

    def reset(self):
        assert self.llm.reset_prefix_cache()

    def nap(self):
        self.llm.sleep(1)
        self.llm.wake_up()

    def answer(self, prompt, is_tuned=False):
        """The tokens, and how many came from kvside."""
        before = self.counter("kvside_hit_tokens"), self.counter("kvside_failed_loads")
        tokens = self.ask(prompt, adapter=self.adapter if is_tuned else None).tokens
        has_failed = self.counter("kvside_failed_loads") > before[1]
        return tokens, 0 if has_failed else self.counter("kvside_hit_tokens") - before[0]


class Scaled(Driver):
    def scale(self, rank, factor):
        def write(worker):
            if worker.rank == rank:
                worker.get_model().model.layers[0].self_attn.o_proj.weight.data.mul_(factor)

        self.llm.collective_rpc(write)
