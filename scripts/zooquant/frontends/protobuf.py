"""Declares protobuf messages at run time, without generated code.

Fields that are not declared are skipped when a file is parsed.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory  # type: ignore[import-untyped, unused-ignore]

Field = descriptor_pb2.FieldDescriptorProto


def declare_messages(**messages: str) -> dict[str, Any]:
    """Returns message classes by name, from fields such as `string name = 1; repeated Blob blobs = 7`.

    The syntax is proto2, so `HasField` works. Declare an enum as int32, and a map as a repeated
    message of `key = 1` and `value = 2`.
    """
    file = descriptor_pb2.FileDescriptorProto(name="declared.proto")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for text in fields.split(";"):
            *repeated, type_name, key, _, number = text.split()
            label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
            field = message.field.add(name=key, number=int(number), label=label)
            if type_name in messages:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{type_name}"
            else:
                field.type = Field.Type.Value(f"TYPE_{type_name.upper()}")
                if repeated and type_name not in ("string", "bytes"):
                    field.options.packed = True  # for writing; either form is read
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages}
