"""How an input or output lies in memory. Its shape is spelled channels first in every format."""

from typing import Any, List, NamedTuple, Sequence, Tuple

from ..tables import Shape
from .enums import TensorFormat


class Layout(NamedTuple):
    """Channels are padded to a multiple of `lanes`. Either all of them come last, or only the lanes of each group."""

    from_end: int = 0  # The place of the channel axis, counted from the last, which is 1.
    lanes: int = 1
    is_last: bool = False

    @property
    def title(self) -> str:
        order = "Channel major" if self.is_last else "Row major"
        return (
            f"{order} with {self.lanes} channels to an element"
            if self.lanes > 1
            else order + " linear" * (not self.is_last)
        )

    def groups(self, channels: int) -> int:
        return -(-channels // self.lanes)

    def order(self, rank: int) -> List[int]:
        """The axes, from the outermost in memory."""
        order, axis = list(range(rank)), rank - self.from_end
        return order[:axis] + order[axis + 1 :] + [axis] if self.is_last and axis >= 0 else order

    def stored(self, shape: Sequence[Any]) -> Tuple[Any, ...]:
        """With lanes, the channels must be a number."""
        sizes, axis = list(shape), len(shape) - self.from_end
        if self.lanes > 1 and axis >= 0:
            sizes[axis] = self.groups(sizes[axis]) * (self.lanes if self.is_last else 1)
        return tuple(sizes[each] for each in self.order(len(sizes))) + (self.lanes,) * self.is_split

    def spelled(self, stored: Shape, channels: int) -> Shape:
        row = stored[: len(stored) - self.is_split]
        sizes = [size for _, size in sorted(zip(self.order(len(row)), row))]
        if self.lanes > 1:
            sizes[-self.from_end] = channels
        return tuple(sizes)

    @property
    def is_split(self) -> bool:
        return self.lanes > 1 and not self.is_last


# In order of preference.
LAYOUTS = {
    TensorFormat.LINEAR: Layout(),
    TensorFormat.HWC: Layout(3, 1, True),
    TensorFormat.DHWC: Layout(4, 1, True),
    TensorFormat.CHW2: Layout(3, 2),
    TensorFormat.CHW4: Layout(3, 4),
    TensorFormat.HWC8: Layout(3, 8, True),
    TensorFormat.DHWC8: Layout(4, 8, True),
    TensorFormat.HWC16: Layout(3, 16, True),
    TensorFormat.CHW16: Layout(3, 16),
    TensorFormat.CHW32: Layout(3, 32),
    TensorFormat.CDHW32: Layout(4, 32),
}
