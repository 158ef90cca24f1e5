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


def _seconds(work: Callable[[], Any], repeats: int, device: str) -> float:
    """After as many calls to warm up."""
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        getattr(torch, device).synchronize()
    return (time.perf_counter() - start) / repeats


def attention(sizes: Any) -> dict[str, float]:
    """With a mask, SDPA's fast kernels take no grouped heads, so there keys and values are repeated."""
    device, (heads, kv_heads, dim) = _device(sizes), sizes.heads
    q, k, v = (
        torch.randn(1, n, sizes.tokens, dim, dtype=torch.bfloat16, device=device, requires_grad=True)
        for n in (heads, kv_heads, kv_heads)
    )
    seen = torch.tensor(sizes.packed_mask(), device=device)

    def causal() -> Any:
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return torch.autograd.grad(out, (q, k, v), q.detach())

    def packed() -> Any:
        keys, values = (each.repeat_interleave(heads // kv_heads, 1) for each in (k, v))
        return torch.autograd.grad(
            functional.scaled_dot_product_attention(q, keys, values, seen), (q, k, v), q.detach()
        )

    return {"causal": _seconds(causal, sizes.steps, device), "packed": _seconds(packed, sizes.steps, device)}


def training(objective: str, sizes: Any) -> dict[str, float]:
    """Two microbatches a step, with fused AdamW and clipping, and without recomputation or torch.compile."""
    device, rows = _device(sizes), sizes.rows(objective)
    config = transformers.AutoConfig.for_model(**PRESETS[sizes.preset], use_cache=False)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.float32)
    reference = copy.deepcopy(model).to(torch.bfloat16).requires_grad_(False) if objective == "dpo" else None
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, weight_decay=0, fused=True)

    def padded(lists: list[list[int]], fill: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in lists], True, fill).to(device)

    def microbatch(rows: list[dict[str, list[int]]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Ids and labels. The padding is on the right, so it needs no mask, and attention takes the causal kernel."""
        if objective == "pretrain":
            return (ids := padded([row["input_ids"] for row in rows], 0)), ids
        parts = [(row["prompt_ids"], row[name]) for name in ("chosen_ids", "rejected_ids") for row in rows]
        return padded([a + b for a, b in parts], 0), padded([[-100] * len(a) + b for a, b in parts], -100)

    def log_probs(network: Any, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits, labels = network(ids[:, :-1]).logits, labels[:, 1:]
        return (
            -functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels).sum(1)
        )

    microbatches = [microbatch(rows[: len(rows) // 2]), microbatch(rows[len(rows) // 2 :])]

    def step() -> None:
        for ids, labels in microbatches:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                if reference is None:
                    loss = model(ids, labels=labels).loss
                else:
                    known = log_probs(reference, ids, labels)
                    chosen, rejected = (log_probs(model, ids, labels) - known).chunk(2)
                    loss = -functional.logsigmoid(0.1 * (chosen - rejected)).mean()
            (loss / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return {"seconds": _seconds(step, sizes.steps // 2, device)}
