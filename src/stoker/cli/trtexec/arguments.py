"""Reading a command line into checked options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker.cli.trtexec import values
from stoker.cli.trtexec.flags import FLAGS
from stoker.cli.trtexec.values import Shape, choice, integer, listed, named, number, path
from stoker.errors import OptionError
from stoker.runtime.tensorrt import DeviceType, MemoryPoolType, ProfilingVerbosity, RuntimePlatform, TacticSource
from stoker.spelling import suggestion

BOUNDS = ("minShapes", "optShapes", "maxShapes")
_POOLS = {
    "workspace": MemoryPoolType.WORKSPACE,
    "dlaSRAM": MemoryPoolType.DLA_MANAGED_SRAM,
    "dlaLocalDRAM": MemoryPoolType.DLA_LOCAL_DRAM,
    "dlaGlobalDRAM": MemoryPoolType.DLA_GLOBAL_DRAM,
    "tacticSharedMem": MemoryPoolType.TACTIC_SHARED_MEMORY,
}
_MOST_STREAMS = 256
_LONGEST_PAUSE = 1e9
_SYNONYMS = {"buildOnly": "skipInference", "infStreams": "streams", "nvtxMode": "profilingVerbosity"}
_SYNONYMS |= dict.fromkeys(("stripAllWeights", "weightless"), "stripWeights")


def _words(*words: str) -> Callable[[str], str]:
    return choice({word: word for word in words})


def _tactic_source(text: str) -> tuple[TacticSource, bool]:
    if text[:1] not in ("+", "-"):
        raise OptionError(f"'{text}' must start with + or -")
    return choice({**TacticSource.__members__, "CUBLASLT": TacticSource.CUBLAS_LT})(text[1:]), text[0] == "+"


_FILES = "onnx saveEngine loadEngine calib timingCacheFile refitFromOnnx exportOutput exportProfile exportTimes"
# Any other flag is a switch, or has a value that is not used.
_PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys((*_FILES.split(), "exportLayerInfo"), path),
    **dict.fromkeys((*BOUNDS, "shapes"), named(values.shape)),
    **dict.fromkeys(("loadInputs", "loadRefOutputs"), named(path)),
    **dict.fromkeys(("inputIOFormats", "outputIOFormats"), listed(values.io_format)),
    **dict.fromkeys(("device", "profile", "useProfile", "builderOptimizationLevel"), integer(0, 1 << 20)),
    **dict.fromkeys(("warmUp", "sleepTime", "idleTime"), number(0, _LONGEST_PAUSE)),
    **dict.fromkeys(("accuracyThreshold", "atol", "rtol"), number()),
    "iterations": integer(),
    "avgRuns": integer(1),
    "duration": number(-1),
    "streams": integer(1, _MOST_STREAMS),
    **dict.fromkeys(("useDLACore", "maxAuxStreams"), integer(-1)),
    "percentile": listed(number(0, 100)),
    "workspace": values.size,
    "memPoolSize": lambda text: {choice(_POOLS)(pool): size for pool, size in named(values.size)(text).items()},
    "layerPrecisions": named(choice(values.TYPES)),
    "layerOutputTypes": named(listed(choice(values.TYPES), "+")),
    "layerDeviceTypes": named(choice(DeviceType.__members__)),
    "precisionConstraints": _words("none", "prefer", "obey"),
    "profilingVerbosity": choice({name.lower(): each for name, each in ProfilingVerbosity.__members__.items()}),
    "sparsity": _words("disable", "enable", "force"),
    "runtimePlatform": choice({each.name.replace("_", ""): each for each in RuntimePlatform}),
    "accuracyAlgorithm": _words("l0", "l1", "l2", "lInf", "cos"),
    "tacticSources": listed(_tactic_source),
}
_DEFAULTS: dict[str, Any] = {
    "warmUp": 200.0,
    "duration": 3.0,
    "iterations": 10,
    "avgRuns": 10,
    "percentile": [90.0, 95.0, 99.0],
    "streams": 1,
    "builderOptimizationLevel": 3,
    "precisionConstraints": "none",
    "accuracyAlgorithm": "l0",
    **dict.fromkeys(("useDLACore", "maxAuxStreams"), -1),
    **dict.fromkeys(("device", "useProfile", "sleepTime", "idleTime", "accuracyThreshold"), 0),
    **dict.fromkeys(("atol", "rtol"), 1e-5),
}
_CONFLICTS = (
    ("saveEngine", "loadEngine"),
    ("fp8", "int8"),
    ("stronglyTyped", "best"),
    ("noDataTransfers", "includeDataTransfers"),
    ("buildDLAStandalone", "allowGPUFallback"),
)


class UnknownOptionError(OptionError):
    """The help text goes with it."""


@dataclass
class Options:
    """Values by flag name. A flag that was not given reads as its default, or None."""

    given: dict[str, Any] = field(default_factory=dict)
    profiles: dict[int, dict[str, dict[str, Shape]]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        assert name in FLAGS, name
        return self.given.get(name, _DEFAULTS.get(name))


def parse_arguments(arguments: Sequence[str]) -> Options:
    options, profile, seen = Options(), 0, set[tuple[str, int]]()
    for argument in arguments:
        spelled, _, text = argument.partition("=")
        name = spelled.removeprefix("--")
        if name == spelled or name not in FLAGS:
            hint = suggestion(spelled, [f"--{each}" for each in FLAGS]) or " Write each flag as --name or --name=value."
            raise UnknownOptionError(f"Unknown option: {spelled} {text}\n {hint}")
        if FLAGS[name].refused_because:
            raise OptionError(f"{spelled} cannot be honoured: {FLAGS[name].refused_because}.")
        use = name, profile if name in BOUNDS else 0
        if use in seen and name != "profile":
            raise UnknownOptionError(f"Unknown option: {spelled} {text}\n  It is given more than once.")
        seen.add(use)
        name = _SYNONYMS.get(name, name)
        try:
            value: Any = _PARSERS[name](text) if name in _PARSERS else True
        except OptionError as error:
            raise OptionError(f"Invalid {spelled}: {error}.") from None
        if name == "profile":
            profile = value
        elif name in BOUNDS:
            options.profiles.setdefault(profile, {})[name] = value
        else:
            options.given[name] = value
        if FLAGS[name].idle_because:
            options.warnings.append(f"{spelled} has no effect in Stoker: {FLAGS[name].idle_because}.")
    _check(options)
    return options


def _check(options: Options) -> None:
    if not (options["onnx"] or options["loadEngine"]):
        raise OptionError("Model missing or format not recognized. Pass --onnx=FILE or --loadEngine=FILE.")
    for first, second in _CONFLICTS:
        if options[first] and options[second]:
            raise OptionError(f"Incompatible options: --{first} and --{second} cannot be given together.")
    if options["sparsity"] == "force":
        raise OptionError("--sparsity=force cannot be honoured: it overwrites weights. Prune the model instead.")
    if sorted(options.profiles) != list(range(len(options.profiles))):
        raise OptionError(f"The profiles must be numbered from 0 with no gaps, not {sorted(options.profiles)}.")
    if -1 < options["duration"] < 0:
        raise OptionError("Invalid --duration: give seconds, or -1 to run until interrupted.")
