// Float32 matmuls that read transposed operands in place, and can add to their results. A call takes several, so that
// threads wait for each other only once.
#include "matmul.h"

#include <atomic>
#include <memory>

namespace {

// Of a task. Work is counted in multiplications.
constexpr i64 MOST_ROWS = 1024, LEAST_ROWS = 96, LEAST_WORK = 1 << 25, WORTH_THREADS = 1 << 18;

i64 work(const Task& task) { return (task.bottom - task.top) * task.width * task.depth(); }

// Of about equal widths, since a narrow last one would read the whole left operand for little work.
void cut_into_strips(Task task, i64 count, std::vector<Task>& strips) {
  const i64 columns = task.width, panels = ceil_div(columns, TILE_COLUMNS);
  for (i64 i = 0; i < count && task.top < task.bottom; i++) {
    task.column = panels * i / count * TILE_COLUMNS;
    task.width = std::min(columns, panels * (i + 1) / count * TILE_COLUMNS) - task.column;
    strips.push_back(task);
  }
}

// Free threads take the tasks in turn.
void run_tasks(const std::vector<Task>& tasks, i64 threads) {
  std::vector<const Task*> starts;
  i64 total = 0;
  for (const Task& task : tasks) {
    total += work(task);
    if (!task.follows) starts.push_back(&task);
  }
  std::atomic<size_t> taken{0};
  const auto take = [&](const Task* last) -> const Task* {
    if (last && last != &tasks.back() && last[1].follows) return last + 1;
    const size_t index = taken++;
    return index < starts.size() ? starts[index] : nullptr;
  };
#pragma omp parallel num_threads(threads) if (total > WORTH_THREADS)
  {
    static thread_local const auto worker = std::make_unique<Worker>();  // by value, each use would look it up again
    worker->run(take);
  }
}

// Each task packs its own blocks, so tasks start tall. They shrink towards the end, so that threads finish together.
void compute(const std::vector<Task>& results, i64 threads) {
  std::vector<Task> strips, tasks;
  for (const Task& result : results) cut_into_strips(result, ceil_div(result.width, WIDTH), strips);
  std::stable_sort(strips.begin(), strips.end(), [](const Task& a, const Task& b) { return a.depth() > b.depth(); });
  i64 remaining = 0;
  for (const Task& strip : strips) remaining += work(strip);
  const i64 sharing = remaining > WORTH_THREADS ? threads : 1, even = remaining / sharing;
  for (Task task : strips) {
    const i64 end = task.bottom, per_row = task.width * task.depth();
    const i64 worthwhile = std::clamp(LEAST_WORK / per_row, LEAST_ROWS, MOST_ROWS);
    const i64 least = std::clamp<i64>(even / per_row, 4 * TILE_ROWS, worthwhile);  // less if threads would be idle
    for (; task.top < end; task.top = task.bottom) {
      const i64 parts = ceil_div(end - task.top, std::clamp(remaining / sharing / per_row, least, MOST_ROWS));
      task.bottom = std::min(end, task.top + ceil_div(ceil_div(end - task.top, parts), TILE_ROWS) * TILE_ROWS);
      remaining -= work(task);
      tasks.push_back(task);
    }
  }
  run_tasks(tasks, threads);
}

// The rows from `top` to `bottom` of x, or those that `picks` names there.
Matrix rows_of(const Tensor& x, const Tensor* picks, i64 top, i64 bottom) {
  const i64 apart = x.size[1] == 1 ? 1 : x.stride[1];  // a single column may claim any stride
  if (picks) return {x.at<float>(), bottom - top, x.size[1], x.stride[0], apart, picks->at<i64>(top)};
  return {x.at<float>(top), bottom - top, x.size[1], x.stride[0], apart};
}

Matrix whole(const Tensor& x) { return rows_of(x, nullptr, 0, x.size[0]); }

Task all_of(const Tensor& c, const Term* terms, i64 count, bool add) {
  return {terms, count, c.at<float>(), c.stride[0], add, 0, c.size[0], 0, c.size[1]};
}

// For each group in turn, its `count` terms.
std::vector<Term> grouped_terms(const Tensor* a, const Tensor* picks, i64 rows, const Tensor* b, i64 count) {
  std::vector<Term> terms;
  for (i64 g = 0; g < b->size[0]; g++) {
    for (i64 i = 0; i < count; i++) {
      const Matrix right{b[i].at<float>(g), b[i].size[1], b[i].size[2], b[i].stride[1], b[i].stride[2]};
      terms.push_back({rows_of(a[i], picks, 0, rows), right, false});
    }
  }
  return terms;
}

}  // namespace

