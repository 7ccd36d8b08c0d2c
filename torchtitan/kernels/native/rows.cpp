// The steps between the matmuls, each in one pass over memory. Matrices have a row per token, and adjacent columns.
#include "simd.h"

namespace {

// Calls body(T{}, row) on each row. Small tensors are not worth waking the other threads for.
template <class Body>
void for_rows(const Tensor& x, i64 rows, i64 threads, Body body) {
  with_type(x, [&](auto element) {
#pragma omp parallel for schedule(static) num_threads(threads) if (x.size[0] * x.stride[0] > 1 << 15)
    for (i64 row = 0; row < rows; row++) body(element, row);
  });
}

INLINE vec sigmoid(vec x) {
  vec small = power_of_two(larger(x, -x) * -LOG2_E);
  return (x < 0 ? small : splat(1)) / (1 + small);
}

INLINE float inverse_rms(vec squares, i64 dim, float eps) { return 1 / std::sqrt(sum_lanes(squares) / dim + eps); }

}  // namespace

extern "C" void rms_norm(const Tensor& x, const Tensor& weight, double eps, const Tensor& out, i64 threads) {
  for_rows(x, x.size[0], threads, [&](auto element, i64 row) {
    using T = decltype(element);
    const T *from = x.at<T>(row), *gain = weight.at<T>();
    T* to = out.at<T>(row);
    vec squares{};
    for_lanes(x.size[1], LANES_AT(i, n) { squares += load(from + i, n) * load(from + i, n); });
    const float scale = inverse_rms(squares, x.size[1], eps);
    for_lanes(x.size[1], LANES_AT(i, n) { store(to + i, load(from + i, n) * scale * load(gain + i, n), n); });
  });
}

// Each row of `partial`, which comes zeroed, receives the weight's gradient from its own share of the tokens.
extern "C" void rms_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& weight, double eps,
                                  const Tensor& grad_x, const Tensor& partial, i64 threads) {
  const i64 dim = x.size[1], share = ceil_div(x.size[0], partial.size[0]);
  for_rows(x, partial.size[0], threads, [&](auto element, i64 part) {
    using T = decltype(element);
    float* sum = partial.at<float>(part);
    for (i64 row = part * share; row < std::min(x.size[0], (part + 1) * share); row++) {
      const T *from = x.at<T>(row), *g = grad.at<T>(row), *gain = weight.at<T>();
      T* to = grad_x.at<T>(row);
      vec squares{}, dot{};
      for_lanes(dim, LANES_AT(i, n) {
        vec value = load(from + i, n);
        squares += value * value, dot += load(g + i, n) * load(gain + i, n) * value;
      });
      const float scale = inverse_rms(squares, dim, eps), along = sum_lanes(dot) * scale / dim;
      for_lanes(dim, LANES_AT(i, n) {
        vec normed = load(from + i, n) * scale, incoming = load(g + i, n);
        store(to + i, (incoming * load(gain + i, n) - normed * along) * scale, n);
        store(sum + i, load(sum + i, n) + incoming * normed, n);
      });
    }
  });
}

