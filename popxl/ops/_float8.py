"""The float8 operations, which exist only to say so."""

from typing import Any, NoReturn


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("float8 operations are not supported. Use float16.")


conv_pow2scaled = conv_transpose_pow2scaled = matmul_pow2scaled = _refuse
pow2scale_cast_from_fp8 = pow2scale_cast_to_fp8 = _refuse
