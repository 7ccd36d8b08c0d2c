// A few rows times a weight's transpose, as in generation: each weight is read once, where it lies.
#include "simd.h"

namespace {

constexpr int OUTPUTS = 4, MOST_ROWS = LANES == 16 ? 4 : 2;  // their sums fill half the registers
constexpr int AHEAD_BYTES = 1024;  // the processor's own prefetching stops at the end of each page

// to[row][output], for ROWS rows of x and OUTPUTS of the weight. No sum depends on its neighbours.
template <int ROWS, class T>
INLINE void dots(const float* x, i64 depth, const T* const (&weights)[OUTPUTS], float* to) {
  vec sums[ROWS][OUTPUTS] = {};
  for_lanes(depth, LANES_AT(k, count) {
    vec values[OUTPUTS];
    UNROLL for (int j = 0; j < OUTPUTS; j++) {
      __builtin_prefetch(weights[j] + k + AHEAD_BYTES / sizeof(T));
      values[j] = load(weights[j] + k, count);
    }
    UNROLL for (int i = 0; i < ROWS; i++) {
      vec row = load(x + i * depth + k, count);
      UNROLL for (int j = 0; j < OUTPUTS; j++) sums[i][j] += row * values[j];
    }
  });
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < OUTPUTS; j++) to[i * OUTPUTS + j] = sum_lanes(sums[i][j]);
}

}  // namespace

// x [rows, depth], weight [outputs, depth] and out [rows, outputs] have one dtype, and adjacent channels.
extern "C" void thin_linear(const Tensor& x, const Tensor& weight, const Tensor& out, i64 threads) {
  const i64 rows = x.size[0], depth = x.size[1], outputs = weight.size[0], apart = ceil_div(outputs, OUTPUTS);
  with_type(x, [&](auto type) {
    using T = decltype(type);
    Buffer wide(rows * depth);
    for (i64 i = 0; i < rows; i++) copy_row(x.at<T>(i), wide + i * depth, depth);
#pragma omp parallel num_threads(threads) if (outputs * depth > 1 << 16)
    {
      Buffer results(rows * OUTPUTS);
#pragma omp for schedule(static)
      for (i64 first = 0; first < apart; first++) {
        // Rows far apart make a few long streams, which memory serves faster than many short ones.
        const T* weights[OUTPUTS];
        for (int j = 0; j < OUTPUTS; j++) weights[j] = weight.at<T>(std::min(first + j * apart, outputs - 1));
        i64 i = 0;
        for (; i + MOST_ROWS <= rows; i += MOST_ROWS)
          dots<MOST_ROWS>(wide + i * depth, depth, weights, results + i * OUTPUTS);
        for (; i < rows; i++) dots<1>(wide + i * depth, depth, weights, results + i * OUTPUTS);
        for (i = 0; i < rows; i++)
          for (int j = 0; j < OUTPUTS && first + j * apart < outputs; j++)
            store(out.at<T>(i, first + j * apart), splat(results[i * OUTPUTS + j]), 1);
      }
    }
  });
}
