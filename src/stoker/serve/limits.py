"""What a server accepts, and how it batches."""

import math
from dataclasses import dataclass

from stoker.errors import OptionError

# gRPC holds a message's size in a signed 32-bit integer.
_LARGEST_MESSAGE = 2**31 - 1


@dataclass(frozen=True)
class Limits:
    """The bounds that apply to each served model."""

    max_batch_size: int = 32
    """Rows that requests are merged up to; 1 turns batching off."""
    max_delay_ms: float = 1.0
    """How long a request may wait for its batch to fill, when it is not the only one waiting."""
    max_queue: int = 128
    """Requests accepted and not yet answered."""
    max_request_bytes: int = 64 * 2**20
    """The size of a request, both as sent and after decompression."""
    timeout: float = 60.0
    """Seconds from a request's arrival to its deadline."""
    workers: int = 1
    """Batches that run at once."""
    max_sequences: int = 16
    """Sequences that are open at once, for a model with state."""
    sequence_timeout: float = 60.0
    """Seconds without a request, after which a sequence gives way to new ones."""

    def __post_init__(self) -> None:
        for name in (
            "max_batch_size",
            "max_queue",
            "max_request_bytes",
            "timeout",
            "workers",
            "max_sequences",
            "sequence_timeout",
        ):
            if not 0 < getattr(self, name) < math.inf:
                raise OptionError(f"{name} is {getattr(self, name)}; give a number above 0.")
        if not 0 <= self.max_delay_ms < math.inf:
            raise OptionError(f"max_delay_ms is {self.max_delay_ms}; give 0 or more.")
        if self.max_request_bytes > _LARGEST_MESSAGE:
            raise OptionError(f"max_request_bytes is {self.max_request_bytes}; give at most {_LARGEST_MESSAGE}.")
