"""Triton's `config.pbtxt`: what of it is obeyed, what is refused, and what concerns only speed."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from stoker.serve.errors import ServerError
from stoker.serve.limits import Limits
from stoker.serve.schemas import DATA_TYPES, message_classes

CONFIG_FILE = "config.pbtxt"
PLATFORM = "stoker_engine"

# The backends that only run an ONNX model, or a plan.
_BACKENDS = {
    "platform": ("", "onnxruntime_onnx", "tensorrt_plan", PLATFORM),
    "backend": ("", "onnxruntime", "tensorrt", "openvino"),
}
_NO_RAGGED = "Have clients send whole tensors of one shape"
_REFUSED = {
    "ensemble_scheduling": "Join the models into one ONNX file, or call them in turn from the client",
    "control_input": "List the model's state under sequence_batching, which then starts each sequence at zeros",
    "data_file": "Have the model start from zeros",
    "iterative_sequence": "Have clients send a request for each step",
    "batch_input": _NO_RAGGED,
    "batch_output": _NO_RAGGED,
    "allow_ragged_batch": _NO_RAGGED,
    "cc_model_filenames": "Name one ONNX model with default_model_filename; it is built for the GPU that is here",
    "model_operations": "Define those operators with stoker.register_operator, and serve the engine",
    "model_repository_agents": "Prepare the files before the server starts",
    "runtime": "Serve the ONNX model itself",
    "decoupled": "Each request gets exactly one reply",
    "reshape": "Put a Reshape in the model, or give the model's own shape in dims",
    "is_shape_tensor": "Have clients send the whole shape, batch included, as an ordinary tensor",
    "is_non_linear_format_io": "Have clients send row-major tensors",
    "optional": "Have clients send every input",
}

# Settings that concern only speed are spelt out too, so that a misspelt name is never taken for one of them. Text has
# no use for the fields' numbers.
_TENSOR = "string name, DataType data_type, int64[] dims, Refused reshape, bool is_shape_tensor"
_MESSAGES = {
    "ModelConfig": """
        string name, string platform, string backend, string runtime, VersionPolicy version_policy,
        int32 max_batch_size, Input[] input, Output[] output, string default_model_filename,
        Refused[] batch_input, Refused[] batch_output, SequenceBatching sequence_batching, Refused ensemble_scheduling,
        Refused model_operations, Refused model_repository_agents, Pair[] cc_model_filenames,
        TransactionPolicy model_transaction_policy, Optimization optimization, DynamicBatching dynamic_batching,
        InstanceGroup[] instance_group, Pair[] metric_tags, Parameter[] parameters, Warmup[] model_warmup,
        Switch response_cache, Metrics model_metrics""",
    "VersionPolicy": "Latest latest, All all, Specific specific",
    "Latest": "uint32 num_versions",
    "All": "",
    "Specific": "int64[] versions",
    "Input": f"{_TENSOR}, bool is_non_linear_format_io, Format format, bool allow_ragged_batch, bool optional",
    "Output": f"{_TENSOR}, bool is_non_linear_format_io, string label_filename",
    "SequenceBatching": """
        Direct direct, Oldest oldest, uint64 max_sequence_idle_microseconds, Refused[] control_input, State[] state,
        bool iterative_sequence""",
    "Direct": "uint64 max_queue_delay_microseconds, float minimum_slot_utilization",
    "Oldest": """
        int32 max_candidate_sequences, int32[] preferred_batch_size, uint64 max_queue_delay_microseconds,
        bool preserve_ordering""",
    "State": """
        string input_name, string output_name, DataType data_type, int64[] dims, InitialState[] initial_state,
        bool use_same_buffer_for_input_output, bool use_growable_memory""",
    "InitialState": "DataType data_type, int64[] dims, bool zero_data, string data_file, string name",
    "TransactionPolicy": "bool decoupled",
    "Refused": "",
    "Switch": "bool enable",
    "Pair": "string key, string value",
    "Parameter": "string key, ParameterValue value",
    "ParameterValue": "string string_value",
    "Optimization": """
        Graph graph, Priority priority, Cuda cuda, Accelerators execution_accelerators, Switch input_pinned_memory,
        Switch output_pinned_memory, uint32 gather_kernel_buffer_threshold, bool eager_batching""",
    "Graph": "int32 level",
    "Cuda": "bool graphs, bool busy_wait_events, GraphSpec[] graph_spec, bool output_copy_stream",
    "GraphSpec": "int32 batch_size, GraphInput[] input, GraphSpec graph_lower_bound",
    "GraphInput": "string key, GraphShape value",
    "GraphShape": "int64[] dim",
    "Accelerators": "Accelerator[] gpu_execution_accelerator, Accelerator[] cpu_execution_accelerator",
    "Accelerator": "string name, Pair[] parameters",
    "DynamicBatching": """
        int32[] preferred_batch_size, uint64 max_queue_delay_microseconds, bool preserve_ordering,
        uint64 priority_levels, uint64 default_priority_level, QueuePolicy default_queue_policy,
        PriorityQueue[] priority_queue_policy""",
    "PriorityQueue": "uint64 key, QueuePolicy value",
    "QueuePolicy": """
        TimeoutAction timeout_action, uint64 default_timeout_microseconds, bool allow_timeout_override,
        uint32 max_queue_size""",
    "InstanceGroup": """
        string name, InstanceKind kind, int32 count, RateLimiter rate_limiter, int32[] gpus,
        SecondaryDevice[] secondary_devices, string[] profile, bool passive, string host_policy""",
    "RateLimiter": "Resource[] resources, uint32 priority",
    "Resource": "string name, bool global, uint32 count",
    "SecondaryDevice": "DeviceKind kind, int64 device_id",
    "Warmup": "string name, uint32 batch_size, WarmupInput[] inputs, uint32 count",
    "WarmupInput": "string key, WarmupData value",
    "WarmupData": "DataType data_type, int64[] dims, bool zero_data, bool random_data, string input_data_file",
    "Metrics": "MetricControl[] metric_control",
    "MetricControl": "MetricIdentifier metric_identifier, Histogram histogram_options",
    "MetricIdentifier": "string family",
    "Histogram": "double[] buckets",
}
_ENUMS = {
    "DataType": DATA_TYPES,
    "Format": ["FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"],
    "Priority": ["PRIORITY_DEFAULT", "PRIORITY_MAX", "PRIORITY_MIN"],
    "TimeoutAction": ["REJECT", "DELAY"],
    "InstanceKind": ["KIND_AUTO", "KIND_GPU", "KIND_CPU", "KIND_MODEL"],
    "DeviceKind": ["KIND_NVDLA"],
}
MODEL_CONFIG = message_classes(
    {name: dict(enumerate(filter(None, fields.split(",")), 1)) for name, fields in _MESSAGES.items()}, _ENUMS, "proto2"
)["ModelConfig"]


@dataclass(frozen=True)
class Config:
    """One model's configuration. `settings` is a `MODEL_CONFIG`."""

    path: Path
    settings: Any

    @classmethod
    def read(cls, path: Path) -> "Config":
        settings, fault = MODEL_CONFIG(), None
        try:
            text_format.Parse(path.read_text(encoding="utf-8-sig", errors="replace"), settings)
        except (text_format.ParseError, RecursionError) as error:
            fault = str(error)[:300]
        config = cls(path, settings)
        # The schema leaves out the insides of what is refused, so the parser stops just after it has noted the name.
        if refused := next(_refused_in(settings), None):
            raise config.error(f"'{refused}' is not supported, and would change the answers.\n  {_REFUSED[refused]}")
        if fault is not None:
            raise config.error(f"{fault.rstrip('.')}.\n  It must be in protobuf's text format, saved as UTF-8")
        if settings.max_batch_size < 0:
            raise config.error("max_batch_size is negative. Give 0 for a model without a batch axis")
        return config

    def error(self, message: str) -> ServerError:
        return ServerError(f"In '{self.path}': {message}.")

    @property
    def foreign_backend(self) -> str | None:
        """The setting that asks for something other than running an ONNX model or an engine."""
        given = ((key, getattr(self.settings, key)) for key in _BACKENDS)
        return next((f"{key} '{value}'" for key, value in given if value not in _BACKENDS[key]), None)

    @property
    def state(self) -> dict[str, str]:
        """By output, the input that it feeds."""
        return {each.output_name: each.input_name for each in self.settings.sequence_batching.state}

    def restrict(self, limits: Limits) -> Limits:
        """The server's limits, with those that the file gives for sequences."""
        batching = self.settings.sequence_batching
        return replace(
            limits,
            max_sequences=max(batching.oldest.max_candidate_sequences, 0) or limits.max_sequences,
            sequence_timeout=batching.max_sequence_idle_microseconds / 1e6 or limits.sequence_timeout,
        )

    def served_versions(self, present: Collection[int]) -> list[int]:
        policy, ordered = self.settings.version_policy, sorted(present)
        if len(policy.ListFields()) > 1:
            raise self.error("version_policy takes only one of latest, all and specific")
        if policy.HasField("specific"):
            chosen = sorted({*policy.specific.versions})
            if missing := [version for version in chosen if version not in present]:
                raise self.error(f"version_policy names {missing}, but the model's folder has the versions {ordered}")
        elif policy.HasField("all"):
            chosen = ordered
        else:
            chosen = ordered[::-1][: policy.latest.num_versions if policy.HasField("latest") else 1][::-1]
        if not chosen:
            raise self.error(f"version_policy chooses none of the model's versions, {ordered}. Name one or more")
        return chosen


def _refused_in(settings: Any) -> Iterator[str]:
    batching = settings.sequence_batching
    starts = (start for state in batching.state for start in state.initial_state)
    for message in (settings, settings.model_transaction_policy, *settings.input, *settings.output, batching, *starts):
        yield from (field.name for field, value in message.ListFields() if field.name in _REFUSED and value)
