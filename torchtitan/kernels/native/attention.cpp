// Tiled attention. Query i sees the keys from starts[i] to i + offset.
//
// Scores are held as [key][query], so a vector spans queries: softmax needs no sum across lanes, and any head size
// fills the registers. Every sum has one owner and a fixed order, so the result does not depend on the thread count.
#include <cfloat>
#include <utility>

#include "simd.h"

namespace {

// Two tiles of scores fit in the first-level cache. A strip of queries is as wide as the register tile.
constexpr i64 QUERIES = 64, KEYS = 48, VECTORS = QUERIES / LANES, STRIP = TILE_COLUMNS, STRIPS = QUERIES / STRIP;
constexpr i64 ROW = QUERIES + LINE;  // with a power of two, a strip would crowd into a few sets of the cache
constexpr i64 KEPT_TILES = 24;  // of keys and values, for the next tile of queries

struct Problem {
  const Tensor &q, &k, &v, &out, &lse, *starts;
  i64 offset;
  i64 batch = q.size[0], heads = q.size[1], queries = q.size[2], dim = q.size[3];
  i64 kv_heads = k.size[1], keys = k.size[2], group = heads / kv_heads;
  i64 padded = ceil_div(dim, LANES) * LANES, query_tiles = ceil_div(queries, QUERIES), key_tiles = ceil_div(keys, KEYS);
  float scale = 1 / std::sqrt(double(dim));
};

struct Range {
  i64 begin, end;

  i64 size() const { return end - begin; }
  Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Range operator|(Range other) const { return {std::min(begin, other.begin), std::max(end, other.end)}; }
};

// One tile of queries, and the keys that they see.
struct Window {
  i64 top, rows;
  Range seen, by_some[STRIPS], by_all[STRIPS];
  ints first[VECTORS], last[VECTORS];

  Window(const Problem& p, i64 b, i64 tile)
      : top(tile * QUERIES), rows(std::min(QUERIES, p.queries - top)), seen{p.keys, 0} {
    for (i64 i = 0; i < QUERIES; i++) {
      const i64 query = top + std::min(i, rows - 1), s = i / STRIP;
      const Range own{p.starts ? std::clamp<i64>(*p.starts->at<i64>(b, query), 0, p.keys) : 0,
                      std::clamp<i64>(query + p.offset + 1, 0, p.keys)};
      first[i / LANES][i % LANES] = own.begin, last[i / LANES][i % LANES] = own.end - 1;
      by_some[s] = i % STRIP ? by_some[s] | own : own, by_all[s] = i % STRIP ? by_all[s] & own : own;
      seen = seen | own;
    }
  }

  // Calls body(keys) on what it sees of each tile of keys within `span`.
  template <class Body>
  void for_keys(Range span, Body body) const {
    span = span & seen;
    for (i64 key = span.begin, stop; key < span.end; key = stop) {
      stop = std::min((key / KEYS + 1) * KEYS, span.end);
      body(Range{key, stop});
    }
  }

  void hide(float* scores, i64 strip, Range keys) const {
    if ((keys & by_all[strip]).size() == keys.size()) return;
    const ints *from = first + strip * TILE_VECTORS, *to = last + strip * TILE_VECTORS;
    for (int32_t j = keys.begin; j < keys.end; j++, scores += ROW) {
      UNROLL for (i64 i = 0; i < TILE_VECTORS; i++) {
        vec kept = j >= from[i] ? load(scores + i * LANES) : splat(-INFINITY);
        store(scores + i * LANES, j <= to[i] ? kept : splat(-INFINITY));
      }
    }
  }
};

// One thread's scratch space and steps. A name that ends in `_t` is [channel][query]; the others are [row][channel].
struct Worker {
  const Problem& p;
  const i64 tile = QUERIES * p.padded, tile_t = p.padded * ROW, slots = std::min(KEPT_TILES, p.key_tiles);
  Buffer q{tile}, q_t{tile_t}, grad{tile}, grad_t{tile_t}, sums{tile}, sums_t{tile_t};
  Buffer kept{slots * 2 * KEYS * p.padded}, scores{KEYS * ROW}, grad_scores{KEYS * ROW};
  std::vector<i64> in_slot = std::vector<i64>(slots, -1);

