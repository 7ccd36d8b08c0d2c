// One thread's part of a float32 matmul.
#pragma once

#include "simd.h"

namespace {

// A block of the right operand, DEPTH by WIDTH, stays in the second-level cache while the left one streams past.
constexpr i64 DEPTH = 256, WIDTH = 256, BAND = 16 * TILE_ROWS;
// A power of two apart, the panels of a block or the rows of a band would share a few sets of the first-level cache.
constexpr i64 PITCH = DEPTH + 3, BAND_PITCH = BAND + LINE;

// An operand. With `picks`, its n-th row in memory stands for the row picks[n], so nobody has to gather them first.
struct Matrix {
  const float* data;
  i64 rows, columns, row_stride, column_stride;
  const i64* picks = nullptr;

  // Of rows that are adjacent floats.
  const float* row(i64 i) const { return data + (picks ? picks[i] : i) * row_stride; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride, picks}; }
};

struct Term {
  Matrix a, b;
  bool transposed;  // whether a's columns are adjacent floats, and not its rows
};

// A rectangle of c, which becomes or gains the sum of the terms' products.
struct Task {
  const Term* terms;
  i64 count;
  float* c;
  i64 c_row;
  bool add;
  i64 top, bottom, column, width;
  const i64* places = nullptr;  // with these, row i of the products is added to row places[i] of c
  bool follows = false;         // whether it adds to the same rows as the task before it, and so needs the same thread

  float* row(i64 i) const { return c + (places ? places[i] : i) * c_row + column; }

  i64 depth() const {
    i64 total = 0;
    for (i64 i = 0; i < count; i++) total += terms[i].a.columns;
    return total;
  }
};

// DEPTH steps of one term of a task, or the rest of them.
struct Block {
  const Task* task;
  i64 term = 0, k0 = 0;

  const Term& operands() const { return task->terms[term]; }
  i64 depth() const { return std::min(DEPTH, operands().a.columns - k0); }

  // A transposed left operand is packed a band at a time. Any other is read in place, a tile's rows at a time.
  i64 height(i64 top) const { return std::min<i64>(operands().transposed ? BAND : TILE_ROWS, task->bottom - top); }
};

// A rectangle of an operand that is needed next. A few of its rows are fetched before each tile, so that packing does
// not wait for memory.
class Ahead {
  Matrix stored{};
  i64 row = 0, end = 0, column = 0, length = 0, pace = 0;

 public:
  void aim(const Matrix& x, bool transposed, i64 top, i64 rows, i64 left, i64 columns, i64 tiles) {
    if (transposed) std::swap(top, left), std::swap(rows, columns);
    stored = transposed ? x.transposed() : x;
    row = top, end = top + rows, column = left, length = columns, pace = ceil_div(rows, tiles);
  }

  INLINE void fetch() {
    for (const i64 stop = std::min(end, row + pace); row < stop; row++) {
      const float* from = stored.row(row) + column;
      for (i64 i = 0; i < length; i += LINE) __builtin_prefetch(from + i);
      __builtin_prefetch(from + length - 1);
    }
  }
};

class Worker {
  Buffer right{PITCH * WIDTH}, band{DEPTH * BAND_PITCH}, edge{TILE_ROWS * TILE_COLUMNS};
  Ahead next_left, next_right;

  // As panels of [depth][TILE_COLUMNS].
  NOINLINE void pack_right(const Matrix& b, i64 k0, i64 depth, i64 column, i64 width) {
    float* const panels = right;
    if (b.column_stride == 1) {
      for (i64 k = 0; k < depth; k++) {
        const float* from = b.row(k0 + k) + column;
        for_lanes(width, LANES_AT(j, n) {
          const i64 within = j % TILE_COLUMNS;
          store(panels + (j - within) * PITCH + k * TILE_COLUMNS + within, load(from + j, n));
        });
      }
      return;
    }
    for (i64 j = 0; j < width; j += TILE_COLUMNS)
      transpose(b.data + k0 + (column + j) * b.column_stride, b.column_stride, panels + j * PITCH, TILE_COLUMNS,
                std::min<i64>(TILE_COLUMNS, width - j), depth);
  }