namespace {

// Both activations are x * sigmoid(inner(x)).
struct Silu {
  static vec inner(vec x) { return x; }
  static vec slope(vec) { return splat(1); }
};

// With the tanh approximation, since (1 + tanh(u)) / 2 is sigmoid(2u).
struct Gelu {
  static constexpr float LINEAR = 1.5957691216057308f, CUBIC = LINEAR * 0.044715f;
  static vec inner(vec x) { return x * (LINEAR + CUBIC * x * x); }
  static vec slope(vec x) { return LINEAR + 3 * CUBIC * x * x; }
};

template <class Activation>
void gated(const Tensor& gate, const Tensor& up, const Tensor& out, i64 threads) {
  for_rows(gate, gate.size[0], threads, [&](auto element, i64 row) {
    using T = decltype(element);
    const T *gates = gate.at<T>(row), *ups = up.at<T>(row);
    T* to = out.at<T>(row);
    for_lanes(gate.size[1], LANES_AT(i, n) {
      vec x = load(gates + i, n);
      store(to + i, x * sigmoid(Activation::inner(x)) * load(ups + i, n), n);
    });
  });
}

template <class Activation>
void gated_backward(const Tensor& grad, const Tensor& gate, const Tensor& up, const Tensor& grad_gate,
                    const Tensor& grad_up, i64 threads) {
  for_rows(gate, gate.size[0], threads, [&](auto element, i64 row) {
    using T = decltype(element);
    const T *g = grad.at<T>(row), *gates = gate.at<T>(row), *ups = up.at<T>(row);
    T *to_gate = grad_gate.at<T>(row), *to_up = grad_up.at<T>(row);
    for_lanes(gate.size[1], LANES_AT(i, n) {
      vec x = load(gates + i, n), open = sigmoid(Activation::inner(x)), passed = load(g + i, n) * open;
      store(to_gate + i, passed * load(ups + i, n) * (1 + x * Activation::slope(x) * (1 - open)), n);
      store(to_up + i, passed * x, n);
    });
  });
}

template <class Activation>
void weighted(const Tensor& gate, const Tensor& up, const Tensor& weights, const Tensor& out, i64 threads) {
  for_rows(gate, gate.size[0], threads, [&](auto element, i64 row) {
    using T = decltype(element);
    const T *gates = gate.at<T>(row), *ups = up.at<T>(row);
    T* to = out.at<T>(row);
    const float weight = *weights.at<float>(row);
    for_lanes(gate.size[1], LANES_AT(i, n) {
      vec x = load(gates + i, n);
      store(to + i, x * sigmoid(Activation::inner(x)) * load(ups + i, n) * weight, n);
    });
  });
}

template <class Activation>
void weighted_backward(const Tensor& grad, const Tensor& gate, const Tensor& up, const Tensor& weights,
                       const Tensor& out, const Tensor& grad_gate, const Tensor& grad_up, const Tensor& grad_weights,
                       i64 threads) {
  for_rows(gate, gate.size[0], threads, [&](auto element, i64 row) {
    using T = decltype(element);
    const T *g = grad.at<T>(row), *gates = gate.at<T>(row), *ups = up.at<T>(row);
    T *to = out.at<T>(row), *to_gate = grad_gate.at<T>(row), *to_up = grad_up.at<T>(row);
    const float weight = *weights.at<float>(row);
    vec dot{};
    for_lanes(gate.size[1], LANES_AT(i, n) {
      vec x = load(gates + i, n), u = load(ups + i, n), incoming = load(g + i, n);
      vec open = sigmoid(Activation::inner(x)), hidden = x * open * u, passed = incoming * weight * open;
      dot += incoming * hidden;
      store(to + i, hidden * weight, n);
      store(to_gate + i, passed * u * (1 + x * Activation::slope(x) * (1 - open)), n);
      store(to_up + i, passed * x, n);
    });
    *grad_weights.at<float>(row) = sum_lanes(dot);
  });
}

}  // namespace

// SwiGLU or GeGLU, times a float32 weight for each row. Backward also gives that result again, in `out`.
extern "C" void weighted_gate(i64 gelu, const Tensor& gate, const Tensor& up, const Tensor& weights, const Tensor& out,
                              i64 threads) {
  (gelu ? weighted<Gelu> : weighted<Silu>)(gate, up, weights, out, threads);
}

extern "C" void weighted_gate_backward(i64 gelu, const Tensor& grad, const Tensor& gate, const Tensor& up,
                                       const Tensor& weights, const Tensor& out, const Tensor& grad_gate,
                                       const Tensor& grad_up, const Tensor& grad_weights, i64 threads) {
  const auto kernel = gelu ? weighted_backward<Gelu> : weighted_backward<Silu>;
  kernel(grad, gate, up, weights, out, grad_gate, grad_up, grad_weights, threads);
}

extern "C" void swiglu(const Tensor& gate, const Tensor& up, const Tensor& out, i64 threads) {
  gated<Silu>(gate, up, out, threads);
}

extern "C" void swiglu_backward(const Tensor& grad, const Tensor& gate, const Tensor& up, const Tensor& grad_gate,
                                const Tensor& grad_up, i64 threads) {
  gated_backward<Silu>(grad, gate, up, grad_gate, grad_up, threads);
}

