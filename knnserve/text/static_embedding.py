"""Pretrained static embeddings in Model2Vec's format: one vector for each token."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.errors import KnnserveError, format_option
from knnserve.text.kernels import multiply_sparse
from knnserve.text.vocabulary import map_text_chunks
from knnserve.utils.arrays import Float32Array, FloatArray

_FILE_NAMES = "tokenizer.json", "model.safetensors"
_EXAMPLE_NAME = "minishlab/potion-base-8M"


@dataclass(frozen=True, eq=False, repr=False)
class StaticEmbedding:
    """Embeds a text as the L2-normalised sum of its tokens' vectors.

    Attributes
    ----------
    name : str
        The model's Hugging Face name, or the last component of its directory's path.
    tokenizer_json : str
        The serialised tokenizer, without padding or truncation.
    table : ndarray of shape (tokens, dimensions)
        In float16 precision. The unknown token's vector is zero.
    """

    name: str
    tokenizer_json: str
    table: Float32Array

    @property
    def dimensions(self) -> int:
        return int(self.table.shape[1])

    @cached_property
    def table_bytes(self) -> bytes:
        """The stored form of `table`."""
        return self.table.astype("<f2").tobytes()

    @cached_property
    def tokenizer(self) -> Any:
        """The compiled tokenizer."""
        return _import_extra("tokenizers").Tokenizer.from_str(self.tokenizer_json).compile()

    def encode(self, texts: Sequence[str]) -> FloatArray:
        """Return an array of shape (texts, dimensions). A text with no known token gives zeros."""
        return np.concatenate(map_text_chunks(self.encode_normalized, texts))

    def encode_normalized(self, normalized_texts: Sequence[str]) -> FloatArray:
        """Like `encode`, for the output of `normalize_for_encoding`."""
        # `encode_batch` would start its own threads, regardless of the cores that a worker has.
        encode = self.tokenizer.encode
        token_ids = [encode(text, add_special_tokens=False).ids for text in normalized_texts]
        row_offsets = np.array([0, *accumulate(map(len, token_ids))])
        indices = np.fromiter(chain.from_iterable(token_ids), np.int64, row_offsets[-1])
        # The kernel checks no bounds.
        if (max_id := indices.max(initial=0)) >= len(self.table):
            raise ValueError(f"expected token ids below {len(self.table)}, found {max_id}")
        return multiply_sparse(np.ones(len(indices)), indices, row_offsets, self.table, True)


def round_to_float16(table: NDArray[Any]) -> Float32Array:
    """Round `table` to the precision in which it is stored. Kernels cannot read float16 itself."""
    return table.astype(np.float16).astype(np.float32, order="C")


def load_static_embedding(name: str | Path) -> StaticEmbedding:
    """Load a Model2Vec model from a directory, or download it from Hugging Face.

    Raises
    ------
    KnnserveError
        If the extra `text` is not installed, or `name` is not such a model.
    """
    tokenizers, safetensors = _import_extra("tokenizers"), _import_extra("safetensors.numpy")
    is_directory = Path(name).is_dir()
    tokenizer_path, tensors_path = (
        Path(name, file_name) if is_directory else _download_file(str(name), file_name)
        for file_name in _FILE_NAMES
    )
    try:
        tokenizer = tokenizers.Tokenizer.from_file(tokenizer_path)
        tokenizer.padding = tokenizer.truncation = None
        token_ids = tokenizer.compile().get_vocab()
        vectors = _compute_token_vectors(safetensors.load_file(tensors_path), len(token_ids))
    # Both libraries raise plain `Exception` for a corrupt file.
    except Exception as error:
        raise _build_load_error(name, str(error)) from error
    model_config = json.loads(tokenizer_json := tokenizer.to_str())["model"]
    unknown_id = token_ids.get(model_config.get("unk_token"), model_config.get("unk_id"))
    if unknown_id is not None:
        vectors[unknown_id] = 0
    model_name = Path(name).resolve().name if is_directory else str(name)
    return StaticEmbedding(model_name, tokenizer_json, round_to_float16(vectors))


def _compute_token_vectors(tensors: dict[str, NDArray[Any]], token_count: int) -> FloatArray:
    """Apply the optional `mapping` and `weights`, and scale the vectors to the range of float16."""
    if "embeddings" not in tensors:
        raise ValueError(
            'model.safetensors has no tensor "embeddings". To use a transformer, compute its '
            "embeddings and train on them as a vector feature"
        )
    vectors = tensors["embeddings"].astype(np.float64)[tensors.get("mapping", slice(None))]
    if vectors.ndim != 2 or len(vectors) != token_count:
        raise ValueError(f"{token_count} tokens have embeddings of shape {vectors.shape}")
    if "weights" in tensors:
        vectors *= tensors["weights"][:, None]
    if not 0 < (max_magnitude := np.abs(vectors).max()) < np.inf:
        raise ValueError(f"the embeddings have a maximum magnitude of {max_magnitude}")
    vectors *= 1024 / max_magnitude
    return vectors


@cache
def _download_file(name: str, file_name: str) -> Path:
    """Return the file's path in Hugging Face's cache. A process checks for a new version once."""
    hub = _import_extra("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(name, file_name))
    except (OSError, OverflowError, ValueError, hub.errors.EntryNotFoundError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise _build_load_error(
            name, f"it is not a directory, and downloading {file_name} failed: {reason}"
        ) from error


def _build_load_error(name: str | Path, reason: str) -> KnnserveError:
    return KnnserveError(
        f"{format_option('text_encoder', str(name))}: expected a Model2Vec model such as "
        f"{_EXAMPLE_NAME}, but {reason}"
    )


def _import_extra(module_name: str) -> Any:
    try:
        return import_module(module_name)
    except ImportError as error:
        raise KnnserveError(
            f"a pretrained text encoder requires the {module_name.partition('.')[0]} package. "
            "Install it with: pip install 'knnserve[text]'"
        ) from error