  // The rows of the left operand from `top`, as a product without its result.
  NOINLINE Product left(const Block& block, i64 top, i64 rows) {
    const auto& [a, _, transposed] = block.operands();
    const i64 k0 = block.k0, depth = block.depth();
    Product product{band, DEPTH, 1, right, TILE_COLUMNS, nullptr, 0, depth, false};
    if (transposed) {
      const Matrix stored = a.transposed();
      for (i64 k = 0; k < depth; k++) copy_row(stored.row(k0 + k) + top, band + k * BAND_PITCH, rows);
      product.a_row = 1, product.a_step = BAND_PITCH;
    } else if (a.picks) {
      for (i64 i = 0; i < rows; i++) copy_row(a.row(top + i) + k0, band + i * DEPTH, depth);
    } else {
      product.a = a.row(top) + k0, product.a_row = a.row_stride;
    }
    return product;
  }

  // Up to TILE_ROWS rows of the result, across the packed block.
  NOINLINE void sweep(Product product, const Task& task, i64 top, i64 rows, bool add) {
    float* to[TILE_ROWS];
    for (i64 i = 0; i < rows; i++) to[i] = task.row(top + i);
    for (i64 j = 0; j < task.width; j += TILE_COLUMNS, product.b += PITCH * TILE_COLUMNS) {
      const i64 width = std::min<i64>(TILE_COLUMNS, task.width - j);
      for (i64 i = 0; i < rows; i++)
        for (i64 l = 0; l < TILE_COLUMNS; l += LINE) __builtin_prefetch(to[i] + j + l, 1);
      next_left.fetch(), next_right.fetch();
      const bool in_place = width % LANES == 0 && !task.places;
      product.c = in_place ? to[0] + j : edge, product.c_row = in_place ? task.c_row : TILE_COLUMNS;
      product.add = add && in_place;
      product.run(rows, ceil_div(width, LANES) * LANES);
      for (i64 i = 0; i < rows && !in_place; i++) {
        for_lanes(width, LANES_AT(l, n) {
          const vec sum = load(edge + i * TILE_COLUMNS + l, n);
          store(to[i] + j + l, add ? sum + load(to[i] + j + l, n) : sum, n);
        });
      }
    }
  }

  // Returns the block that follows, which it asks for a little before its end.
  template <class Following>
  Block multiply(const Block& block, Following following) {
    const Task& task = *block.task;
    const auto tiles = [&](i64 rows) { return ceil_div(rows, TILE_ROWS) * ceil_div(task.width, TILE_COLUMNS); };
    pack_right(block.operands().b, block.k0, block.depth(), task.column, task.width);
    Block next = block;
    for (i64 top = task.top, bottom, asked = false; top < task.bottom; top = bottom) {
      bottom = top + block.height(top);
      if (task.bottom - top < 2 * BAND && !std::exchange(asked, true) && (next = following()).task) {
        const Matrix& b = next.operands().b;
        next_right.aim(b, b.column_stride != 1, next.k0, next.depth(), next.task->column, next.task->width,
                       tiles(task.bottom - top));
      }
      if (const Block& then = bottom < task.bottom ? block : next; then.task) {
        const i64 row = bottom < task.bottom ? bottom : then.task->top;
        next_left.aim(then.operands().a, then.operands().transposed, row, then.height(row), then.k0, then.depth(),
                      tiles(bottom - top));
      }
      Product product = left(block, top, bottom - top);
      for (i64 row = top; row < bottom; row += TILE_ROWS, product.a += TILE_ROWS * product.a_row)
        sweep(product, task, row, std::min<i64>(TILE_ROWS, bottom - row), task.add || block.term || block.k0);
    }
    return next;
  }

 public:
  // `take` gives the task after the one that it is passed, or the first after null, and null when there are no more.
  template <class Take>
  void run(Take take) {
    next_left = next_right = {};
    for (Block block{take(nullptr)}; block.task;) {
      block = multiply(block, [&]() -> Block {
        const auto [task, term, k0] = block;
        if (k0 + DEPTH < block.operands().a.columns) return {task, term, k0 + DEPTH};
        return term + 1 < task->count ? Block{task, term + 1} : Block{take(task)};
      });
    }
  }
};

}  // namespace
