"""Checking the shapes of inputs against the model and its optimization profiles."""

import difflib
from typing import Iterable, Mapping, Optional, Sequence

from .errors import InputError, ProfileError
from .tables import Profile, Shape, TensorInfo


def describe(tensor: TensorInfo) -> str:
    return f"'{tensor.name}' ({tensor.dtype.name} [{', '.join(map(str, tensor.shape))}])"


def unknown_name(name: object, kind: str, tensors: Iterable[TensorInfo]) -> InputError:
    tensors = list(tensors)
    near = difflib.get_close_matches(str(name), [tensor.name for tensor in tensors], n=1)
    return InputError(
        f"the model has no {kind} named {name!r}.{f' Did you mean {near[0]!r}?' if near else ''}\n"
        f"  Its {kind}s: {', '.join(map(describe, tensors)) or 'none'}."
    )


def overlap_message(output: str, partner: Optional[str] = None, is_conditional: bool = False) -> str:
    text = f"the buffer for output '{output}' shares memory with an input or another output."
    if partner is None:
        return text + " Give it memory of its own."
    where = ", while the axes before the one that grows have length 1" if is_conditional else ""
    return f"{text} It may only start where input '{partner}' does{where}."


def check_names(tensors: Sequence[TensorInfo], inputs: Mapping[str, object]) -> None:
    if not hasattr(inputs, "keys"):
        example = ", ".join(f"'{tensor.name}': array" for tensor in tensors)
        raise InputError(f"inputs are given by name, as in {{{example}}}, not as {type(inputs).__name__}.")
    names = [tensor.name for tensor in tensors]
    for name in inputs:
        if name not in names:
            raise unknown_name(name, "input", tensors)
    if len(inputs) < len(names):
        missing = [describe(tensor) for tensor in tensors if tensor.name not in inputs]
        raise InputError(f"missing input{'s' * (len(missing) > 1)}: {', '.join(missing)}.")


def check_shape(tensor: TensorInfo, shape: Shape) -> None:
    if len(shape) != len(tensor.shape):
        problem = f"It has {len(shape)} axes, and needs {len(tensor.shape)}."
    else:
        for axis, size in enumerate(shape):
            wanted = tensor.shape[axis]
            if size != wanted and not (isinstance(wanted, str) and 0 <= size < 1 << 62):
                problem = f"Axis {axis} is {size}, and must be {'a size' if isinstance(wanted, str) else wanted}."
                break
        else:
            return
    takes = ", ".join(map(str, tensor.shape))
    raise InputError(f"input '{tensor.name}' has shape {list(shape)}, but the engine takes [{takes}].\n  {problem}")


def _axis_outside(profile: Profile, name: str, shape: Shape) -> Optional[int]:
    if name in profile:
        least, _, most = profile[name]
        for axis, size in enumerate(shape):
            if not least[axis] <= size <= most[axis]:
                return axis
    return None


def fits_profile(profile: Profile, shapes: Mapping[str, Shape]) -> bool:
    return all(_axis_outside(profile, name, shape) is None for name, shape in shapes.items())


def check_profile(
    inputs: Sequence[TensorInfo], profiles: Sequence[Profile], shapes: Mapping[str, Shape], selected: Optional[int]
) -> None:
    """The shapes must lie in the selected profile or, with none selected, all in any one."""
    fitting = [number for number, profile in enumerate(profiles) if fits_profile(profile, shapes)]
    if not profiles or (fitting if selected is None else selected in fitting):
        return
    lines = []
    for number in range(len(profiles)) if selected is None else [selected]:
        for tensor in inputs:
            axis = _axis_outside(profiles[number], tensor.name, shapes.get(tensor.name, ()))
            if axis is not None:
                shape, (least, _, most) = shapes[tensor.name], profiles[number][tensor.name]
                lines.append(
                    f"input '{tensor.name}' has shape {list(shape)}, outside optimization profile {number}.\n"
                    f"  Axis {axis} ('{tensor.shape[axis]}') is {shape[axis]}; "
                    f"the profile allows {least[axis]} to {most[axis]}."
                )
                break
    advice = f"Select profile {fitting[0]}, or rebuild" if fitting else "Rebuild"
    raise ProfileError("\n  ".join([*lines, f"{advice} the engine with a profile that includes this shape."]))
