"""What the engine asks of a model, and what comes with one."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from tokenloom.kernels.cache import CacheLayout, CacheSize, LayerCache
from tokenloom.kernels.ops import AnyKernels, DeviceArray
from tokenloom.kernels.step import Chunk
from tokenloom.models.vision.processors import Processor
from tokenloom.tokenizer import Tokenizer
from tokenloom.tokenizer.vocabulary import PieceTable

Task = Literal["generate", "embed", "rerank"]


class EngineModel(Protocol):
    task: Task
    kernels: AnyKernels
    width: int  # logits in a row
    context: int  # most positions in a sequence
    token_bytes: int  # of KV cache for a position, in all layers
    cache_layout: CacheLayout
    rotary_switch: int | None  # a sequence of more tokens than this needs it as its chunks' `rotary_offset`
    sparsity: int  # a token uses one in so many experts; 1 if there are none
    bidirectional: bool  # the prompt is read in both directions
    paged: bool  # the cache is the chunks' blocks, so blocks can be shared and drafts taken back
    chunkable: bool  # a prompt may be split over steps

    def cache_room(self, rows: int, outputs: int) -> int:
        """Bytes to spare for the cache, beside a step of this size."""

    def allocate(self, size: CacheSize) -> Sequence[LayerCache]: ...

    def extend(self, chunks: Sequence[Chunk]) -> DeviceArray:
        """One forward pass: float32 logits [output rows, width], valid until the next."""

    def release(self, sequence: int) -> None:
        """Forget whatever is kept for a sequence outside the blocks."""


class PredictingModel(EngineModel, Protocol):
    """One that has read its head for multi-token prediction."""

    def predict(self, chunks: Sequence[Chunk]) -> DeviceArray:
        """As `extend`, by the head alone, for chunks of one row. It writes only the head's own cache and state."""


@dataclass(frozen=True)
class Manners:
    """How a model was trained to be spoken to, and to stop. An adapter may have its own, over the same vocabulary."""

    templates: dict[str, str]  # like `roles`, as a Tokenizer has them
    roles: dict[str, str]
    end_tokens: list[int]
    sampling_defaults: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Of a model's files."""

    family: str  # the config's model_type
    parameters: int
    width: int | None  # of its embeddings, or else of its hidden states
    format: str
    precision: str  # of most weights, such as "bfloat16" or "4.5 bits"
    file_bytes: int
    modified: float  # when the newest file of weights was written, in seconds since 1970
    digest: str
    prediction_head: bool = False  # they hold one that can draft


@dataclass(frozen=True)
class LoadedModel:
    model: EngineModel
    tokenizer: Tokenizer
    end_tokens: list[int]
    adapters: dict[str, int] = field(default_factory=dict)  # the number that a Chunk gives for each name of --lora
    default_adapter: int = 0  # for a request that names none
    sampling_defaults: dict[str, Any] = field(default_factory=dict)  # in the words of generation_config.json
    # By adapter's number, a name for all that decides the bits in a cache. Weights that have no files get a random one.
    identities: dict[int, str] = field(default_factory=lambda: {0: secrets.token_hex(8)})
    processor: Processor | None = None  # of pictures, if the model sees
    piece_table: PieceTable | None = None  # the tokenizer's, if it has been worked out
    manners: dict[str, Manners] = field(default_factory=dict)  # of the adapters that have their own, by name
    summary: Summary | None = None  # a caller's own network has no files
    predicts: bool = False  # the model is a PredictingModel
    has_own_code: bool = False  # Python that came with the checkpoint may have had a say
    stamps: str = field(default_factory=lambda: secrets.token_hex(8))  # differs once any of its files is written to
