"""Tiny seeded networks in transformers' file layout, written without PyTorch, and a float64 reference for SigLIP."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.special import softmax
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WIDTH, HEAD_COUNT, LAYER_COUNT, TEXT_LENGTH = 24, 2, 2, 8
WORDS = ["<pad>", "<eos>", "<unk>", "a", "photo", "of", "stripes", "dots", "checks", "cat"]
SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEAD_COUNT, "num_hidden_layers": LAYER_COUNT}


class RandomTensors(dict):
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def add(self, name, *shape, deviation=0.3, mean=0):
        self[name] = self.rng.normal(mean, deviation, shape).astype(np.float32)

    def add_linear(self, name, outputs, *inputs):
        self.add(f"{name}.weight", outputs, *inputs, deviation=np.prod(inputs) ** -0.5)
        self.add(f"{name}.bias", outputs)

    def add_norm(self, name):
        self.add(f"{name}.weight", WIDTH, mean=1)
        self.add(f"{name}.bias", WIDTH)

    def add_mlp(self, name):
        self.add_linear(f"{name}.fc1", 2 * WIDTH, WIDTH)
        self.add_linear(f"{name}.fc2", WIDTH, 2 * WIDTH)

    def save(self, directory, config):
        (directory := Path(directory)).mkdir(exist_ok=True)
        save_file(dict(self), directory / "model.safetensors")
        (directory / "config.json").write_text(json.dumps(config))
        return directory


def save_dinov2(directory, seed=0):
    tensors = RandomTensors(seed)
    tensors.add("embeddings.cls_token", 1, 1, WIDTH)
    tensors.add("embeddings.mask_token", 1, WIDTH)
    tensors.add("embeddings.position_embeddings", 1, 1 + 81, WIDTH)
    tensors.add_linear("embeddings.patch_embeddings.projection", WIDTH, 3, 32, 32)
    for layer in (f"encoder.layer.{i}" for i in range(LAYER_COUNT)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            tensors.add_linear(f"{layer}.attention.{name}", WIDTH, WIDTH)
        for number in (1, 2):
            tensors.add_norm(f"{layer}.norm{number}")
            tensors.add(f"{layer}.layer_scale{number}.lambda1", WIDTH, mean=1)
        tensors.add_mlp(f"{layer}.mlp")
    tensors.add_norm("layernorm")
    return tensors.save(
        directory, {"model_type": "dinov2", "patch_size": 32, "image_size": 288, "mlp_ratio": 2} | SIZES
    )


def save_siglip(directory, seed=0):
    """Images are resized to 7 x 7 patches of 8 pixels. Words outside WORDS are all the same token."""
    tensors = RandomTensors(seed)
    tensors.add("logit_scale", 1)
    tensors.add("logit_bias", 1)
    for layer in (f"{tower}_model.encoder.layers.{i}" for tower in ("text", "vision") for i in range(LAYER_COUNT)):
        for name in ("q", "k", "v", "out"):
            tensors.add_linear(f"{layer}.self_attn.{name}_proj", WIDTH, WIDTH)
        tensors.add_norm(f"{layer}.layer_norm1")
        tensors.add_norm(f"{layer}.layer_norm2")
        tensors.add_mlp(f"{layer}.mlp")
    tensors.add("text_model.embeddings.token_embedding.weight", len(WORDS), WIDTH, deviation=1)
    tensors.add("text_model.embeddings.position_embedding.weight", TEXT_LENGTH, WIDTH)
    tensors.add_norm("text_model.final_layer_norm")
    tensors.add_linear("text_model.head", WIDTH, WIDTH)
    tensors.add_linear("vision_model.embeddings.patch_embedding", WIDTH, 3, 8, 8)
    tensors.add("vision_model.embeddings.position_embedding.weight", 49, WIDTH)
    tensors.add_norm("vision_model.post_layernorm")
    tensors.add("vision_model.head.probe", 1, 1, WIDTH, deviation=1)
    tensors.add("vision_model.head.attention.in_proj_weight", 3 * WIDTH, WIDTH)
    tensors.add("vision_model.head.attention.in_proj_bias", 3 * WIDTH)
    tensors.add_linear("vision_model.head.attention.out_proj", WIDTH, WIDTH)
    tensors.add_norm("vision_model.head.layernorm")
    tensors.add_mlp("vision_model.head.mlp")
    sizes = SIZES | {"intermediate_size": 2 * WIDTH}
    text = {"vocab_size": len(WORDS), "max_position_embeddings": TEXT_LENGTH, "bos_token_id": 2, "eos_token_id": 1}
    config = {"text_config": sizes | text, "vision_config": sizes | {"image_size": 56, "patch_size": 8}}
    directory = tensors.save(directory, {"model_type": "siglip"} | config)
    tokeniser = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    tokeniser.pre_tokenizer = pre_tokenizers.Whitespace()
    tokeniser.post_processor = processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 1)])
    tokeniser.save(str(directory / "tokenizer.json"))
    return directory


class NaiveSiglip:
    """The network of `save_siglip`, head by head and in float64. It never imports the package."""

    def __init__(self, directory):
        self.tensors = {name: array.astype(float) for name, array in load_file(directory / "model.safetensors").items()}

    def compute_tokens(self, image):
        pixels = np.asarray(image.convert("RGB").resize((56, 56), 2)).transpose(2, 0, 1) / 127.5 - 1
        patches = [pixels[:, y : y + 8, x : x + 8].ravel() for y in range(0, 56, 8) for x in range(0, 56, 8)]
        tokens = self._apply_linear(np.array(patches), "vision_model.embeddings.patch_embedding")
        return self._apply_norm(self._apply_layers(tokens, "vision_model"), "vision_model.post_layernorm")

    def pool_tokens(self, tokens):
        weights, biases = (
            np.split(self.tensors[f"vision_model.head.attention.in_proj_{x}"], 3) for x in ("weight", "bias")
        )
        inputs = self.tensors["vision_model.head.probe"][0], tokens, tokens
        mixed = self._attend(*(x @ weight.T + bias for x, weight, bias in zip(inputs, weights, biases, strict=True)))
        pooled = self._apply_linear(mixed, "vision_model.head.attention.out_proj")
        pooled += self._apply_mlp(self._apply_norm(pooled, "vision_model.head.layernorm"), "vision_model.head.mlp")
        return pooled[0] / np.linalg.norm(pooled)

    def embed_words(self, words):
        ids = [WORDS.index(word) for word in [*words, "<eos>"]] + [0] * (TEXT_LENGTH - len(words) - 1)
        tokens = self._apply_layers(self.tensors["text_model.embeddings.token_embedding.weight"][ids], "text_model")
        vector = self._apply_linear(self._apply_norm(tokens, "text_model.final_layer_norm"), "text_model.head")[-1]
        return vector / np.linalg.norm(vector)

    def _apply_layers(self, tokens, tower):
        tokens = tokens + self.tensors[f"{tower}.embeddings.position_embedding.weight"]
        for layer in (f"{tower}.encoder.layers.{i}" for i in range(LAYER_COUNT)):
            normalised = self._apply_norm(tokens, f"{layer}.layer_norm1")
            mixed = self._attend(*(self._apply_linear(normalised, f"{layer}.self_attn.{name}_proj") for name in "qkv"))
            tokens += self._apply_linear(mixed, f"{layer}.self_attn.out_proj")
            tokens += self._apply_mlp(self._apply_norm(tokens, f"{layer}.layer_norm2"), f"{layer}.mlp")
        return tokens

    def _attend(self, *qkv):
        heads = zip(*(np.split(x, HEAD_COUNT, axis=1) for x in qkv), strict=True)
        return np.hstack([softmax(q @ k.T / np.sqrt(q.shape[1]), axis=1) @ v for q, k, v in heads])

    def _apply_mlp(self, x, name):
        x = self._apply_linear(x, f"{name}.fc1")
        return self._apply_linear(x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))), f"{name}.fc2")

    def _apply_linear(self, x, name):
        return x @ self.tensors[f"{name}.weight"].reshape(-1, x.shape[1]).T + self.tensors[f"{name}.bias"]

    def _apply_norm(self, x, name):
        x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-6)
        return x * self.tensors[f"{name}.weight"] + self.tensors[f"{name}.bias"]
