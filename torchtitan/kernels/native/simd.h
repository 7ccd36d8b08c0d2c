// Vectors as wide as the compiler's target allows, and the register tile on which every matmul here is built.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace {

using i64 = int64_t;

// A tile's sums, one row of its right operand and one broadcast must all fit in the registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_VECTORS = 4;
#elif defined(__AVX2__)
constexpr int LANES = 8, TILE_VECTORS = 2;
#else
constexpr int LANES = 4, TILE_VECTORS = 2;
#endif
constexpr int TILE_ROWS = 6, TILE_COLUMNS = TILE_VECTORS * LANES;
constexpr i64 LINE = 16;  // floats in a line of the cache
constexpr float LOG2_E = 1.44269504089f, LN_2 = 0.69314718056f;

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

struct bfloat16 {
  uint16_t bits;
};

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE vec splat(float x) { return x - vec{}; }
INLINE vec larger(vec a, vec b) { return a > b ? a : b; }

// By halves: one lane after another would cost as much as a short row's multiplications.
INLINE float sum_lanes(vec x) {
  typedef float four __attribute__((vector_size(16)));
  four quarters[LANES / 4], total{};
  std::memcpy(quarters, &x, sizeof x);
  UNROLL for (four quarter : quarters) total += quarter;
  return (total[0] + total[2]) + (total[1] + total[3]);
}

// Lanes from `count` on read as zero, and are not written.
INLINE vec load(const float* from, i64 count = LANES) {
  vec x{};
  std::memcpy(&x, from, count * sizeof(float));
  return x;
}

INLINE vec load(const bfloat16* from, i64 count = LANES) {
  halves x{};
  std::memcpy(&x, from, count * sizeof(bfloat16));
  return (vec)(__builtin_convertvector(x, words) << 16);
}

INLINE void store(float* to, vec x, i64 count = LANES) { std::memcpy(to, &x, count * sizeof(float)); }

INLINE void store(bfloat16* to, vec x, i64 count = LANES) {
  words bits = (words)x, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  halves narrow = __builtin_convertvector(x == x ? nearest_even : words{} + 0x7fc0, halves);
  std::memcpy(to, &narrow, count * sizeof(bfloat16));
}

// Calls body(start, count) on whole vectors, where the count is a constant, and then on the rest.
template <class Body>
INLINE void for_lanes(i64 size, Body body) {
  i64 start = 0;
  for (; start + LANES <= size; start += LANES) body(start, LANES);
  if (start < size) body(start, size - start);
}
#define LANES_AT(start, count) [&](i64 start, i64 count) __attribute__((always_inline))

template <class From, class To>
INLINE void copy_row(const From* from, To* to, i64 size, float factor = 1) {
  for_lanes(size, LANES_AT(i, n) { store(to + i, load(from + i, n) * factor, n); });
}

// 2^x for x < 128, to 2e-7. It is exactly zero from -127 down, and keeps NaN.
INLINE vec power_of_two(vec x) {
  x = larger(splat(-127), x);
  const float rounder = 12582912 + 127;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  vec shifted = x + rounder, f = x - (shifted - rounder);
  vec series = f * 1.32647272e-3f + 9.67151281e-3f;  // fitted for the least relative error on [-1/2, 1/2]
  series = series * f + 5.55073374e-2f;
  series = series * f + 2.40222421e-1f;
  series = series * f + 6.93146978e-1f;
  return (series * f + 1) * (vec)((words)shifted << 23);
}

// Zeroed floats, aligned for vectors.
class Buffer {
  std::vector<vec> vectors;

 public:
  explicit Buffer(i64 size) : vectors(ceil_div(size, LANES)) {}
  operator float*() { return reinterpret_cast<float*>(vectors.data()); }
};

// The lanes of one half of `a` and of `b`, in turn.
template <int HALF, int... LANE>
INLINE vec interleave(vec a, vec b, std::integer_sequence<int, LANE...>) {
  return vec{(LANE % 2 ? b : a)[HALF * LANES / 2 + LANE / 2]...};
}

