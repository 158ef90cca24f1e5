"""PyTorch's side of the GPU benchmark: SDPA, and transformers' model with float32 weights under bfloat16 autocast."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn import functional

from meshlm.configs.presets import PRESETS


def _device(sizes: Any) -> str:
    if sizes.preset != "tiny" and not torch.cuda.is_available():
        raise SystemExit("This build of PyTorch finds no GPU.")
    return "cpu" if sizes.preset == "tiny" else "cuda"


def _seconds(function: Callable[[], Any], repeats: int, device: str) -> float:
    """Returns the mean time of `repeats` calls of `function`, after as many calls to warm up."""
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(repeats):
            function()
        getattr(torch, device).synchronize()
    return (time.perf_counter() - start) / repeats


def attention(sizes: Any) -> dict[str, float]:
    """Returns the seconds of SDPA's forward and backward pass, on a causal row and on a packed one.

    With a mask, SDPA's fast kernels take no grouped heads, so for the packed row keys and values are repeated.
    """
    device = _device(sizes)
    heads, kv_heads, dim = sizes.heads
    q, k, v = (
        torch.randn(1, n, sizes.tokens, dim, dtype=torch.bfloat16, device=device, requires_grad=True)
        for n in (heads, kv_heads, kv_heads)
    )
    mask = torch.tensor(sizes.packed_mask(), device=device)

    def causal() -> Any:
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return torch.autograd.grad(out, (q, k, v), q.detach())

    def packed() -> Any:
        keys, values = (tensor.repeat_interleave(heads // kv_heads, 1) for tensor in (k, v))
        out = functional.scaled_dot_product_attention(q, keys, values, attn_mask=mask)
        return torch.autograd.grad(out, (q, k, v), q.detach())

    return {"causal": _seconds(causal, sizes.steps, device), "packed": _seconds(packed, sizes.steps, device)}


def training(objective: str, sizes: Any) -> dict[str, float]:
    """Returns the seconds of a training step.

    A step has two microbatches, fused AdamW and clipping. It uses neither recomputation nor torch.compile.
    """
    device = _device(sizes)
    rows = sizes.rows(objective)
    config = transformers.AutoConfig.for_model(**PRESETS[sizes.preset], use_cache=False)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.float32)
    reference = copy.deepcopy(model).to(torch.bfloat16).requires_grad_(False) if objective == "dpo" else None
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, weight_decay=0, fused=True)

    def padded(lists: list[list[int]], fill: int) -> torch.Tensor:
        tensors = [torch.tensor(ids) for ids in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=fill).to(device)

    def microbatch(rows: list[dict[str, list[int]]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns ids and labels. Padding on the right needs no mask, so attention takes the causal kernel."""
        if objective == "pretrain":
            ids = padded([row["input_ids"] for row in rows], fill=0)
            return ids, ids
        sequences = [(row["prompt_ids"], row[name]) for name in ("chosen_ids", "rejected_ids") for row in rows]
        ids = padded([prompt + answer for prompt, answer in sequences], fill=0)
        labels = padded([[-100] * len(prompt) + answer for prompt, answer in sequences], fill=-100)
        return ids, labels

    def log_probs(network: Any, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = network(ids[:, :-1]).logits
        labels = labels[:, 1:]
        losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return -losses.view_as(labels).sum(1)

    microbatches = [microbatch(rows[: len(rows) // 2]), microbatch(rows[len(rows) // 2 :])]

    def step() -> None:
        for ids, labels in microbatches:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                if reference is None:
                    loss = model(ids, labels=labels).loss
                else:
                    reference_log_probs = log_probs(reference, ids, labels)
                    chosen, rejected = (log_probs(model, ids, labels) - reference_log_probs).chunk(2)
                    loss = -functional.logsigmoid(0.1 * (chosen - rejected)).mean()
            (loss / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return {"seconds": _seconds(step, sizes.steps // 2, device)}