  // The rows that follow are fetched meanwhile, since a head's rows lie too far apart for the processor to guess.
  void read(const Tensor& from, i64 b, i64 h, i64 top, i64 rows, float* to, float factor = 1) {
    with_type(from, [&](auto element) {
      const auto* row = from.at<decltype(element)>(b, h, top);
      for (i64 i = 0, dim = p.dim, padded = p.padded, apart = from.stride[2]; i < rows; i++, row += apart) {
        for (i64 c = 0; c < dim; c += LINE) __builtin_prefetch(row + rows * apart + c, 0, 2);
        copy_row(row, to + i * padded, dim, factor);
      }
    });
  }

  void write(const float* from, const Tensor& to, i64 b, i64 h, i64 top, i64 rows, float factor = 1) {
    with_type(to, [&](auto element) {
      auto* row = to.at<decltype(element)>(b, h, top);
      for (i64 i = 0, dim = p.dim, padded = p.padded, apart = to.stride[2]; i < rows; i++, row += apart)
        copy_row(from + i * padded, row, dim, factor);
    });
  }

  void read_queries(const Tensor& from, i64 b, i64 h, const Window& w, float* to, float* to_t, float factor = 1) {
    read(from, b, h, w.top, w.rows, to, factor);
    std::fill(to + w.rows * p.padded, to + tile, 0.f);
    transpose(to, p.padded, to_t, ROW, QUERIES, p.padded);
  }

  void write_sums(const Tensor& to, i64 b, i64 h, const Window& w, float factor = 1) {
    transpose(sums_t, ROW, sums, p.padded, p.padded, w.rows);
    write(sums, to, b, h, w.top, w.rows, factor);
  }

  // The row of `key`, and the rest of its tile. Each value lies KEYS rows after its key.
  const float* keys_from(i64 b, i64 h, i64 key) {
    const i64 index = key / KEYS, slot = index % slots, name = (b * p.kv_heads + h / p.group) * p.key_tiles + index;
    float* k = kept + slot * 2 * KEYS * p.padded;
    if (std::exchange(in_slot[slot], name) != name) {
      const i64 rows = std::min(KEYS, p.keys - index * KEYS);
      read(p.k, b, h / p.group, index * KEYS, rows, k);
      read(p.v, b, h / p.group, index * KEYS, rows, k + KEYS * p.padded);
    }
    return k + key % KEYS * p.padded;
  }

  // For one strip: to[key][query] = the sum over channels of rows[key] * from_t[.][query].
  NOINLINE void over_channels(const float* rows, const float* from_t, float* to, i64 count) {
    Product{rows, p.padded, 1, from_t, ROW, to, ROW, p.dim, false}.strip<TILE_ROWS, TILE_VECTORS>(count, 0);
  }

  // For one strip: to_t[channel][query] += the sum over keys of rows[.][channel] * weights[.][query].
  NOINLINE void over_keys(const float* rows, const float* weights, float* to_t, i64 count) {
    Product{rows, 1, p.padded, weights, ROW, to_t, ROW, count, true}.strip<TILE_ROWS, TILE_VECTORS>(p.dim, 0);
  }

  // to[key][channel] += the sum over `queries` of weights[key][.] * rows[.][channel].
  NOINLINE void over_queries(const float* weights, const float* rows, float* to, i64 count, Range queries) {
    const float* first = rows + queries.begin * p.padded;
    Product{weights + queries.begin, ROW, 1, first, p.padded, to, p.padded, queries.size(), true}.run(count, p.padded);
  }

  // Turns a strip's scores, which are in units of log 2, into weights, and brings what is summed so far to their scale.
  NOINLINE void softmax(float* weights, i64 count, vec* top, vec* total, float* running) {
    vec highest[TILE_VECTORS], added[TILE_VECTORS] = {};
    UNROLL for (i64 i = 0; i < TILE_VECTORS; i++) highest[i] = top[i];
    for (float* row = weights; row < weights + count * ROW; row += ROW)
      UNROLL for (i64 i = 0; i < TILE_VECTORS; i++) highest[i] = larger(load(row + i * LANES), highest[i]);
    for (float* row = weights; row < weights + count * ROW; row += ROW) {
      UNROLL for (i64 i = 0; i < TILE_VECTORS; i++) {
        vec weight = power_of_two(load(row + i * LANES) - highest[i]);
        store(row + i * LANES, weight);
        added[i] += weight;
      }
    }
    UNROLL for (i64 i = 0; i < TILE_VECTORS; i++) {
      vec shrink = power_of_two(top[i] - highest[i]);
      top[i] = highest[i], total[i] = total[i] * shrink + added[i];
      multiply_lanes(running + i * LANES, shrink);
    }
  }

