"""DINOv2 and SigLIP checkpoints, converted to the one set of named arrays that `forward.py` runs.

A linear layer NAME has NAME.weight, shape (outputs, inputs), and NAME.bias. A layer normalisation has NAME.gain and
NAME.offset. Constant factors (pixel statistics, LayerScale, attention's 1 / sqrt(depth)) are folded into the weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.errors import InputError
from pcs_dask.steps.features.networks.checkpoint import Checkpoint

FAMILIES = {"dinov2": "dinov2", "dinov2_with_registers": "dinov2", "siglip": "siglip2"}
"""The value of `--features` for each `model_type`."""
ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "silu")
DINOV2_SIDE = 224
PIXEL_STATISTICS = {"dinov2": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), "siglip2": ((0.5,) * 3, (0.5,) * 3)}
PIXEL_CENTRE = 128
"""A tower's input is pixels / PIXEL_CENTRE - 1."""

NamedArrays = Iterator[tuple[str, Floats]]


@dataclass(frozen=True)
class Architecture:
    family: str
    is_text: bool
    width: int
    layer_count: int
    head_count: int
    activation: str
    is_gated: bool
    epsilon: float
    patch_size: int
    side: int
    prefix_count: int
    """The class token and the register tokens, which precede the patch tokens."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, is_text: bool = False) -> Architecture:
        model_type = checkpoint.config.get("model_type")
        if model_type not in FAMILIES:
            raise InputError(
                f"the network {checkpoint.name} has model_type {model_type!r}; supported are {', '.join(FAMILIES)}. "
                "Choose a DINOv2, or a SigLIP 2 of fixed resolution (not NaFlex)."
            )
        is_siglip = model_type == "siglip"
        config = (
            checkpoint.config.get("text_config" if is_text else "vision_config", {}) if is_siglip else checkpoint.config
        )
        is_gated = config.get("use_swiglu_ffn", False)
        activation = "silu" if is_gated else config.get("hidden_act", "gelu_pytorch_tanh" if is_siglip else "gelu")
        if activation not in ACTIVATIONS:
            raise InputError(
                f"the network {checkpoint.name} has hidden_act {activation!r}; supported are {', '.join(ACTIVATIONS)}."
            )
        register_count = config.get("num_register_tokens", 4) if model_type == "dinov2_with_registers" else 0
        return cls(  # config.json omits the values that equal transformers' defaults.
            family=FAMILIES[model_type],
            is_text=is_text,
            width=config.get("hidden_size", 768),
            layer_count=config.get("num_hidden_layers", 12),
            head_count=config.get("num_attention_heads", 12),
            activation=activation,
            is_gated=is_gated,
            epsilon=config.get("layer_norm_eps", 1e-6),
            patch_size=config.get("patch_size", 16),
            side=config.get("image_size", 224) if is_siglip else DINOV2_SIDE,
            prefix_count=0 if is_siglip else 1 + register_count,
        )

    @property
    def grid_side(self) -> int:
        return self.side // self.patch_size

    @property
    def weight_count(self) -> int:
        """An estimate, for an MLP four times as wide as the tokens."""
        return 12 * self.width**2 * (self.layer_count + 1)


def convert_tower(checkpoint: Checkpoint, architecture: Architecture) -> NamedArrays:
    """Yield the arrays one at a time, so that no float32 copy of the whole tower is held."""
    converter = _Converter(checkpoint, architecture)
    if architecture.family == "dinov2":
        return converter.convert_dinov2()
    return converter.convert_siglip_text() if architecture.is_text else converter.convert_siglip_vision()


class _Converter:
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        self._checkpoint, self._architecture, self._read = checkpoint, architecture, checkpoint.read_tensor
        self._query_scale = (architecture.width // architecture.head_count) ** -0.5

    def convert_dinov2(self) -> NamedArrays:
        architecture, read = self._architecture, self._read
        positions = read("embeddings.position_embeddings")[0]
        has_registers = self._checkpoint.has_tensor("embeddings.register_tokens")
        prefix = [read("embeddings.cls_token")[0] + positions[0]]
        prefix += [read("embeddings.register_tokens")[0]] if has_registers else []
        grid = _resize_grid(positions[1:], architecture.grid_side, antialias=has_registers)
        yield from self._convert_patches("embeddings.patch_embeddings.projection", prefix, grid)
        first, last = ("weights_in", "weights_out") if architecture.is_gated else ("fc1", "fc2")
        for i in range(architecture.layer_count):
            layer = f"encoder.layer.{i}."
            yield from self._convert_norm(f"{i}.attention_norm", layer + "norm1")
            yield from self._convert_qkv(
                i, [f"{layer}attention.attention.{part}" for part in ("query", "key", "value")]
            )
            yield from self._convert_linear(
                f"{i}.mix", layer + "attention.output.dense", read(layer + "layer_scale1.lambda1")
            )
            yield from self._convert_norm(f"{i}.mlp_norm", layer + "norm2")
            yield from self._convert_linear(f"{i}.expand", f"{layer}mlp.{first}")
            yield from self._convert_linear(f"{i}.contract", f"{layer}mlp.{last}", read(layer + "layer_scale2.lambda1"))
        yield from self._convert_norm("final_norm", "layernorm")

    def convert_siglip_vision(self) -> NamedArrays:
        positions = self._read("vision_model.embeddings.position_embedding.weight")
        yield from self._convert_patches("vision_model.embeddings.patch_embedding", [], positions)
        yield from self._convert_siglip_layers("vision_model")
        yield from self._convert_norm("final_norm", "vision_model.post_layernorm")
        # The pooling head has one fixed query, so its logits are linear in the tokens. The keys' bias cancels.
        head, head_count = "vision_model.head.", self._architecture.head_count
        weights, biases = (np.split(self._read(f"{head}attention.in_proj_{part}"), 3) for part in ("weight", "bias"))
        query = (weights[0] @ self._read(head + "probe").ravel() + biases[0]) * self._query_scale
        yield "pool.logits.weight", (query[:, None] * weights[1]).reshape(head_count, -1, len(query)).sum(axis=1)
        yield "pool.logits.bias", np.zeros(head_count, np.float32)
        yield "pool.values.weight", weights[2]
        yield "pool.values.bias", biases[2]
        yield from self._convert_linear("pool.mix", head + "attention.out_proj")
        yield from self._convert_siglip_mlp("pool", head + "layernorm", head + "mlp")

    def convert_siglip_text(self) -> NamedArrays:
        yield "positions", self._read("text_model.embeddings.position_embedding.weight")
        yield from self._convert_siglip_layers("text_model")
        yield from self._convert_norm("final_norm", "text_model.final_layer_norm")
        yield from self._convert_linear("head", "text_model.head")

    def _convert_siglip_layers(self, tower: str) -> NamedArrays:
        for i in range(self._architecture.layer_count):
            layer = f"{tower}.encoder.layers.{i}."
            yield from self._convert_norm(f"{i}.attention_norm", layer + "layer_norm1")
            yield from self._convert_qkv(i, [f"{layer}self_attn.{part}_proj" for part in "qkv"])
            yield from self._convert_linear(f"{i}.mix", layer + "self_attn.out_proj")
            yield from self._convert_siglip_mlp(str(i), layer + "layer_norm2", layer + "mlp")

    def _convert_siglip_mlp(self, name: str, norm: str, mlp: str) -> NamedArrays:
        yield from self._convert_norm(f"{name}.mlp_norm", norm)
        yield from self._convert_linear(f"{name}.expand", f"{mlp}.fc1")
        yield from self._convert_linear(f"{name}.contract", f"{mlp}.fc2")

    def _convert_patches(self, source: str, prefix: list[Floats], positions: Floats) -> NamedArrays:
        """The inputs of a patch go by row, column and channel. Those of a prefix token are zeros."""
        means, deviations = np.array(PIXEL_STATISTICS[self._architecture.family], np.float32)
        weight, bias = self._read_linear(source)
        weight = weight.transpose(0, 2, 3, 1) / deviations
        bias = bias + (weight * (PIXEL_CENTRE / 255 - means)).sum(axis=(1, 2, 3))
        yield "patch_projection", weight.reshape(len(weight), -1).T * (PIXEL_CENTRE / 255)
        yield "positions", np.vstack([*prefix, positions + bias])

    def _convert_qkv(self, index: int, sources: list[str]) -> NamedArrays:
        for part, (query, key, value) in zip(("weight", "bias"), zip(*map(self._read_linear, sources))):  # noqa: B905
            yield f"{index}.qkv.{part}", np.concatenate([query * self._query_scale, key, value])

    def _convert_linear(self, name: str, source: str, output_scales: Floats | None = None) -> NamedArrays:
        weight, bias = self._read_linear(source)
        scales = np.ones_like(bias) if output_scales is None else output_scales
        yield f"{name}.weight", weight * scales[:, None]
        yield f"{name}.bias", bias * scales

    def _convert_norm(self, name: str, source: str) -> NamedArrays:
        yield f"{name}.gain", self._read(f"{source}.weight")
        yield f"{name}.offset", self._read(f"{source}.bias")

    def _read_linear(self, source: str) -> tuple[Floats, Floats]:
        weight, has_bias = self._read(f"{source}.weight"), self._checkpoint.has_tensor(f"{source}.bias")
        return weight, self._read(f"{source}.bias") if has_bias else np.zeros(len(weight), np.float32)


def _resize_grid(positions: Floats, side: int, antialias: bool) -> Floats:
    """Resample a square grid of vectors to side x side, as torch.nn.functional.interpolate does in bicubic mode."""
    old_side = round(len(positions) ** 0.5)
    centres = (np.arange(side) + 0.5) * old_side / side - 0.5
    taps = np.arange(old_side) if antialias else np.arange(-2, old_side + 2)
    t = np.abs(centres[:, None] - taps) / (max(old_side / side, 1) if antialias else 1)
    a = -0.5 if antialias else -0.75  # The parameter of Keys' cubic.
    weights = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, np.where(t < 2, a * (((t - 5) * t + 8) * t - 4), 0))
    matrix = (weights / weights.sum(axis=1, keepdims=True)) @ np.eye(old_side)[taps.clip(0, old_side - 1)]
    grid = np.einsum("ai,bj,ijd->abd", matrix, matrix, positions.reshape(old_side, old_side, -1), optimize=True)
    return grid.reshape(side * side, -1).astype(np.float32)
