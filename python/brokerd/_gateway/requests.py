"""From an inference request to the terms of a call."""

from typing import Any

from .._calls.caller import CallOptions
from .._calls.models import ANNOUNCE_STREAM, Signature, Tensor
from .failures import invalid, quoted, unsupported

Value = bool | int | float | str

# The daemon's limit on a request id. Responses carry the whole id all the same.
_MAX_ID_BYTES = 200

_UNSUPPORTED = {"shared_memory_region": "shared memory", "classification": "classification"}


def parameters_of(message: Any) -> dict[str, Value]:
    return {
        entry.key: getattr(entry.value, choice)
        for entry in message.parameters
        if (choice := entry.value.WhichOneof("choice"))
    }


def take_flag(parameters: dict[str, Value], name: str) -> bool:
    flag = parameters.pop(name, False)
    if not isinstance(flag, bool):
        raise invalid(f"the parameter {name} must be a bool_param")
    return flag


def call_options(request_id: str, parameters: dict[str, Value]) -> CallOptions:
    """The sequence, and the other parameters as headers."""
    sequence = parameters.pop("sequence_id", 0)
    start, end = take_flag(parameters, "sequence_start"), take_flag(parameters, "sequence_end")
    if isinstance(sequence, bool | float):
        raise invalid(f"the sequence_id {sequence} must be an integer or a string")
    if (start or end) and not sequence:
        raise invalid("a sequence's start or end needs a sequence_id other than 0 and ''")
    headers = {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in parameters.items()
    }
    return {
        "request_id": request_id.encode()[:_MAX_ID_BYTES].decode(errors="ignore"),
        "headers": headers | {ANNOUNCE_STREAM: ""},
        "sequence_id": sequence or None,
        "sequence_start": start,
        "sequence_end": end,
    }


def check(request: Any, signature: Signature) -> None:
    """Refuse what the gateway cannot do, and what the model has not declared."""
    for tensor in (*request.inputs, *request.outputs):
        for name, value in parameters_of(tensor).items():
            if value and name in _UNSUPPORTED:
                feature = _UNSUPPORTED[name]
                raise unsupported(f"{quoted(tensor.name)} asks for {feature}, which is unsupported")
    if signature.outputs is not None:
        for tensor in request.outputs:
            _declared("output", tensor.name, signature.outputs)
    if signature.inputs is not None:
        for tensor in request.inputs:
            _check_input(tensor, _declared("input", tensor.name, signature.inputs))
        given = {tensor.name for tensor in request.inputs}
        for name, declared in signature.inputs.items():
            if name not in given and not declared.is_optional:
                raise invalid(f"the input {name!r} is missing")


def _declared(side: str, name: str, tensors: dict[str, Tensor]) -> Tensor:
    if name not in tensors:
        raise invalid(f"the model has no {side} {quoted(name)}, only {list(tensors)}")
    return tensors[name]


def _check_input(tensor: Any, declared: Tensor) -> None:
    fits = len(tensor.shape) == len(declared.shape) and all(
        wanted in (-1, size) for wanted, size in zip(declared.shape, tensor.shape, strict=True)
    )
    if not fits or tensor.datatype != declared.datatype:
        raise invalid(
            f"the input {tensor.name!r} must be {declared.datatype} of shape {declared.shape}, "
            f"not {quoted(tensor.datatype)} of shape {tensor.shape[:32]}"
        )
