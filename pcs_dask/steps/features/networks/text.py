"""Text to vectors in the space of a step's image embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from dask.system import CPU_COUNT
from tokenizers import Tokenizer

from pcs_dask.arrays import Floats
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedStep
from pcs_dask.steps.features.networks.checkpoint import Checkpoint
from pcs_dask.steps.features.networks.loading import load_runtime
from pcs_dask.steps.features.networks.parameters import NetworkParameters
from pcs_dask.steps.features.networks.tokens import normalise_vectors

BATCH_TEXTS = 3
"""Their tokens fill one row block of the int16 product."""
WORD_EMBEDDINGS = "text_model.embeddings.token_embedding.weight"


def embed_texts(step: FittedStep, texts: Sequence[str]) -> Floats:
    """Return a unit vector for each text, shape (texts, dims). Tokens past the network's 64 are ignored.

    The text tower runs on the CPU whatever the device, and is loaded on the first call.
    """
    if not step.parameters.get("embedding_bytes"):
        raise InputError("these features are not aligned with text. Make a new output with --features siglip2.")
    parameters = NetworkParameters(**step.parameters)
    if not texts:
        return np.empty((0, parameters.dims), np.float32)
    checkpoint = parameters.open_checkpoint()
    runtime = load_runtime(checkpoint, "cpu", is_text=True)
    token_ids = _tokenise_texts(checkpoint, texts, len(runtime.arrays["positions"]))
    vocabulary, indices = np.unique(token_ids, return_inverse=True)
    words = np.vstack([checkpoint.read_tensor(WORD_EMBEDDINGS, slice(i, i + 1)) for i in vocabulary.tolist()])
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        batches = np.array_split(indices, -(-len(texts) // BATCH_TEXTS))
        return normalise_vectors(
            np, np.vstack(list(pool.map(lambda batch: runtime.encode_words(words[batch]), batches)))
        )


def _tokenise_texts(checkpoint: Checkpoint, texts: Sequence[str], length: int) -> list[list[int]]:
    """SigLIP 2 was trained on lower-case text, padded to `length` tokens without a mask."""
    path = checkpoint.directory / "tokenizer.json"
    try:
        tokeniser = Tokenizer.from_file(str(path))
    except Exception as error:  # The only type that tokenizers raises.
        raise InputError(f"cannot read {path}: {error}. Text needs the tokenizer.json of {checkpoint.name}.") from None
    if (padding_id := tokeniser.token_to_id("<pad>")) is None:
        raise InputError(f"{path} has no token <pad>, so it is not a SigLIP 2 tokenizer.")
    tokeniser.enable_truncation(length)
    tokeniser.enable_padding(length=length, pad_id=padding_id, pad_token="<pad>")
    return [tokeniser.encode(text.lower()).ids for text in texts]
