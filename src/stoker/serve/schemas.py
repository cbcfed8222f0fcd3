"""Protobuf message classes from a table of fields, each table in a descriptor pool of its own.

Generated code would claim the `inference` package in protobuf's global pool, and so could not share a process with
Triton's client.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from stoker.serve.tensors import DATATYPES

DATA_TYPES = [f"TYPE_{datatype}" for datatype in ("INVALID", *DATATYPES)]


def message_classes(
    messages: Mapping[str, Mapping[int, str]], enums: Mapping[str, Sequence[str]], syntax: str
) -> dict[str, Any]:
    """A field is `TYPE name`, or `TYPE[] name` if it is repeated. An enumeration's values are numbered from 0."""
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", package="inference", syntax=syntax)
    for enum_name, values in enums.items():
        enum = file.enum_type.add(name=enum_name)
        for number, value in enumerate(values):
            enum.value.add(name=value, number=number)
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            kind, name = declaration.split()
            label = field_proto.LABEL_REPEATED if kind.endswith("[]") else field_proto.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            kind = kind.removesuffix("[]")
            if kind.islower():
                field.type = field_proto.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type = field_proto.TYPE_ENUM if kind in enums else field_proto.TYPE_MESSAGE
                field.type_name = f".inference.{kind}"
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name: classes[f"inference.{name}"] for name in messages}
