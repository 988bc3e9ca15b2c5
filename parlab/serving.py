"""Generating text on tensor-parallel ranks. Each holds a slice of the weights and of the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parlab._checks import check_whole
from parlab.comm.recording import annotate
from parlab.models import text
from parlab.models.attention import KeyValueCache
from parlab.models.decoder import Decoder
from parlab.models.hub import Checkpoint
from parlab.parallel._support.shard import shard_info
from parlab.parallel.tensor import check_plan, shard_tensors
from parlab.ranks import preload, report, run
from parlab.timeline import Trace

__all__ = ["Generation", "generate"]

MAX_POSITIONS = 8192  # for a model that names no limit of its own


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int] = field(repr=False)
    logits: Tensor | None = field(repr=False)  # (token, vocab): the scores that each token was chosen from
    weight_bytes: list[int]  # by rank
    cache_bytes: list[int]
    trace: Trace = field(repr=False)  # step 0 is the prefill, and each later step decodes one token


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int
    temperature: float
    top_k: int | None
    seed: int
    stop: list[int]
    keep_logits: bool


def generate(
    model: Decoder | str | PathLike[str],
    prompt: str | Sequence[int],
    tp: int = 1,
    *,
    max_tokens: int = 64,
    temperature: float = 0.0,
    top_k: int | None = None,
    seed: int = 0,
    chat: bool = True,
    stream: bool | Callable[[str], object] = True,
    keep_logits: bool = False,
    dtype: torch.dtype | None = None,
    device: str = "auto",
    transport: str = "auto",
) -> Generation:
    """Continue `prompt` on `tp` ranks, with a Decoder or with a Llama checkpoint's Hub name or folder.

    `temperature=0` is greedy. `chat` puts a text prompt in the checkpoint's chat template, if it has one.
    `stream` prints the text as it comes, or is a function to hand it to.
    """
    check_whole(tp=tp, max_tokens=max_tokens)
    check_whole(top_k=top_k, optional=True)
    if not (isinstance(temperature, int | float) and 0 <= temperature < math.inf):
        raise ValueError(f"temperature={temperature!r} must be 0 (greedy) or more.")
    if not (isinstance(seed, int) and 0 <= seed < 2**64):
        raise ValueError(f"seed={seed!r} must be a whole number, 0 or more.")
    if dtype not in (None, torch.float64, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype={dtype!r} must be a floating-point type of torch, such as torch.bfloat16.")
    checkpoint = Checkpoint(model) if isinstance(model, str | PathLike) else None
    decoder = checkpoint.skeleton() if checkpoint else model
    if not isinstance(decoder, Decoder):
        raise ValueError(f"Cannot serve a {type(model).__name__}. Give a Decoder, a Hub name or a folder.")
    if not checkpoint and any(parameter.is_meta for parameter in decoder.parameters()):
        raise ValueError("This Decoder is on the meta device, so it has no weights. Load some into it first.")
    check_plan(decoder, decoder.tp_plan, tp)
    if checkpoint:
        checkpoint.download()
        decoder = checkpoint.skeleton()
    ids, to_text = _tokenized(prompt, decoder.embed.num_embeddings, checkpoint, chat)
    limit = checkpoint.config.size("max_position_embeddings", MAX_POSITIONS) if checkpoint else MAX_POSITIONS
    if len(ids) + max_tokens > limit:
        raise ValueError(
            f"{len(ids)} prompt tokens and max_tokens={max_tokens} pass the limit, {limit}. Use fewer."
        )

    show = stream if callable(stream) else partial(print, end="", flush=True)
    tokens: list[int] = []
    shown = 0

    def on_token(_: int, token: int) -> None:
        nonlocal shown
        tokens.append(token)
        ready = to_text(tokens).rstrip("\ufffd")  # a character may be spread over several tokens
        if stream and ready[shown:]:
            show(ready[shown:])
            shown = len(ready)

    stop = checkpoint.stop_tokens() if checkpoint else []
    job = decoder, checkpoint, dtype, Request(ids, max_tokens, temperature, top_k, seed, stop, keep_logits)
    preload(__name__)
    done = run(
        _serve, *job, ranks=tp, device=device, transport=transport, quiet=not stream, on_report=on_token
    )
    if stream and (rest := to_text(tokens)[shown:] + "\n" * (stream is True)):
        show(rest)
    logits, weight_bytes, cache_bytes = zip(*done.results, strict=True)
    return Generation(to_text(tokens), tokens, logits[0], list(weight_bytes), list(cache_bytes), done.trace)


def _tokenized(
    prompt: Any, vocab: int, checkpoint: Checkpoint | None, chat: bool
) -> tuple[list[int], Callable[[list[int]], str]]:
    """The prompt's ids, and a function that turns ids into text: text in, text out; ids in, ids out."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not prompt:
        raise ValueError("The prompt is empty. Give some text, or token ids.")
    if not isinstance(prompt, str):
        if not (
            isinstance(prompt, Sequence)
            and all(isinstance(token, int) and 0 <= token < vocab for token in prompt)
        ):
            raise ValueError(f"Give the prompt as text, or as a list of token ids from 0 to {vocab - 1}.")
        return list(prompt), lambda tokens: " ".join(map(str, tokens))
    if checkpoint:
        tokenizer, turn = checkpoint.tokenizer(), chat and checkpoint.as_chat(prompt)
        return tokenizer.encode(turn or prompt, add_special_tokens=not turn).ids, tokenizer.decode
    if vocab != 256:
        raise ValueError(
            f"Text is read as bytes, which needs vocab=256, not {vocab}. Give token ids instead."
        )
    return text.encode(prompt).tolist(), text.decode


