"""The parts of XLA's C interface for foreign calls that the handler uses, from `c_api.h`.

Each structure starts with its size and a chain of extensions, and only ever grows at its end.
"""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

VERSION = 0, 1  # Later runtimes accept it.
METADATA_EXTENSION = 1
INVALID_ARGUMENT = 3


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


_HEAD = {"struct_size": c_size_t, "extension_start": c_void_p}
ByteSpan = _struct("ByteSpan", ptr=c_void_p, len=c_size_t)
Buffer = _struct("Buffer", **_HEAD, dtype=c_int32, data=c_void_p)
Args = _struct("Args", **_HEAD, size=c_int64, types=c_void_p, args=POINTER(POINTER(Buffer)))
Rets = _struct("Rets", **_HEAD, size=c_int64, types=c_void_p, rets=POINTER(POINTER(Buffer)))
Attrs = _struct(
    "Attrs", **_HEAD, size=c_int64, types=c_void_p, names=c_void_p, attrs=POINTER(POINTER(ByteSpan))
)
Version = _struct("Api_Version", **_HEAD, major_version=c_int32, minor_version=c_int32)
Metadata = _struct("Metadata", struct_size=c_size_t, api_version=Version, traits=c_uint32)
Extension = _struct("Extension_Base", struct_size=c_size_t, type=c_int32, next=c_void_p)
MetadataExtension = _struct(
    "Metadata_Extension", extension_base=Extension, metadata=POINTER(Metadata)
)
ErrorArgs = _struct("Error_Create_Args", **_HEAD, message=c_char_p, errc=c_int32)
StreamArgs = _struct("Stream_Get_Args", **_HEAD, ctx=c_void_p, stream=c_void_p)
CreateError = CFUNCTYPE(c_void_p, POINTER(ErrorArgs))
GetStream = CFUNCTYPE(c_void_p, POINTER(StreamArgs))
Api = _struct(
    "Api",
    **_HEAD,
    api_version=Version,
    internal_api=c_void_p,
    XLA_FFI_Error_Create=CreateError,
    XLA_FFI_Error_GetMessage=c_void_p,
    XLA_FFI_Error_Destroy=c_void_p,
    XLA_FFI_Handler_Register=c_void_p,
    XLA_FFI_Stream_Get=GetStream,
)
CallFrame = _struct(
    "CallFrame",
    struct_size=c_size_t,
    extension_start=POINTER(MetadataExtension),
    api=POINTER(Api),
    ctx=c_void_p,
    stage=c_int32,
    args=Args,
    rets=Rets,
    attrs=Attrs,
)
Handler = CFUNCTYPE(c_void_p, POINTER(CallFrame))  # Gives an error, or null.
