"""Rewrites a Whisper model from safetensors for CTranslate2, whose own converter needs torch."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2.specs import WhisperSpec
from safetensors.numpy import load_file
from tokenizers import Tokenizer

# Not model*.safetensors: some repositories keep a second copy as model.fp32-*.
WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")


def weight_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in WEIGHTS for file in folder.glob(pattern))


def convert(original: Path, target: Path) -> None:
    config = json.loads((original / "config.json").read_bytes())
    tensors = {
        name.removeprefix("model."): tensor
        for file in weight_files(original)
        for name, tensor in load_file(file).items()
    }
    spec = WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    _fill(spec, tensors)

    tokenizer = Tokenizer.from_file(str(original / "tokenizer.json"))
    # Older tokenizers leave out the timestamps, which the engine knows by position alone.
    # One real token is "", and without it the engine takes the model for English-only.
    tokens = {number: token for token, number in tokenizer.get_vocab().items()}
    spec.register_vocabulary(
        [tokens.get(n, f"<|#{n}|>") for n in range(spec.get_vocabulary_size())]
    )
    number = tokenizer.token_to_id
    spec.config.lang_ids = list(range(number("<|en|>") or 0, number("<|translate|>") or 0))
    spec.config.suppress_ids = config.get("suppress_tokens") or []
    spec.config.suppress_ids_begin = config.get("begin_suppress_tokens") or []
    spec.validate()
    spec.optimize(quantization="int8")
    spec.save(str(target))
    for name in ("tokenizer.json", "preprocessor_config.json"):
        shutil.copyfile(original / name, target / name)


def _fill(spec: Any, tensors: dict[str, Any]) -> None:
    def put(part: Any, *names: str) -> None:
        """Several names are stacked into one matrix. Attention's keys have no bias."""
        weights = [tensors.pop(f"{name}.weight") for name in names]
        biases = [
            tensors.pop(f"{name}.bias", np.zeros(len(weight), weight.dtype))
            for name, weight in zip(names, weights, strict=True)
        ]
        fields = ("gamma", "beta") if hasattr(part, "gamma") else ("weight", "bias")
        for field, arrays in zip(fields, (weights, biases), strict=True):
            setattr(part, field, np.concatenate(arrays))

    def put_attention(part: Any, name: str, *groups: str) -> None:
        put(part.layer_norm, f"{name}_layer_norm")
        for linear, group in zip(part.linear, groups, strict=True):
            put(linear, *(f"{name}.{projection}_proj" for projection in group.split()))

    put(spec.encoder.conv1, "encoder.conv1")
    put(spec.encoder.conv2, "encoder.conv2")
    spec.decoder.embeddings.weight = words = tensors["decoder.embed_tokens.weight"]
    spec.decoder.projection.weight = tensors.get("proj_out.weight", words)
    for side in ("encoder", "decoder"):
        stack = getattr(spec, side)
        stack.position_encodings.encodings = tensors[f"{side}.embed_positions.weight"]
        put(stack.layer_norm, f"{side}.layer_norm")
        for number, layer in enumerate(stack.layer):
            name = f"{side}.layers.{number}"
            put_attention(layer.self_attention, f"{name}.self_attn", "q k v", "out")
            if side == "decoder":
                put_attention(layer.attention, f"{name}.encoder_attn", "q", "k v", "out")
            put(layer.ffn.layer_norm, f"{name}.final_layer_norm")
            put(layer.ffn.linear_0, f"{name}.fc1")
            put(layer.ffn.linear_1, f"{name}.fc2")