def _serve(
    model: Decoder, checkpoint: Checkpoint | None, dtype: torch.dtype | None, request: Request
) -> tuple[Tensor | None, int, int]:
    assert dist.group.WORLD
    model.requires_grad_(False).eval()
    if dist.get_world_size() > 1:
        shard_tensors(model, model.tp_plan, dist.group.WORLD, whole_output=True)
    for name, parameter in model.named_parameters():
        box = shard_info(parameter, name)
        piece = checkpoint.read(box.name, box.index) if checkpoint else parameter.detach()
        piece = piece.to(annotate.device(), dtype or parameter.dtype, copy=True)
        # In place, so that tied weights stay tied
        torch.utils.swap_tensors(parameter, nn.Parameter(piece, requires_grad=False))
    caches = [KeyValueCache(len(request.prompt) + request.max_tokens - 1) for _ in model.blocks]
    kept = []
    for token, logits in decode(model, caches, request):
        if dist.get_rank() == 0:
            report(token)
            kept += [logits] if request.keep_logits else []
    cache_bytes = sum(cache.store.nbytes for cache in caches if cache.store is not None)
    return torch.stack(kept) if kept else None, sum(p.nbytes for p in model.parameters()), cache_bytes


def decode(model: Decoder, caches: list[KeyValueCache], request: Request) -> Iterator[tuple[int, Tensor]]:
    """One pass over the whole prompt fills the caches (prefill). Each later pass feeds one token (decode)."""
    dice = torch.Generator().manual_seed(request.seed)
    new = request.prompt
    for index in range(request.max_tokens):
        with annotate.step(), annotate.span("decode" if index else "prefill", kind="forward"):
            logits = model(torch.tensor([new], device=annotate.device()), caches)[0, -1].cpu()
            # The ranks have the same logits and the same seed, so they choose alike and need not confer.
            token = choose_token(logits, request.temperature, request.top_k, dice)
        yield token, logits
        if token in request.stop:
            return
        new = [token]


def choose_token(logits: Tensor, temperature: float, top_k: int | None, dice: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    if top_k and top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -math.inf)
    return int(((logits.double() - logits.max()) / temperature).softmax(-1).multinomial(1, generator=dice))
