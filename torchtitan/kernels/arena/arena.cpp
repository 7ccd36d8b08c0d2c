// PyTorch's CPU allocator, replaced for large tensors by one range of addresses that is handed out by best fit.
// In glibc's heap, small allocations settle between the tensors and keep their gaps from joining.

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <set>

namespace {

constexpr size_t kLarge = 64 << 10;
// It holds the block's size, and keeps tensors of one size from sharing their cache sets.
constexpr size_t kHeader = 64;
constexpr size_t kGrowth = 2 << 20;

class Arena final : public c10::Allocator {
 public:
  Arena(char* start, size_t capacity) : start_(start), end_(start), limit_(start + capacity) {}

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes >= kLarge && bytes < size_t(limit_ - start_) ? take(bytes) : nullptr;
    // PyTorch's own allocator also reports a lack of memory in the words that callers know.
    if (!data) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  static inline Arena* instance = nullptr;
  std::mutex mutex;

 private:
  static void release(void* data) {
    char* block = static_cast<char*>(data);
    if (block < instance->start_ || block >= instance->limit_) return c10::GetDefaultCPUAllocator()->raw_deallocate(data);
    c10::profiledCPUMemoryReporter().Delete(data);
    block -= kHeader;
    std::lock_guard<std::mutex> guard(instance->mutex);
    instance->add_gap(block, *reinterpret_cast<size_t*>(block));
  }

  void* take(size_t bytes) {
    const size_t size = (bytes + 2 * kHeader - 1) / kHeader * kHeader;
    std::lock_guard<std::mutex> guard(mutex);
    if ((by_size_.empty() || by_size_.rbegin()->first < size) && !grow(size)) return nullptr;
    auto [room, block] = *by_size_.lower_bound({size, nullptr});
    remove_gap(block, room);
    if (room > size) add_gap(block + size, room - size);
    *reinterpret_cast<size_t*>(block) = size;
    return block + kHeader;
  }

  // Makes the gap at the end at least `size` long.
  bool grow(size_t size) {
    auto last = by_address_.rbegin();
    if (last != by_address_.rend() && last->first + last->second == end_) size -= last->second;
    size = (size + kGrowth - 1) / kGrowth * kGrowth;
    if (size > size_t(limit_ - end_) || mprotect(end_, size, PROT_READ | PROT_WRITE)) return false;
    add_gap(end_, size);
    end_ += size;
    return true;
  }

  void add_gap(char* gap, size_t size) {
    if (auto after = by_address_.find(gap + size); after != by_address_.end()) {
      size += after->second;
      remove_gap(after->first, after->second);
    }
    if (auto before = by_address_.lower_bound(gap); before != by_address_.begin()) {
      auto [start, length] = *--before;
      if (start + length == gap) {
        remove_gap(start, length);
        gap = start;
        size += length;
      }
    }
    by_address_.emplace(gap, size);
    by_size_.emplace(size, gap);
  }

  void remove_gap(char* gap, size_t size) {
    by_address_.erase(gap);
    by_size_.erase({size, gap});
  }

  char *const start_, *end_, *const limit_;
  std::map<char*, size_t> by_address_;
  std::set<std::pair<size_t, char*>> by_size_;
};

}  // namespace

// Reserves `capacity` bytes of addresses, which cost nothing until they are used. Call it once.
extern "C" bool install(size_t capacity) {
  void* start = mmap(nullptr, capacity + kGrowth, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return false;
  // Huge pages, where the system grants them, spare the matmuls most of their address translations.
  char* aligned = static_cast<char*>(start) + -reinterpret_cast<size_t>(start) % kGrowth;
  madvise(aligned, capacity, MADV_HUGEPAGE);
  Arena::instance = new Arena(aligned, capacity);  // never freed: tensors outlive main()
  auto unlock = [] { Arena::instance->mutex.unlock(); };
  pthread_atfork([] { Arena::instance->mutex.lock(); }, unlock, unlock);
  c10::SetCPUAllocator(Arena::instance, /*priority=*/1);
  return true;
}