  INLINE void multiply_lanes(float* column, vec factor) {
    for (i64 c = 0, dim = p.dim; c < dim; c++) store(column + c * ROW, load(column + c * ROW) * factor);
  }

  void forward(i64 b, i64 h, const Window& w) {
    read_queries(p.q, b, h, w, q, q_t, p.scale * LOG2_E);
    std::fill_n(+sums_t, tile_t, 0.f);
    vec top[VECTORS], total[VECTORS] = {};
    std::fill_n(top, VECTORS, splat(-FLT_MAX));  // finite, so that a hidden score minus it is not NaN
    w.for_keys({0, p.keys}, [&](Range keys) {
      const float* first = keys_from(b, h, keys.begin);
      for (i64 s = 0; s < STRIPS; s++) {
        const Range own = keys & w.by_some[s];
        if (own.size() <= 0) continue;
        const float* k = first + (own.begin - keys.begin) * p.padded;
        over_channels(k, q_t + s * STRIP, scores, own.size());
        w.hide(scores, s, own);
        softmax(scores, own.size(), top + s * TILE_VECTORS, total + s * TILE_VECTORS, sums_t + s * STRIP);
        over_keys(k + KEYS * p.padded, scores, sums_t + s * STRIP, own.size());
      }
    });
    // A query that sees no key gets zeros, and a logsumexp of minus infinity.
    for (i64 i = 0; i < VECTORS; i++) multiply_lanes(sums_t + i * LANES, total[i] == 0 ? vec{} : 1 / total[i]);
    write_sums(p.out, b, h, w);
    for (i64 i = 0; i < w.rows; i++)
      *p.lse.at<float>(b, h, w.top + i) = top[i / LANES][i % LANES] * LN_2 + std::log(total[i / LANES][i % LANES]);
  }

  // In place, for one strip: from scores to weights, and from the weights' gradients to those of the scores.
  NOINLINE static void softmax_backward(float* weights, float* grads, i64 count, const vec* lse, const vec* expected) {
    for (i64 at = 0; at < count * ROW; at += ROW) {
      UNROLL for (i64 i = 0; i < TILE_VECTORS; i++) {
        vec weight = power_of_two(load(weights + at + i * LANES) - lse[i]);
        store(weights + at + i * LANES, weight);
        store(grads + at + i * LANES, weight * (load(grads + at + i * LANES) - expected[i]));
      }
    }
  }

  // For the keys in `span`: writes the queries' gradient if `grad_q` is given, and adds to `sum_k` and `sum_v`, which
  // start at its first key, if those are.
  void backward(const Tensor& grad_out, i64 b, i64 h, const Window& w, Range span, const Tensor* grad_q, float* sum_k,
                float* sum_v) {
    if (!grad_q && (w.seen & span).size() <= 0) return;
    read_queries(p.q, b, h, w, q, q_t, p.scale * LOG2_E);
    read_queries(grad_out, b, h, w, grad, grad_t);
    read_queries(p.out, b, h, w, sums, sums_t);
    vec lse[VECTORS], expected[VECTORS] = {};
    for (i64 c = 0; c < tile_t; c += ROW)
      UNROLL for (i64 i = 0; i < VECTORS; i++)
        expected[i] += load(grad_t + c + i * LANES) * load(sums_t + c + i * LANES);
    for (i64 i = 0; i < QUERIES; i++) {
      const float value = i < w.rows ? *p.lse.at<float>(b, h, w.top + i) : 0;
      lse[i / LANES][i % LANES] = value == -INFINITY ? 0 : value * LOG2_E;
    }
    std::fill_n(+sums_t, tile_t, 0.f);
    w.for_keys(span, [&](Range keys) {
      const float* first = keys_from(b, h, keys.begin);
      Range queries{QUERIES, 0};
      for (i64 s = 0; s < STRIPS; s++) {
        const Range own = keys & w.by_some[s];
        if (own.size() < keys.size()) {  // the sums over queries read every key of a strip
          for (i64 at = s * STRIP; at < keys.size() * ROW; at += ROW)
            std::fill_n(scores + at, STRIP, 0.f), std::fill_n(grad_scores + at, STRIP, 0.f);
        }
        if (own.size() <= 0) continue;
        queries = queries | Range{s * STRIP, (s + 1) * STRIP};
        const i64 skipped = own.begin - keys.begin;
        const float* k = first + skipped * p.padded;
        float *weights = scores + skipped * ROW + s * STRIP, *grads = grad_scores + skipped * ROW + s * STRIP;
        over_channels(k, q_t + s * STRIP, weights, own.size());
        over_channels(k + KEYS * p.padded, grad_t + s * STRIP, grads, own.size());
        w.hide(weights, s, own);
        softmax_backward(weights, grads, own.size(), lse + s * TILE_VECTORS, expected + s * TILE_VECTORS);
        if (grad_q) over_keys(k, grads, sums_t + s * STRIP, own.size());
      }
      queries = queries & Range{0, w.rows};
      if (!sum_k || queries.size() <= 0) return;
      const i64 at = (keys.begin - span.begin) * p.padded;
      over_queries(grad_scores, q, sum_k + at, keys.size(), queries);
      over_queries(scores, grad, sum_v + at, keys.size(), queries);
    });
    if (grad_q) write_sums(*grad_q, b, h, w, p.scale);
  }

