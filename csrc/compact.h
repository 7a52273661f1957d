// Optimizer state in 16 or 8 bits. See Note [Compact state] in ops/compact.py, which has the same steps and names.
// Its arithmetic is written in the compiler's generic vectors, at the width of each instruction set.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels.h"
#include "lanes.h"

namespace zero3 {
namespace {

constexpr int kStateBlock = 64, kCarriers = 8;
constexpr int32_t kLeastNormal = 1 << 23, kNoiseRange = 1 << 20, kByPlace = 434335, kByState = 767609;

constexpr int kIntsWidth = Wide::kWidth < 4 ? 4 : Wide::kWidth, kVectors = kStateBlock / kIntsWidth;
using Ints = int32_t __attribute__((vector_size(4 * kIntsWidth)));
using Reals = float __attribute__((vector_size(4 * kIntsWidth)));

// One block, a value to each lane.
struct Block {
  Ints vectors[kVectors];
};

// Compilers widen and narrow generic vectors through memory, in halves, and reading those whole stalls the core.
#if defined(__AVX512F__)

Ints load_codes(const uint8_t* at) { return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)at)); }
void store_codes(uint8_t* at, Ints codes) { _mm_storeu_si128((__m128i*)at, _mm512_cvtepi32_epi8((__m512i)codes)); }
void store_codes(uint16_t* at, Ints codes) { Wide::store_words(at, _mm512_cvtepi32_epi16((__m512i)codes)); }
int32_t largest_of(Ints values) { return _mm512_reduce_max_epi32((__m512i)values); }

#elif defined(__AVX2__)

__m128i half_of(Ints values, bool upper) {
  return upper ? _mm256_extracti128_si256((__m256i)values, 1) : _mm256_castsi256_si128((__m256i)values);
}
__m128i words_of(Ints codes) { return _mm_packus_epi32(half_of(codes, false), half_of(codes, true)); }

Ints load_codes(const uint8_t* at) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)at)); }
void store_codes(uint8_t* at, Ints codes) {
  _mm_storel_epi64((__m128i*)at, _mm_packus_epi16(words_of(codes), __m128i{}));
}
void store_codes(uint16_t* at, Ints codes) { Wide::store_words(at, words_of(codes)); }

int32_t largest_of(Ints values) {
  __m128i four = _mm_max_epi32(half_of(values, false), half_of(values, true));
  four = _mm_max_epi32(four, _mm_srli_si128(four, 8));
  return _mm_cvtsi128_si32(_mm_max_epi32(four, _mm_srli_si128(four, 4)));
}

#else

Ints load_codes(const uint8_t* at) { return Ints{at[0], at[1], at[2], at[3]}; }

template <class T>
void store_codes(T* at, Ints codes) {
  for (int i = 0; i < kIntsWidth; ++i) at[i] = codes[i];
}

int32_t largest_of(Ints values) {
  int32_t largest = 0;
  for (int i = 0; i < kIntsWidth; ++i) largest = values[i] > largest ? values[i] : largest;
  return largest;
}

#endif

Ints least(Ints a, Ints b) { return a < b ? a : b; }
Ints most(Ints a, Ints b) { return a > b ? a : b; }
Ints splat(int32_t value) { return Ints{} + value; }

Ints places_of(int vector) {
  Ints places{};
  for (int i = 0; i < kIntsWidth; ++i) places[i] = vector * kIntsWidth + i;
  return places;
}

Ints bits_of(const float* values, int vector) {
  Ints bits;
  std::memcpy(&bits, values + vector * kIntsWidth, sizeof bits);
  return bits;
}

Ints magnitude_of(Ints bits) {
  const Ints magnitude = least(bits & 0x7FFFFFFF, splat(kQuietNan));
  return magnitude >= kLeastNormal ? magnitude : Ints{};
}

template <bool kSigned>
int32_t base_of(int32_t exponent) {
  const int32_t base = exponent - (kSigned ? 6 : 14);
  return base < 5 ? 5 : base;
}