// to[j][i] = from[i][j]
inline void transpose(const float* from, i64 from_row, float* to, i64 to_row, i64 rows, i64 columns) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
  for_lanes(rows, LANES_AT(top, height) {
    for_lanes(columns, LANES_AT(left, width) {
      vec square[LANES], shuffled[LANES];
      UNROLL for (int i = 0; i < LANES; i++)
        square[i] = i < height ? load(from + (top + i) * from_row + left, width) : vec{};
      // Each perfect shuffle rotates the bits of an element's index by one, so these swap its row and its column.
      UNROLL for (int span = 1; span < LANES; span *= 2) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
          shuffled[2 * i] = interleave<0>(square[i], square[i + LANES / 2], lanes);
          shuffled[2 * i + 1] = interleave<1>(square[i], square[i + LANES / 2], lanes);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = shuffled[i];
      }
      UNROLL for (int j = 0; j < LANES; j++)
        if (j < width) store(to + (left + j) * to_row + top, square[j], height);
    });
  });
}

// c[i][j] = sum over k < depth of a[i * a_row + k * a_step] * b[k][j], plus c[i][j] if `add`.
// Each sum runs in the order of k, so the way in which a matmul is split into tiles never shows in its result.
struct Product {
  const float* a;
  i64 a_row, a_step;
  const float* b;
  i64 b_row;
  float* c;
  i64 c_row, depth;
  bool add;

  template <int ROWS, int VECTORS>
  INLINE void tile(i64 row, i64 column) const {
    vec sums[ROWS][VECTORS] = {};
    const float *left = a + row * a_row, *right = b + column;
    for (i64 k = 0; k < depth; k++, left += a_step, right += b_row) {
      vec values[VECTORS];
      UNROLL for (int j = 0; j < VECTORS; j++) values[j] = load(right + j * LANES);
      UNROLL for (int i = 0; i < ROWS; i++) {
        vec factor = splat(left[i * a_row]);
        UNROLL for (int j = 0; j < VECTORS; j++) sums[i][j] += factor * values[j];
      }
    }
    float* corner = c + row * c_row + column;
    const i64 stride = c_row;
    if (add) {
      UNROLL for (int i = 0; i < ROWS; i++)
        UNROLL for (int j = 0; j < VECTORS; j++) sums[i][j] += load(corner + i * stride + j * LANES);
    }
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int j = 0; j < VECTORS; j++) store(corner + i * stride + j * LANES, sums[i][j]);
  }

  template <int ROWS, int VECTORS>
  INLINE void strip(i64 rows, i64 column) const {
    i64 row = 0;
    for (; row + ROWS <= rows; row += ROWS) tile<ROWS, VECTORS>(row, column);
    for (; row + 4 <= rows; row += 4) tile<4, VECTORS>(row, column);
    for (; row < rows; row++) tile<1, VECTORS>(row, column);
  }

  // `columns` is a multiple of LANES.
  INLINE void run(i64 rows, i64 columns) const {
    i64 column = 0;
    for (; column + TILE_COLUMNS <= columns; column += TILE_COLUMNS) strip<TILE_ROWS, TILE_VECTORS>(rows, column);
    for (; column + 2 * LANES <= columns; column += 2 * LANES) strip<TILE_ROWS, 2>(rows, column);
    for (; column < columns; column += LANES) strip<8, 1>(rows, column);
  }
};

// A tensor as `library.py` passes it. The operator that calls a kernel has checked sizes, strides and dtypes.
struct Tensor {
  void* data;
  i64 is_bfloat16, size[4], stride[4];

  template <class T>
  T* at(i64 i = 0, i64 j = 0, i64 k = 0) const {
    return static_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2];
  }
};

// Calls body(T{}) with the tensor's element type.
template <class Body>
INLINE void with_type(const Tensor& tensor, Body body) {
  tensor.is_bfloat16 ? body(bfloat16{}) : body(float{});
}

}  // namespace