  // The gradients of the keys and values in `span` of one head, summed over its group.
  void backward_keys(const Tensor& grad_out, i64 b, i64 kv_head, Range span, const Tensor* grad_q, const Tensor& grad_k,
                     const Tensor& grad_v) {
    Buffer sum_k(span.size() * p.padded), sum_v(span.size() * p.padded);
    for (i64 h = kv_head * p.group; h < (kv_head + 1) * p.group; h++)
      for (i64 t = 0; t < p.query_tiles; t++) backward(grad_out, b, h, Window(p, b, t), span, grad_q, sum_k, sum_v);
    write(sum_k, grad_k, b, kv_head, span.begin, span.size(), LN_2);  // `q` held log2(e)
    write(sum_v, grad_v, b, kv_head, span.begin, span.size());
  }
};

// Calls body(worker, task) on each task.
template <class Body>
void in_parallel(const Problem& p, i64 tasks, i64 threads, Body body) {
#pragma omp parallel num_threads(threads)
  {
    Worker worker{p};
    const i64 run = std::max<i64>(1, tasks / (16 * threads));  // neighbours share keys, and lines of the cache
#pragma omp for schedule(dynamic, run)
    for (i64 task = 0; task < tasks; task++) body(worker, task);
  }
}

// Calls body(worker, batch index, head, window) on each tile of queries.
template <class Body>
void for_query_tiles(const Problem& p, i64 threads, Body body) {
  in_parallel(p, p.batch * p.heads * p.query_tiles, threads, [&](Worker& worker, i64 task) {
    const i64 head = task / p.query_tiles, b = head / p.heads;
    body(worker, b, head % p.heads, Window(p, b, task % p.query_tiles));
  });
}

}  // namespace

extern "C" void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor* starts, i64 offset,
                          const Tensor& out, const Tensor& lse, i64 threads) {
  const Problem p{q, k, v, out, lse, starts, offset};
  for_query_tiles(p, threads, [](Worker& worker, i64 b, i64 h, const Window& w) { worker.forward(b, h, w); });
}

extern "C" void attention_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                                   const Tensor& out, const Tensor& lse, const Tensor* starts, i64 offset,
                                   const Tensor& grad_q, const Tensor& grad_k, const Tensor& grad_v, i64 threads) {
  const Problem p{q, k, v, out, lse, starts, offset};
  // With too few heads for the threads, two passes are faster though each computes the scores. The bits are the same.
  const i64 heads = p.batch * p.kv_heads;
  const bool two_passes = 3 * heads < 2 * threads;
  const i64 span = two_passes ? 4 * KEYS : p.keys, spans = ceil_div(p.keys, span);
  in_parallel(p, heads * spans, threads, [&](Worker& worker, i64 task) {
    const i64 head = task / spans, from = task % spans * span;
    worker.backward_keys(grad, head / p.kv_heads, head % p.kv_heads, {from, std::min(from + span, p.keys)},
                         two_passes ? nullptr : &grad_q, grad_k, grad_v);
  });
  if (!two_passes) return;
  for_query_tiles(p, threads, [&](Worker& worker, i64 b, i64 h, const Window& w) {
    worker.backward(grad, b, h, w, {0, p.keys}, &grad_q, nullptr, nullptr);
  });
}
