"""What an import needs to know of the inputs that a sequence carries from one run to the next."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from stoker.ir import shaping, sizes
from stoker.ir.dtypes import BOOL
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.ir.trace import current
from stoker.onnx.structures import Fork, Item
from stoker.runtime.tables import CACHE_FLAG


def is_state(x: Value | None) -> bool:
    return current().knows((is_state, x))


def _past_length(inputs: Mapping[str, Value], state: Collection[str]) -> Size | None:
    lengths = (x.shape[-2] for name, x in inputs.items() if name in state and x.rank > 2)
    return next((length for length in lengths if not isinstance(length, int)), None)


def has_past(inputs: Mapping[str, Value], state: Collection[str]) -> Size | None:
    """For a merged export, which has a branch for the first step and one for the others: whether it is a later step."""
    length = _past_length(inputs, state)
    return None if length is None or CACHE_FLAG not in inputs else sizes.less(0, length)


def declare_state(inputs: Mapping[str, Value], state: Collection[str], totals: Mapping[str, Size]) -> dict[str, Item]:
    """Returns what the model is to see in place of some inputs. `totals` are the lengths that masks must have."""
    for name in inputs.keys() & state:
        current().once((is_state, inputs[name]), tuple)
    seen: dict[str, Item] = {name: _of_length(inputs[name], total) for name, total in totals.items()}
    condition, past = has_past(inputs, state), _past_length(inputs, state)
    if condition is None or past is None:
        return seen
    seen[CACHE_FLAG] = shaping.from_sizes([condition], (1,) * inputs[CACHE_FLAG].rank, BOOL)
    tokens, mask = inputs.get("input_ids", inputs.get("inputs_embeds")), inputs.get("attention_mask")
    if tokens is not None and mask is not None and tokens.rank > 1 and not isinstance(mask.shape[-1], int):
        whole = _of_length(mask, past + tokens.shape[1])
        seen["attention_mask"] = Fork(condition, whole, shaping.narrow(whole, -1, 0, tokens.shape[1]), {})
    return seen


def _of_length(mask: Value, total: Size) -> Value:
    """Attention is matched by how its sizes are spelt, so the mask's length is spelt as that of the keys."""
    message = "the attention mask has {} positions, and needs {}: one for each cached token and each new one"
    shaping.require(sizes.equal(mask.shape[-1], total), message, mask.shape[-1], total)
    return shaping.narrow(mask, -1, 0, total)
