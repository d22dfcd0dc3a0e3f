"""Trains small real models under DDP, FSDP2 and tensor parallelism, on GPUs if there are any, and prints the losses."""

import json
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
import transformers as t
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
MODELS = {
    "bert": lambda: t.BertForMaskedLM(t.BertConfig(vocab_size=40, **SMALL, **NO_DROPOUT)),
    "gpt2": lambda: t.GPT2LMHeadModel(t.GPT2Config(vocab_size=40, bos_token_id=0, eos_token_id=0, **GPT2)),
    "t5": lambda: t.T5ForConditionalGeneration(t.T5Config(vocab_size=40, dropout_rate=0.0, **T5)),
    "vit": lambda: t.ViTForImageClassification(t.ViTConfig(image_size=8, patch_size=4, **SMALL, **NO_DROPOUT)),
}


def batch(name):
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.randint(2, (2,))}
    tokens = torch.randint(1, 40, (2, 6))
    return {"input_ids": tokens, "attention_mask": (torch.arange(6) < 5).expand(2, 6).long(), "labels": tokens}


def sharded(model, mesh):
    for layers in [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]:
        for layer in layers if isinstance(layers[0], t.modeling_layers.GradientCheckpointingLayer) else []:
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    """Every feed-forward layer that widens is split by columns, and the one that narrows again by rows."""
    linears = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    plan = {name: ColwiseParallel() for name, each in linears.items() if each.out_features == 32}
    plan |= {name: RowwiseParallel() for name, each in linears.items() if each.in_features == 32}
    if not plan:  # GPT-2's layers are no `Linear`s, but its head is
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        plan = {"lm_head": ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())}
    return parallelize_module(model, mesh, plan)


def train(name, parallelise, mesh):
    torch.manual_seed(0)
    model = MODELS[name]().to(mesh.device_type).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = parallelise(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    torch.manual_seed(0 if parallelise is tensor_parallel else dist.get_rank())
    losses = []
    for step in range(3):
        loss = model(**{key: value.to(mesh.device_type) for key, value in batch(name).items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == 1:
            folder = f"{mesh.device_type}-{name}-{parallelise.__name__}"
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            checkpoints.save(state, checkpoint_id=folder)
            checkpoints.load(state, checkpoint_id=folder)
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return losses


def replicated(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    ways = (replicated, sharded, tensor_parallel)
    results = {f"{name} {way.__name__}": train(name, way, mesh) for name in MODELS for way in ways}
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()
