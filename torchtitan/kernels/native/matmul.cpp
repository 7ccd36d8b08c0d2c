// A float32 matmul that reads transposed operands in place, and can add to its result.
#include <array>
#include <vector>

#include "simd.h"

namespace {

// A block of the right operand, DEPTH by WIDTH, stays in the second-level cache while the left one streams past.
constexpr i64 DEPTH = 256, WIDTH = 256, BAND = 16 * TILE_ROWS;
// Packing writes to all panels in turn. A power of two apart, they would share one set of the first-level cache.
constexpr i64 PITCH = DEPTH + 3;

// An operand. With `picks`, its n-th row in memory stands for the row picks[n], so nobody has to gather them first.
struct Matrix {
  const float* data;
  i64 rows, columns, row_stride, column_stride;
  const i64* picks = nullptr;

  // Of rows that are adjacent floats. An index past the end, as for prefetching, gives the last.
  const float* row(i64 i) const { return data + (picks ? picks[std::min(i, rows - 1)] : i) * row_stride; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride, picks}; }
};

struct Worker {
  Buffer right{PITCH * WIDTH}, band{PITCH * BAND}, edge{TILE_ROWS * TILE_COLUMNS};

  // As panels of [depth][TILE_COLUMNS].
  void pack_right(const Matrix& b, i64 k0, i64 depth, i64 column, i64 width) {
    if (b.column_stride == 1) {
      for (i64 k = 0; k < depth; k++) {
        const float *from = b.row(k0 + k) + column, *later = b.row(k0 + k + 4) + column;
        for (i64 j = 0; j < width; j += LINE) __builtin_prefetch(later + j);
        for (i64 j = 0; j < width; j += TILE_COLUMNS)
          copy_row(from + j, right + j * PITCH + k * TILE_COLUMNS, std::min<i64>(TILE_COLUMNS, width - j));
      }
      return;
    }
    for (i64 j = 0; j < width; j += 4) {
      const float* from = b.data + k0 + (column + j) * b.column_stride;
      for (i64 next = 4; next < 8; next++)
        for (i64 k = 0; k < depth; k += LINE) __builtin_prefetch(from + next * b.column_stride + k);
      float* to = right + j / TILE_COLUMNS * TILE_COLUMNS * PITCH + j % TILE_COLUMNS;
      transpose(from, b.column_stride, to, TILE_COLUMNS, std::min<i64>(4, width - j), depth);
    }
  }

  // Of a transposed left operand, as panels of [depth][TILE_ROWS].
  void pack_band(const Matrix& a, i64 row, i64 rows, i64 k0, i64 depth) {
    const Matrix stored = a.transposed();
    for (i64 k = 0; k < depth; k++) {
      const float *from = stored.row(k0 + k) + row, *later = stored.row(k0 + k + 8) + row;
      for (i64 i = 0; i <= rows; i += LINE) __builtin_prefetch(later + i);
      i64 i = 0;
      for (; i + TILE_ROWS <= rows; i += TILE_ROWS)
        std::memcpy(band + i * PITCH + k * TILE_ROWS, from + i, TILE_ROWS * sizeof(float));
      if (i < rows) std::memcpy(band + i * PITCH + k * TILE_ROWS, from + i, (rows - i) * sizeof(float));
    }
  }

  // Up to TILE_ROWS rows of the result, across the packed block.
  void sweep(Product product, i64 rows, i64 width, const float* const* next_rows) {
    for (i64 j = 0; j < width; j += TILE_COLUMNS, product.b += PITCH * TILE_COLUMNS, product.c += TILE_COLUMNS) {
      for (i64 i = 0; i < rows; i++) {
        for (i64 l = 0; l < TILE_COLUMNS; l += LINE) __builtin_prefetch(product.c + i * product.c_row + l, 1);
        if (next_rows)  // a share of them on each tile
          for (i64 l = j; l < j + TILE_COLUMNS; l += LINE) __builtin_prefetch(next_rows[i] + l, 0, 2);
      }
      if (j + TILE_COLUMNS <= width) {
        product.run(rows, TILE_COLUMNS);
        continue;
      }
      Product padded = product;
      padded.c = edge, padded.c_row = TILE_COLUMNS;
      for (i64 i = 0; i < rows && product.add; i++)
        copy_row(product.c + i * product.c_row, edge + i * TILE_COLUMNS, width - j);
      padded.run(rows, ceil_div(width - j, LANES) * LANES);
      for (i64 i = 0; i < rows; i++) copy_row(edge + i * TILE_COLUMNS, product.c + i * product.c_row, width - j);
    }
  }

