# mypy: disable-error-code="no-untyped-def"
"""How the Triton kernels load and store state. See Note [Compact state] in compact.py, which has the same steps."""

import triton
import triton.language as tl


@triton.jit
def load_state(pointers, inside, BLOCK: tl.constexpr):
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if DTYPE.is_floating():
        values = tl.load(pointers, inside).to(tl.float32)
    else:
        codes = tl.reshape(tl.load(pointers, inside, other=0).to(tl.int32) & 0xFF, (BLOCK // 64, 64))
        values = tl.reshape(_decode_blocks(codes, DTYPE.is_int_signed()), (BLOCK,))
    return values


@triton.jit
def store_state(pointers, values, inside, seed, WHICH: tl.constexpr, BLOCK: tl.constexpr):
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if DTYPE.is_fp32():
        tl.store(pointers, values, inside)
    else:
        bits = tl.reshape(values.to(tl.int32, bitcast=True), (BLOCK // 64, 64))
        noise = (tl.arange(0, 64)[None, :] * 434335 + seed + WHICH * 767609) & 0xFFFFF
        magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x7FC00000)
        magnitude = tl.where(magnitude < 0x800000, 0, magnitude)
        if DTYPE.is_bf16():
            stored = (((magnitude + (noise >> 4)) >> 16) | ((bits >> 16) & 0x8000)).to(tl.int16).to(DTYPE, bitcast=True)
        else:
            stored = _encode_blocks(bits, magnitude, noise, DTYPE.is_int_signed()).to(DTYPE)
        tl.store(pointers, tl.reshape(stored, (BLOCK,)), inside)


@triton.jit
def _decode_blocks(codes, SIGNED: tl.constexpr):
    places = tl.arange(0, 64)[None, :]
    is_carrier = (places < 8).to(tl.int32)
    base = _base(tl.sum((codes & is_carrier) << tl.minimum(places, 8), axis=1, keep_dims=True), SIGNED)
    magnitude = codes & (0x7F if SIGNED else 0xFF) & (0xFF - is_carrier)
    is_normal = (magnitude >= 16).to(tl.int32)
    values = ((magnitude << 19) + ((base - is_normal) << 23)).to(tl.float32, bitcast=True)
    values -= ((base << 23) & (is_normal - 1)).to(tl.float32, bitcast=True)
    if SIGNED:
        values = (values.to(tl.int32, bitcast=True) | ((codes & 0x80) << 24)).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _encode_blocks(bits, magnitude, noise, SIGNED: tl.constexpr):
    places = tl.arange(0, 64)[None, :]
    is_carrier = (places < 8).to(tl.int32)
    exponent = (tl.max(magnitude, axis=1, keep_dims=True) + 0xFFFFF) >> 23
    base = _base(exponent, SIGNED)
    shift = tl.minimum(tl.maximum(base - (magnitude >> 23), 0), 31)
    fixed = tl.where(shift == 0, magnitude - ((base - 1) << 23), ((magnitude & 0x7FFFFF) | 0x800000) >> shift)
    codes = ((fixed + (noise >> (1 - is_carrier))) >> 19) & (0xFF - is_carrier)
    codes = codes | ((bits >> 24) & 0x80) if SIGNED else tl.maximum(codes, 1 + is_carrier)
    return tl.where(magnitude == 0, 0, codes) | ((exponent >> tl.minimum(places, 8)) & 1)


@triton.jit
def _base(exponent, SIGNED: tl.constexpr):
    return tl.maximum(exponent - (6 if SIGNED else 14), 5)
