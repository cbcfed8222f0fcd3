"""trtexec's flags, from release 7 to 11, and what each does here."""

import textwrap
from dataclasses import dataclass

from stoker.runtime.tensorrt.plugins import COMPILED_PLUGINS

ACTIVE = {
    "Model": {
        "onnx=FILE": "The model",
        "saveEngine=FILE": "Write the engine",
        "loadEngine=FILE": "Read an engine instead of building one",
        "skipInference buildOnly": "Stop after building and saving",
        "getPlanVersionOnly": "Print the release that made the loaded engine, and stop",
        "device=N": "The GPU to use",
    },
    "Shapes": {
        "shapes=NAME:1x3x224x224,...": "Shapes for the timed run; without a profile, for the build too",
        "minShapes= optShapes= maxShapes=": "The optimization profile, in the same form",
        "profile=N": "Repeatable: the shape flags after it form profile N",
        "useProfile=N": "The profile for the timed run",
        "inputIOFormats=TYPE:chw,... outputIOFormats=": "Types of inputs and outputs: one for all, or one each",
    },
    "Precision": {
        "fp16 bf16 int8 fp8 int4": "Permit a precision. With neither Q/DQ nodes nor --calib, --int8 makes up ranges",
        "best": "--fp16 --int8",
        "noTF32": "Multiply in full FP32 on a GPU, as is done without it too",
        "stronglyTyped": "Take all types from the model",
        "calib=FILE": "Read INT8 ranges from a calibration cache",
        "layerPrecisions=LAYER:TYPE,... layerOutputTypes=": "Pin layers; a name may hold one *",
        "precisionConstraints=none|prefer|obey": "With obey, a pin that cannot hold fails the build",
    },
    "Building": {
        "workspace=MIB memPoolSize=POOL:SIZE,...": "Limit a layer's scratch memory",
        "builderOptimizationLevel=0..5": "How many tactics are timed (3)",
        "tacticSources=-CUBLAS_LT": "Keep cuBLASLt out of the engine. Other sources have no effect",
        "maxAuxStreams=0": "Run a GPU's layers one at a time. Other numbers have no effect",
        "timingCacheFile=FILE": "Read if present, and written after the build",
        "noBuilderCache errorOnTimingCacheMiss": "Use no timing cache; fail if a layer is not in it",
        "profilingVerbosity=layer_names_only|detailed|none nvtxMode=": "How much layer information is given",
        "refit stripWeights stripAllWeights weightless": "Make the engine refittable. It keeps its weights",
        "refitFromOnnx=FILE dumpRefit": "Refit from a model before running; list the refittable weights",
        "useDLACore=N allowGPUFallback layerDeviceTypes=LAYER:GPU|DLA,... buildDLAStandalone": "Placement on a DLA",
        "sparsity=disable|enable|force runtimePlatform=": "force and WindowsAMD64 cannot be honoured, and fail",
    },
    "Timing": {
        "warmUp=MS duration=S iterations=N": "Minimums (200, 3, 10). --duration=-1 runs until interrupted",
        "avgRuns=N percentile=P,...": "The size of each averaged group (10); the percentiles (90,95,99)",
        "streams=N infStreams=N threads": "Contexts at once, and whether each has a thread",
        "noDataTransfers includeDataTransfers exposeDMA": "Leave copies out; keep them; do not overlap them",
        "sleepTime=MS idleTime=MS": "Pauses before the first query, and between queries",
        "loadInputs=NAME:FILE,...": "Raw bytes in the input's type. Other inputs are random",
    },
    "Reports": {
        "verbose": "Log each fusion and tactic",
        "dumpOutput exportOutput=FILE dumpRawBindingsToFile": "The last query's outputs",
        "dumpProfile exportProfile=FILE separateProfileRun": "Time per layer, always from a second run",
        "dumpLayerInfo exportLayerInfo=FILE dumpOptimizationProfile": "The engine's layers; its profiles",
        "exportTimes=FILE": "A record for each timed query",
        "loadRefOutputs=NAME:FILE,... accuracyAlgorithm=l0|l1|l2|lInf|cos accuracyThreshold= atol= rtol=": (
            "Compare with raw reference outputs, and fail beyond the threshold"
        ),
    },
}
IDLE = {
    "an ONNX model's batch is part of its shapes": "explicitBatch batch= maxBatch=",
    "a context replays CUDA graphs by itself": "useCudaGraph noCudaGraph",
    "--calib only reads a cache": "minShapesCalib= optShapesCalib= maxShapesCalib= calibProfile=",
    "it concerns TensorRT's insides, and changes no result": """
        useSpinWait noSpinWait useManagedMemory avgTiming= minTiming= maxTactics= preview=
        hardwareCompatibilityLevel= useRuntime= leanDLLPath= tempdir= tempfileControls= tilingOptimizationLevel=
        l2LimitForTiling= markDebug= decomposableAttentions= remoteAutoTuningConfig= noCompilationCache directIO
        versionCompatible vc excludeLeanRuntime pluginInstanceNorm pi nativeInstanceNorm ni heuristic explicitPrecision
        cpuOnly dumpKernelText allowWeightStreaming monitorMemory ignoreParsedPluginLibs asyncFileReader
        distributiveIndependence markUnfusedTensorsAsDebugTensors enablePluginOverride uint8AsymmetricQuantizationDLA
        reportCapabilityDLA adjustForDLA tuneBuildRoutes tuneBuildRouteFile setBuildRoute helpBuildRoute tuningSearch
        tuningTimeOut tuningCacheFile tuningResultFile saveAllEngines continue dryRun refPair= timeDeserialize timeRefit
        persistentCacheRatio= allocationStrategy= weightStreamingBudget= saveDebugTensors= saveAllDebugTensors=
    """,
}
REFUSED = {
    COMPILED_PLUGINS: "plugins= staticPlugins= dynamicPlugins= setPluginsToSerialize= safetyPlugins=",
    "Stoker reads no Caffe or UFF models. Convert the model to ONNX, and pass --onnx": (
        "deploy= model= output= uff= uffInput= uffNHWC"
    ),
    "Stoker is not certified for safety. Leave the flag out": "safe consistency restricted",
}