extern "C" void geglu(const Tensor& gate, const Tensor& up, const Tensor& out, i64 threads) {
  gated<Gelu>(gate, up, out, threads);
}

extern "C" void geglu_backward(const Tensor& grad, const Tensor& gate, const Tensor& up, const Tensor& grad_gate,
                               const Tensor& grad_up, i64 threads) {
  gated_backward<Gelu>(grad, gate, up, grad_gate, grad_up, threads);
}

// x and out are [batch, seq, heads, head_dim]; `turn` is [batch, seq, head_dim], with cosines and sines in turn.
extern "C" void rope(const Tensor& x, const Tensor& turn, i64 inverse, const Tensor& out, i64 threads) {
  typedef uint64_t pairs __attribute__((vector_size(4 * LANES)));
  vec sign;
  for (int lane = 0; lane < LANES; lane++) sign[lane] = lane % 2 == inverse ? -1 : 1;
  for_rows(x, x.size[0] * x.size[1], threads, [&](auto element, i64 row) {
    using T = decltype(element);
    const i64 b = row / x.size[1], position = row % x.size[1];
    for_lanes(x.size[3], LANES_AT(i, n) {
      pairs both = (pairs)load(turn.at<float>(b, position) + i, n);
      vec cosine = (vec)(both << 32 | both << 32 >> 32), sine = (vec)(both >> 32 | both >> 32 << 32) * sign;
      for (i64 head = 0; head < x.size[2]; head++) {
        vec value = load(x.at<T>(b, position, head) + i, n);
        vec partner = (vec)((pairs)value << 32 | (pairs)value >> 32);
        store(out.at<T>(b, position, head) + i, value * cosine + partner * sine, n);
      }
    });
  });
}

extern "C" void logsumexp(const Tensor& logits, const Tensor& out, i64 threads) {
  constexpr i64 STRETCH = 2048;  // is read twice, the second time from the cache; and keeps float32's sums short
  for_rows(logits, logits.size[0], threads, [&](auto element, i64 row) {
    float top = -3e38f;
    double total = 0;
    for (i64 start = 0; start < logits.size[1]; start += STRETCH) {
      const auto* x = logits.at<decltype(element)>(row, start);
      const i64 size = std::min(STRETCH, logits.size[1] - start);
      auto read = LANES_AT(i, n) {
        vec value = load(x + i, n);
        for (i64 lane = n; lane < LANES; lane++) value[lane] = -INFINITY;
        return value;
      };
      vec highest = splat(top), sum{};
      for_lanes(size, LANES_AT(i, n) { highest = larger(read(i, n), highest); });
      const float before = top;
      for (int lane = 0; lane < LANES; lane++) top = std::max(top, highest[lane]);
      for_lanes(size, LANES_AT(i, n) {
        __builtin_prefetch(x + i + STRETCH);
        sum += power_of_two((read(i, n) - top) * LOG2_E);
      });
      total = total * std::exp(double(before) - top) + sum_lanes(sum);
    }
    *out.at<float>(row) = top + std::log(total);
  });
}

// In place: factor * exp(logits - log_total), less one in the row's column unless that is negative.
extern "C" void softmax_gradient(const Tensor& logits, const Tensor& log_total, const Tensor& columns,
                                 const Tensor& factors, i64 threads) {
  for_rows(logits, logits.size[0], threads, [&](auto element, i64 row) {
    auto* x = logits.at<decltype(element)>(row);
    const float shift = *log_total.at<float>(row), factor = *factors.at<float>(row);
    const i64 column = *columns.at<i64>(row);
    const bool labelled = column >= 0 && column < logits.size[1];
    const vec picked = labelled ? load(x + column, 1) : vec{};
    const auto share = [&](vec logit) { return power_of_two((logit - shift) * LOG2_E) * factor; };
    for_lanes(logits.size[1], LANES_AT(i, n) { store(x + i, share(load(x + i, n)), n); });
    if (labelled) store(x + column, share(picked) - 1, 1);
  });
}