  // Inlined, it would look up its thread's worker again at every use.
  NOINLINE void multiply(const Matrix& a, bool transposed, const Matrix& b, const Tensor& c, bool add, i64 top,
                         i64 bottom, i64 column) {
    const i64 width = std::min(WIDTH, c.size[1] - column);
    for (i64 k0 = 0; k0 < a.columns; k0 += DEPTH) {
      const i64 depth = std::min(DEPTH, a.columns - k0);
      pack_right(b, k0, depth, column, width);
      for (i64 row = top; row < bottom; row += TILE_ROWS) {
        const i64 rows = std::min<i64>(TILE_ROWS, bottom - row), within = (row - top) % BAND;
        Product product{band + within * PITCH, 1, TILE_ROWS, right, TILE_COLUMNS,
                        c.at<float>(row, column), c.stride[0], depth, add || k0 > 0};
        const float* next_rows[TILE_ROWS];
        if (transposed) {
          if (within == 0) pack_band(a, row, std::min(BAND, bottom - row), k0, depth);
        } else {
          for (i64 i = 0; i < TILE_ROWS; i++) next_rows[i] = a.row(row + TILE_ROWS + i) + k0;
          for (i64 i = 0; i < rows && a.picks; i++) copy_row(a.row(row + i) + k0, band + i * DEPTH, depth);
          product.a = a.picks ? band : a.row(row) + k0, product.a_row = a.picks ? DEPTH : a.row_stride;
          product.a_step = 1;
        }
        sweep(product, rows, width, transposed ? nullptr : next_rows);
      }
    }
  }
};

// The rows from `top` to `bottom` of x, or those that `picks` names there.
Matrix rows_of(const Tensor& x, const Tensor* picks, i64 top, i64 bottom) {
  const i64 apart = x.size[1] == 1 ? 1 : x.stride[1];  // a single column may claim any stride
  if (picks) return {x.at<float>(), bottom - top, x.size[1], x.stride[0], apart, picks->at<i64>(top)};
  return {x.at<float>(top), bottom - top, x.size[1], x.stride[0], apart};
}

}  // namespace

// c = a @ b, or c += a @ b. No size is zero.
extern "C" void matmul(const Tensor& a, const Tensor& b, const Tensor& c, i64 add, i64 threads) {
  // Each task packs its own blocks, so there are only as many bands of rows as keep all threads equally busy.
  const i64 rows = c.size[0], across = ceil_div(c.size[1], WIDTH);
  i64 down = ceil_div(rows, 1024);
  while (across * down < 8 * threads && across * down % threads && rows / down > 4 * TILE_ROWS) down++;
  const i64 height = ceil_div(ceil_div(rows, down), TILE_ROWS) * TILE_ROWS, tasks = across * ceil_div(rows, height);
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (rows * c.size[1] * a.size[1] > 1 << 18)
  for (i64 task = 0; task < tasks; task++) {
    static thread_local Worker worker;
    const i64 top = task / across * height;
    worker.multiply(rows_of(a, nullptr, 0, rows), a.stride[1] != 1, rows_of(b, nullptr, 0, b.size[0]), c, add, top,
                    std::min(rows, top + height), task % across * WIDTH);
  }
}

namespace {

// Calls body(worker, group, top, bottom, column) on each band of each group's result, from whichever thread is free.
template <class Height, class Body>
void for_tasks(i64 groups, i64 columns, i64 threads, Height height, Body body) {
  std::vector<std::array<i64, 4>> tasks;
  for (i64 group = 0; group < groups; group++) {
    const i64 rows = height(group);
    if (rows == 0) continue;
    const i64 band = ceil_div(ceil_div(rows, ceil_div(rows, 1024)), TILE_ROWS) * TILE_ROWS;
    for (i64 top = 0; top < rows; top += band)
      for (i64 column = 0; column < columns; column += WIDTH)
        tasks.push_back({group, top, std::min(rows, top + band), column});
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (size_t index = 0; index < tasks.size(); index++) {
    static thread_local Worker worker;
    const auto [group, top, bottom, column] = tasks[index];
    body(worker, group, top, bottom, column);
  }
}

}  // namespace

// Group g has the rows from bounds[g] to bounds[g + 1]. Those of c become, or gain, those of a times b[g].
extern "C" void grouped_matmul(const Tensor& a, const Tensor* picks, const Tensor& b, const Tensor& bounds,
                               const Tensor& c, i64 add, i64 threads) {
  const i64* first = bounds.at<i64>();
  const Matrix left = rows_of(a, picks, 0, c.size[0]);
  auto height = [&](i64 g) { return first[g + 1] - first[g]; };
  for_tasks(b.size[0], c.size[1], threads, height, [&](Worker& worker, i64 g, i64 top, i64 bottom, i64 column) {
    const Matrix right{b.at<float>(g), b.size[1], b.size[2], b.stride[1], b.stride[2]};
    worker.multiply(left, false, right, c, add, first[g] + top, first[g] + bottom, column);
  });
}

// c[g] = a.T @ b over the rows of group g, and zero for a group with none.
extern "C" void grouped_outer(const Tensor& a, const Tensor* a_picks, const Tensor& b, const Tensor* b_picks,
                              const Tensor& bounds, const Tensor& c, i64 threads) {
  const i64* first = bounds.at<i64>();
  for (i64 g = 0; g < c.size[0]; g++)
    if (first[g] == first[g + 1]) std::memset(c.at<float>(g), 0, c.stride[0] * sizeof(float));
  auto height = [&](i64 g) { return first[g] < first[g + 1] ? c.size[1] : 0; };
  for_tasks(c.size[0], c.size[2], threads, height, [&](Worker& worker, i64 g, i64 top, i64 bottom, i64 column) {
    const Matrix left = rows_of(a, a_picks, first[g], first[g + 1]);
    const Matrix right = rows_of(b, b_picks, first[g], first[g + 1]);
    const Tensor result{c.at<float>(g), 0, {c.size[1], c.size[2]}, {c.stride[1], 1}};
    worker.multiply(left.transposed(), true, right, result, false, top, bottom, column);
  });
}
