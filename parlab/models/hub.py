"""Real Llama-architecture checkpoints, from the Hugging Face Hub or a folder, as our own Decoder."""

from __future__ import annotations

import json
import math
import re
import time
from functools import partial
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parlab._checks import check_number
from parlab._files import parse_json
from parlab.models.attention import rotary_frequencies
from parlab.models.decoder import Decoder
from parlab.models.text import read_text

_THEIR_NAMES = {
    r"^embed": "model.embed_tokens",
    r"^norm": "model.norm",
    r"^head": "lm_head",
    r"^blocks": "model.layers",
    r"attention_norm": "input_layernorm",
    r"mlp_norm": "post_attention_layernorm",
    r"attention\.(q|k|v|o)(ut)?": r"self_attn.\1_proj",
    r"mlp\.(gate|up|down)": r"mlp.\1_proj",
}
# Settings that change what transformers computes or reads for a Llama, and that a Decoder has no part for.
_NOT_BUILT = ("quantization_config", "sliding_window", "attention_chunk_size", "per_layer_config")
_FLOATS = ("F64", "F32", "F16", "BF16")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Checkpoint:
    """Making one reads only config.json, so that what cannot work is refused before the large download."""

    def __init__(self, name: str | PathLike[str]) -> None:
        from parlab._hf_config import Config

        if not all(map(find_spec, ["safetensors", "huggingface_hub", "tokenizers"])):
            raise ValueError("Real checkpoints need parlab's hub extra: pip install 'parlab[hub]'")
        self.name = str(name)
        self.folder = self._fetch("config.json")
        if not (self.folder / "config.json").exists():
            raise ValueError(f"{name} has no config.json. Name a folder that save_pretrained wrote.")
        self.config = Config.read(self.folder / "config.json")
        self.files: dict[str, Path] = {}
        self.tied = self.config.flag("tie_word_embeddings")

    def skeleton(self) -> Decoder:
        """The model on the meta device: every shape, and no memory."""
        get, bias = self.config.get, self.config.flag("attention_bias")
        rope = self._rope()
        found: dict[str, tuple[Any, list[Any]]] = {
            "model_type": (get("model_type"), ["llama"]),
            "hidden_act": (get("hidden_act", "silu"), ["silu"]),
            "rope_type": (rope["rope_type"], ["default", "linear", "llama3"]),
            "partial_rotary_factor": (rope["partial_rotary_factor"], [1]),
            "mlp_bias": (self.config.flag("mlp_bias"), [bias]),
            "is_causal": (self.config.flag("is_causal", True), [True]),
            **{key: (get(key), [None]) for key in _NOT_BUILT},
        }
        kinds = get("layer_types", [])
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            if kind != "full_attention":
                found["layer_types"] = kind, ["full_attention"]
        for key, (value, known) in found.items():
            if value not in known:
                raise ValueError(
                    f"{self.name} has {key}={value!r}, but parlab needs {' or '.join(map(repr, known))}. "
                    "Use a plain Llama model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
                )
        size = partial(self.config.size, least=1, most=10**7)
        vocab, width, ffn = size("vocab_size"), size("hidden_size"), size("intermediate_size")
        layers, heads = size("num_hidden_layers", most=1000), size("num_attention_heads")
        kv_heads = size("num_key_value_heads", default=heads)
        head_dim = size("head_dim", default=width // heads, most=10_000)
        try:
            rotary = rotary_frequencies(head_dim, rope["rope_theta"])
            if rope["rope_type"] == "linear":
                rotary = tuple(frequency / rope["factor"] for frequency in rotary)
            if rope["rope_type"] == "llama3":
                rotary = tuple(_stretched(frequency, rope) for frequency in rotary)
        except (KeyError, TypeError, ZeroDivisionError) as error:
            raise ValueError(f"The config.json of {self.name} lacks a Llama's setting: {error}.") from None
        eps = get("rms_norm_eps", 1e-6)
        check_number(rms_norm_eps=eps)
        sizes = vocab, width, layers, heads, kv_heads, ffn
        with torch.device("meta"):
            return Decoder(*sizes, self.tied, bias, head_dim=head_dim, eps=eps, rotary=rotary)

    def _rope(self) -> dict[str, Any]:
        """The rotary settings, which have had several spellings. Each has the priority that transformers gives it."""
        get = self.config.get
        rope = get("rope_scaling") or get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise ValueError(
                f"The config.json of {self.name} has rope settings of {rope!r:.40}, not an object."
            )
        if any(isinstance(value, dict) for value in rope.values()):
            raise ValueError(
                f"{self.name} has rope settings for each kind of layer. Use a plain Llama model."
            )
        first_length = "original_max_position_embeddings"
        defaults = {
            "rope_type": rope.get("type", "default"),
            "rope_theta": get("rope_theta", 10_000),
            "partial_rotary_factor": get("partial_rotary_factor", 1),
            first_length: get("max_position_embeddings", 2048),
        }
        rope = defaults | rope
        return rope | {first_length: get(first_length, rope[first_length])}

    def download(self) -> None:
        """Fetch the weights and the tokenizer, and see that every weight is there with the right shape.

        The files may show that the head is not tied after all, so ask for the skeleton again afterwards.
        """
        from safetensors import SafetensorError, safe_open

        self.folder = self._fetch("*config.json", "*.index.json", "tokenizer.json", "chat_template.jinja")
        if (self.folder / "adapter_config.json").exists():
            raise ValueError(
                f"{self.name} has an adapter_config.json, and parlab applies no adapters. "
                "Merge it into the weights with merge_and_unload(), and save that model to a new folder."
            )
        self.files, shapes, dtypes = {}, {}, {}
        for path in self._weight_files():
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is no dict)
                        if name in self.files:
                            raise ValueError(
                                f"{name} is in both {self.files[name]} and {path}. Save the model again."
                            )
                        stored = file.get_slice(name)
                        self.files[name] = path
                        shapes[name], dtypes[name] = stored.get_shape(), stored.get_dtype()
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{path} is damaged or missing ({error}). Download it again.") from None
        if self.tied and _HEAD in shapes and _EMBEDDING in shapes:
            self.tied = shapes[_HEAD] == shapes[_EMBEDDING] and self._head_is_the_embedding(shapes[_HEAD][0])
        for ours, parameter in self.skeleton().named_parameters():
            if shapes.get(name := _their_name(ours)) != list(parameter.shape):
                raise ValueError(
                    f"config.json calls for {name} of shape {list(parameter.shape)}, but the safetensors "
                    f"files in {self.folder} hold {shapes.get(name, 'none')}. Download or save the model again."
                )
            if dtypes[name] not in _FLOATS:
                raise ValueError(f"{name} is stored as {dtypes[name]}. Use a model that is not quantised.")

    def _weight_files(self) -> list[Path]:
        """The file that config.json names, or else model.safetensors, or else those in the index. No others."""
        chosen = self.config.get("transformers_weights")
        for name in [chosen] if chosen else ["model.safetensors", "model.safetensors.index.json"]:
            if self._fetched([name])[0].exists():
                break
        else:
            raise ValueError(
                f"{self.name} has no {chosen or 'model.safetensors and no index'}. Save it with save_pretrained."
            )
        if not name.endswith(".json"):
            return [self.folder / name]
        index = self._json(name).get("weight_map")
        if not isinstance(index, dict) or not index:
            raise ValueError(f"{self.folder / name} has no weight_map. Download or save the model again.")
        return self._fetched(list(index.values()))

    def _fetched(self, names: list[Any]) -> list[Path]:
        for name in names:
            if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(
                    f"{self.name} names {name!r}, which is no file in its folder. Save it again."
                )
        names = sorted(set(names))
        self.folder = self._fetch(*names)
        return [self.folder / name for name in names]

    def _head_is_the_embedding(self, rows: int) -> bool:
        """transformers keeps a stored head that differs from the embedding, whatever config.json says."""
        parts = [(slice(start, min(start + 4096, rows)),) for start in range(0, rows, 4096)]
        return all(self.read("head.weight", part).equal(self.read("embed.weight", part)) for part in parts)

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        """One slice of one of the Decoder's weights. The file is mapped, so the rest is never loaded."""
        from safetensors import safe_open

        with safe_open(self.files[_their_name(name)], "pt") as file:
            return file.get_slice(_their_name(name))[index]

    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        if not (described := self._json("tokenizer.json")):
            raise ValueError(f"{self.name} has no tokenizer.json. Add it, or give the prompt as token ids.")
        try:
            # transformers pads and truncates only when asked, whatever the file says.
            return Tokenizer.from_str(json.dumps(described | {"padding": None, "truncation": None}))
        except Exception as error:  # the library raises no narrower class
            raise ValueError(
                f"The tokenizer.json of {self.name} is damaged ({error}). Download it again."
            ) from None

    def as_chat(self, prompt: str) -> str | None:
        """The prompt as a user's turn, in the model's chat template; None if it has none."""
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def raise_exception(message: str) -> None:  # how a template refuses a conversation
            raise TemplateError(message)

        settings = self._json("tokenizer_config.json")
        if (template := self._chat_template(settings)) is None:
            return None
        tokens = {key: settings.get(key) for key in settings if key.endswith("_token")}
        tokens = {
            key: token["content"] if isinstance(token, dict) else token for key, token in tokens.items()
        }
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals.update(raise_exception=raise_exception, strftime_now=time.strftime)
        turn = [{"role": "user", "content": prompt}]
        try:
            return jinja.from_string(template).render(tokens, messages=turn, add_generation_prompt=True)
        except TemplateError as error:
            raise ValueError(f"The chat template of {self.name} fails ({error}). Use chat=False.") from None

    def stop_tokens(self) -> list[int]:
        settings = self._json("generation_config.json") or {"eos_token_id": 2} | self.config.values
        stop = settings.get("eos_token_id")
        return [stop] if isinstance(stop, int) else stop or []

    def _chat_template(self, settings: dict[str, Any]) -> str | None:
        """A file of its own comes first. The tokenizer's settings hold one template, or a list of named ones."""
        if (path := self.folder / "chat_template.jinja").exists():
            return read_text(path)
        stored = settings.get("chat_template")
        if stored is None or isinstance(stored, str):
            return stored
        for entry in stored if isinstance(stored, list) else []:
            match entry:
                case {"name": "default", "template": str(template)}:
                    return template
        raise ValueError(f"{self.name} has no chat template named 'default'. Use chat=False.")

    def _fetch(self, *patterns: str) -> Path:
        from parlab._hf_config import fetch

        return fetch(self.name, *patterns)

    def _json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return parse_json(read_text(path), path) if path.exists() else {}


def _their_name(name: str) -> str:
    for ours, theirs in _THEIR_NAMES.items():
        name = re.sub(ours, theirs, name)
    return name


def _stretched(frequency: float, rope: dict[str, float]) -> float:
    """Llama 3.1 slows the pairs that turned little in its first context length, and blends the rest."""
    turns = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = min(1, max(0, (turns - low) / (high - low)))
    return frequency * (kept + (1 - kept) / rope["factor"])
