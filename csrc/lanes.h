// Loads, stores and the few operations that C++ has no operator for, one element at a time (Scalar) and at the
// widest width that this file is compiled for (Wide). Both give the same bits.
//
// Everything has internal linkage, so the linker cannot pick an AVX-512 copy of a function for a CPU without it.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace zero3 {
namespace {

// Rounding can carry out of a NaN's mantissa: 0x7FFFFFFF would become -0 and hide a diverged run.
constexpr int32_t kQuietNan = 0x7FC00000;

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct Scalar {
  using Floats = float;
  static constexpr int kWidth = 1;

  static float load(const float* at) { return *at; }
  static void store(float* at, float value) { *at = value; }
  static float sqrt(float value) { return __builtin_sqrtf(value); }
  static float clamp(float value, float bound) { return value > bound ? bound : value < -bound ? -bound : value; }
  static float sign(float value) { return (value > 0) - (value < 0); }
  static float sum(float value) { return value; }
  static float if_equal(float a, float b, float then, float otherwise) { return a == b ? then : otherwise; }

  static float load_bf16(const uint16_t* at) { return bit_cast<float>(uint32_t{*at} << 16); }

  static float load_split(const uint16_t* high, const int16_t* low) {
    const float value = bit_cast<float>((uint32_t{*high} << 16) + static_cast<uint32_t>(int32_t{*low}));
    return value != value ? load_bf16(high) : value;
  }

  static float round_bf16(float value) {  // Ties go to even.
    const uint32_t bits = value != value ? kQuietNan : bit_cast<uint32_t>(value);
    return bit_cast<float>((bits + 0x7FFFu + ((bits >> 16) & 1u)) & 0xFFFF0000u);
  }

  static void store_split(uint16_t* high, int16_t* low, float value) {
    const uint32_t bits = value != value ? kQuietNan : bit_cast<uint32_t>(value);
    *high = (bits + 0x8000u) >> 16;
    *low = static_cast<int16_t>(bits);
  }

  static float load_fp16(const uint16_t* at) {
    const uint32_t sign = (*at & 0x8000u) << 16, magnitude = *at & 0x7FFFu;
    if (magnitude < 0x0400u) return bit_cast<float>(sign | bit_cast<uint32_t>(magnitude * 0x1p-24f));  // Subnormal.
    const uint32_t exponent_shift = magnitude >= 0x7C00u ? 255 - 31 : 127 - 15;
    return bit_cast<float>(sign | ((magnitude << 13) + (exponent_shift << 23)));
  }

  static void store_fp16(uint16_t* at, float value) {
    const uint32_t sign = (bit_cast<uint32_t>(value) >> 16) & 0x8000u;
    const uint32_t bits = bit_cast<uint32_t>(value) & 0x7FFFFFFFu;
    const float magnitude = bit_cast<float>(bits);
    if (value != value) {
      *at = sign | 0x7E00u;
    } else if (magnitude >= 65520.0f) {
      *at = sign | 0x7C00u;
    } else if (magnitude < 0x1p-14f) {  // Subnormal. Floats near 0.5 are 2^-24 apart, so the sum does the rounding.
      *at = sign | (bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f));
    } else {
      *at = sign | ((bits - ((127u - 15u) << 23) + 0x0FFFu + ((bits >> 13) & 1u)) >> 13);  // Ties go to even.
    }
  }
};

#if defined(__AVX512F__)

struct Wide {
  using Floats = __m512;
  static constexpr int kWidth = 16;

  static __m256i load_words(const void* at) { return _mm256_loadu_si256(static_cast<const __m256i*>(at)); }
  static void store_words(void* at, __m256i words) { _mm256_storeu_si256(static_cast<__m256i*>(at), words); }

  static Floats load(const float* at) { return _mm512_loadu_ps(at); }
  static void store(float* at, Floats value) { _mm512_storeu_ps(at, value); }
  static Floats sqrt(Floats value) { return _mm512_sqrt_ps(value); }
  static float sum(Floats value) { return _mm512_reduce_add_ps(value); }