@dataclass(frozen=True)
class Flag:
    idle_because: str = ""
    refused_because: str = ""


def flag_names(spelled: str) -> list[str]:
    return [word.partition("=")[0] for word in spelled.split()]


FLAGS = {
    **{name: Flag() for group in ACTIVE.values() for spelled in group for name in flag_names(spelled)},
    **{name: Flag(idle_because=reason) for reason, spelled in IDLE.items() for name in flag_names(spelled)},
    **{name: Flag(refused_because=reason) for reason, spelled in REFUSED.items() for name in flag_names(spelled)},
}


def dashed(spelled: str) -> list[str]:
    return [f"--{word}" for word in spelled.split()]


def help_text() -> str:
    def paragraph(text: str, indent: int) -> str:
        return textwrap.fill(
            text, 100, initial_indent=" " * indent, subsequent_indent=" " * indent, break_on_hyphens=False
        )

    lines = [
        "Usage: stoker-exec --onnx=model.onnx [--saveEngine=model.engine] [FLAGS]",
        "Builds or loads an engine and times it. It takes trtexec's flags, each as --name or --name=value.",
    ]
    for title, group in ACTIVE.items():
        lines += ["", f"=== {title} ==="]
        for spelled, meaning in group.items():
            lines += [paragraph(" ".join(dashed(spelled)), 2), paragraph(meaning, 6)]
    for title, table in (("Accepted with a warning", IDLE), ("Refused", REFUSED)):
        lines += ["", f"=== {title} ===", paragraph(" ".join(dashed(" ".join(table.values()))), 2)]
    return "\n".join(lines)