// Each of the `count` tensors in `c` becomes, or gains, the product of those in `a` and `b`. Neighbours in `c` that
// are the same tensor get the sum of their products. No size is zero.
extern "C" void matmuls(const Tensor* a, const Tensor* b, const Tensor* c, i64 count, i64 add, i64 threads) {
  std::vector<Term> terms(count);
  std::vector<Task> results;
  for (i64 i = 0; i < count; i++) {
    terms[i] = {whole(a[i]), whole(b[i]), a[i].stride[1] != 1};
    if (i && c[i].data == c[i - 1].data)
      results.back().count++;
    else
      results.push_back(all_of(c[i], &terms[i], 1, add));
  }
  compute(results, threads);
}

// Group g has the rows from bounds[g] to bounds[g + 1]. Those of c become the sum, over the `count` pairs, of those of
// a times b[g].
extern "C" void grouped_matmul(const Tensor* a, const Tensor* picks, const Tensor* b, i64 count, const Tensor& bounds,
                               const Tensor& c, i64 threads) {
  const std::vector<Term> terms = grouped_terms(a, picks, c.size[0], b, count);
  std::vector<Task> results;
  for (i64 g = 0; g < b->size[0]; g++) {
    Task& result = results.emplace_back(all_of(c, &terms[g * count], count, false));
    result.top = *bounds.at<i64>(g), result.bottom = *bounds.at<i64>(g + 1);
  }
  compute(results, threads);
}

// The same, but row i is added to row places[i] of c. Within a group, the places ascend. Each rectangle of c belongs
// to one thread, which goes through the groups in order, so that the sums need no atomics and repeat bit for bit.
extern "C" void combined_matmul(const Tensor* a, const Tensor* b, i64 count, const Tensor& bounds, const Tensor& places,
                                const Tensor& c, i64 threads) {
  const std::vector<Term> terms = grouped_terms(a, nullptr, places.size[0], b, count);
  const i64 *place = places.at<i64>(), panels = ceil_div(c.size[1], TILE_COLUMNS);
  // All the matrices are packed again for each range of rows, so short groups are cut into narrower strips instead.
  const i64 tall = std::max<i64>(1, places.size[0] / b->size[0] / (2 * LEAST_ROWS));
  const i64 across = std::clamp(ceil_div(threads, tall), ceil_div(c.size[1], WIDTH), panels);
  i64 down = 1;
  while (across * down < 4 * threads && across * down % threads) down++;
  std::vector<Task> strips, tasks;
  cut_into_strips(all_of(c, nullptr, count, true), across, strips);
  for (Task task : strips) {
    for (i64 part = 0; part < down; part++) {
      task.places = place, task.follows = false;
      for (i64 g = 0; g < b->size[0]; g++) {
        const i64 *begin = place + *bounds.at<i64>(g), *end = place + *bounds.at<i64>(g + 1);
        task.terms = &terms[g * count];
        task.top = std::lower_bound(begin, end, c.size[0] * part / down) - place;
        task.bottom = std::lower_bound(begin, end, c.size[0] * (part + 1) / down) - place;
        if (task.top < task.bottom) tasks.push_back(task), task.follows = true;
      }
    }
  }
  run_tasks(tasks, threads);
}

// c[g] = a.T @ b over the rows of group g, and zero for a group with none.
extern "C" void grouped_outer(const Tensor& a, const Tensor* a_picks, const Tensor& b, const Tensor* b_picks,
                              const Tensor& bounds, const Tensor& c, i64 threads) {
  std::vector<Term> terms(c.size[0]);
  std::vector<Task> results;
  for (i64 g = 0; g < c.size[0]; g++) {
    const i64 top = *bounds.at<i64>(g), bottom = *bounds.at<i64>(g + 1);
    terms[g] = {rows_of(a, a_picks, top, bottom).transposed(), rows_of(b, b_picks, top, bottom), true};
    if (top == bottom)
      std::memset(c.at<float>(g), 0, c.stride[0] * sizeof(float));
    else
      results.push_back({&terms[g], 1, c.at<float>(g), c.stride[1], false, 0, c.size[1], 0, c.size[2]});
  }
  compute(results, threads);
}