  static Floats if_equal(Floats a, Floats b, Floats then, Floats otherwise) {
    return _mm512_mask_mov_ps(otherwise, _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ), then);
  }

  static Floats sign(Floats value) {
    const __mmask16 above = _mm512_cmp_ps_mask(value, Floats{}, _CMP_GT_OQ);
    const __mmask16 below = _mm512_cmp_ps_mask(value, Floats{}, _CMP_LT_OQ);
    return _mm512_maskz_mov_ps(above, _mm512_set1_ps(1)) - _mm512_maskz_mov_ps(below, _mm512_set1_ps(1));
  }

  static Floats clamp(Floats value, float bound) {  // min and max return their second operand when it is NaN.
    return _mm512_min_ps(_mm512_set1_ps(bound), _mm512_max_ps(_mm512_set1_ps(-bound), value));
  }

  static Floats load_bf16(const uint16_t* at) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_words(at)), 16));
  }

  static Floats load_split(const uint16_t* high, const int16_t* low) {
    const __m512i remainder = _mm512_cvtepi16_epi32(load_words(low));
    const Floats weight = load_bf16(high);
    const Floats value = _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(weight), remainder));
    return if_equal(value, value, value, weight);
  }

  static Floats round_bf16(Floats value) {
    const Floats quiet_nan = _mm512_castsi512_ps(_mm512_set1_epi32(kQuietNan));
    const auto bits = bit_cast<__v16su>(if_equal(value, value, value, quiet_nan));
    return bit_cast<Floats>((bits + 0x7FFFu + ((bits >> 16) & 1u)) & 0xFFFF0000u);
  }

  static void store_split(uint16_t* high, int16_t* low, Floats value) {
    const __mmask16 is_nan = _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q);
    const __m512i bits = _mm512_mask_mov_epi32(_mm512_castps_si512(value), is_nan, _mm512_set1_epi32(kQuietNan));
    store_words(high, _mm512_cvtepi32_epi16(_mm512_srli_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x8000)), 16)));
    store_words(low, _mm512_cvtepi32_epi16(bits));
  }

  static Floats load_fp16(const uint16_t* at) { return _mm512_cvtph_ps(load_words(at)); }
  static void store_fp16(uint16_t* at, Floats value) {
    store_words(at, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

#elif defined(__AVX2__)

struct Wide {
  using Floats = __m256;
  static constexpr int kWidth = 8;

  static __m128i load_words(const void* at) { return _mm_loadu_si128(static_cast<const __m128i*>(at)); }
  static void store_words(void* at, __m128i words) { _mm_storeu_si128(static_cast<__m128i*>(at), words); }

  static Floats load(const float* at) { return _mm256_loadu_ps(at); }
  static void store(float* at, Floats value) { _mm256_storeu_ps(at, value); }
  static Floats sqrt(Floats value) { return _mm256_sqrt_ps(value); }
  static float sum(Floats v) { return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])); }

  static Floats if_equal(Floats a, Floats b, Floats then, Floats otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_EQ_OQ));
  }

  static Floats sign(Floats value) {
    const Floats above = _mm256_cmp_ps(value, Floats{}, _CMP_GT_OQ), below = _mm256_cmp_ps(value, Floats{}, _CMP_LT_OQ);
    return _mm256_and_ps(above, _mm256_set1_ps(1)) - _mm256_and_ps(below, _mm256_set1_ps(1));
  }

  static Floats clamp(Floats value, float bound) {  // min and max return their second operand when it is NaN.
    return _mm256_min_ps(_mm256_set1_ps(bound), _mm256_max_ps(_mm256_set1_ps(-bound), value));
  }

  static Floats load_bf16(const uint16_t* at) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_words(at)), 16));
  }

  static Floats load_split(const uint16_t* high, const int16_t* low) {
    const __m256i remainder = _mm256_cvtepi16_epi32(load_words(low));
    const Floats weight = load_bf16(high);
    const Floats value = _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(weight), remainder));
    return if_equal(value, value, value, weight);
  }

  static Floats round_bf16(Floats value) {
    const Floats quiet_nan = _mm256_castsi256_ps(_mm256_set1_epi32(kQuietNan));
    const auto bits = bit_cast<__v8su>(if_equal(value, value, value, quiet_nan));
    return bit_cast<Floats>((bits + 0x7FFFu + ((bits >> 16) & 1u)) & 0xFFFF0000u);
  }

  static void store_split(uint16_t* high, int16_t* low, Floats value) {
    const Floats quiet_nan = _mm256_castsi256_ps(_mm256_set1_epi32(kQuietNan));
    const __m256i bits =
        _mm256_castps_si256(_mm256_blendv_ps(value, quiet_nan, _mm256_cmp_ps(value, value, _CMP_UNORD_Q)));
    const __m256i highs = _mm256_srli_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x8000)), 16);
    const __m256i lows = _mm256_and_si256(bits, _mm256_set1_epi32(0xFFFF));
    // Packing works within each 128-bit half; the permutation brings the highs together, and the lows.
    const __m256i both = _mm256_permute4x64_epi64(_mm256_packus_epi32(highs, lows), 0b11'01'10'00);
    store_words(high, _mm256_castsi256_si128(both));
    store_words(low, _mm256_extracti128_si256(both, 1));
  }

  static Floats load_fp16(const uint16_t* at) { return _mm256_cvtph_ps(load_words(at)); }
  static void store_fp16(uint16_t* at, Floats value) {
    store_words(at, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

#else

using Wide = Scalar;

#endif

}  // namespace
}  // namespace zero3