template <bool kSigned>
void decode_block(const uint8_t* stored, float* values) {
  uint64_t carriers;
  std::memcpy(&carriers, stored, sizeof carriers);
  // The product has the lowest bit of each little-endian byte in its highest byte.
  const int32_t base = base_of<kSigned>((carriers & 0x0101010101010101) * 0x0102040810204080 >> 56);
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) {
    const Ints codes = load_codes(stored + v * kIntsWidth), is_carrier = (places_of(v) < kCarriers) & 1;
    const Ints magnitude = codes & (kSigned ? 0x7F : 0xFF) & ~is_carrier;
    const Ints subnormal = splat(base << 23), shifted = (magnitude << 19) + subnormal;
    const Ints small = bit_cast<Ints>(bit_cast<Reals>(shifted) - bit_cast<Reals>(subnormal));
    Ints bits = magnitude >= 16 ? shifted - kLeastNormal : small;
    if constexpr (kSigned) bits |= (codes << 24) & INT32_MIN;
    std::memcpy(values + v * kIntsWidth, &bits, sizeof bits);
  }
}

template <bool kSigned>
void encode_block(const float* values, const Block& noise, uint8_t* stored) {
  Block block;
  Ints largest{};
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) largest = most(largest, block.vectors[v] = magnitude_of(bits_of(values, v)));
  const int32_t exponent = (largest_of(largest) + kNoiseRange - 1) >> 23, base = base_of<kSigned>(exponent);
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) {
    const Ints magnitude = block.vectors[v], places = places_of(v), is_carrier = (places < kCarriers) & 1;
    const Ints shift = least(base - (magnitude >> 23), splat(31));
    const Ints small = ((magnitude & 0x7FFFFF) | kLeastNormal) >> (shift & 31);
    const Ints fixed = shift <= 0 ? magnitude - ((base - 1) << 23) : small;
    Ints codes = ((fixed + (noise.vectors[v] >> (1 - is_carrier))) >> 19) & ~is_carrier;
    codes = kSigned ? codes | ((bits_of(values, v) >> 24) & 0x80) : most(codes, 1 + is_carrier);
    codes = magnitude == 0 ? Ints{} : codes;
    store_codes(stored + v * kIntsWidth, codes | ((splat(exponent) >> (places & 7)) & is_carrier));
  }
}

void round_block(const float* values, const Block& noise, uint16_t* stored) {
  for (int v = 0; v < kVectors; ++v) {
    const Ints bits = bits_of(values, v), rounded = (magnitude_of(bits) + (noise.vectors[v] >> 4)) >> 16;
    store_codes(stored + v * kIntsWidth, rounded | ((bits >> 16) & 0x8000));
  }
}

// One tensor of state, in any format but fp32. Ranges are whole blocks.
class CompactState {
 public:
  CompactState(const State& state, int32_t seed, int which) : state_(state) {
    for (int v = 0; v < kVectors; ++v) {
      noise_.vectors[v] = (places_of(v) * kByPlace + (seed + which * kByState)) & (kNoiseRange - 1);
    }
  }

  void decode(int64_t begin, int numel, float* values) const {
    if (state_.format == Format::kBFloat16) {
      for (int i = 0; i < numel; i += Wide::kWidth) Wide::store(values + i, Wide::load_bf16(words() + begin + i));
      return;
    }
    for (int i = 0; i < numel; i += kStateBlock) {
      (state_.format == Format::kInt8 ? decode_block<true> : decode_block<false>)(bytes() + begin + i, values + i);
    }
  }

  void encode(int64_t begin, int numel, const float* values) const {
    for (int i = 0; i < numel; i += kStateBlock) {
      if (state_.format == Format::kBFloat16) round_block(values + i, noise_, words() + begin + i);
      if (state_.format == Format::kInt8) encode_block<true>(values + i, noise_, bytes() + begin + i);
      if (state_.format == Format::kUInt8) encode_block<false>(values + i, noise_, bytes() + begin + i);
    }
  }

 private:
  uint16_t* words() const { return static_cast<uint16_t*>(state_.data); }
  uint8_t* bytes() const { return static_cast<uint8_t*>(state_.data); }

  State state_;
  Block noise_;
};

}  // namespace
}  // namespace zero3
