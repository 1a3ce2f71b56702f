// Replaces every form of operator new and delete, since a sanitizer's own forms do not call one another.
#include "allocations.hpp"

#include <execinfo.h>
#include <link.h>
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iterator>
#include <span>
#include <string_view>
#include <utility>

namespace {

std::atomic<std::ptrdiff_t> bytes{0};  // Relaxed, so that it hides no race from ThreadSanitizer.
thread_local test::memory_limit* limit = nullptr;

constexpr std::align_val_t usual{__STDCPP_DEFAULT_NEW_ALIGNMENT__};

/// Whether a frame of the CUDA runtime is on the stack. It is a C library, which no exception may pass through.
bool inside_cuda_runtime() noexcept {
  const auto on_stack = [](dl_phdr_info* library, std::size_t, void*) {
    if (std::string_view{library->dlpi_name}.find("libcudart") == std::string_view::npos) return 0;
    void* frames[32];
    const int depth = backtrace(frames, static_cast<int>(std::size(frames)));
    for (int frame = 0; frame < depth; ++frame) {
      const ElfW(Addr) offset = reinterpret_cast<ElfW(Addr)>(frames[frame]) - library->dlpi_addr;
      for (const ElfW(Phdr) & part : std::span{library->dlpi_phdr, library->dlpi_phnum})
        if (part.p_type == PT_LOAD && offset - part.p_vaddr < part.p_memsz) return 1;
    }
    return 0;
  };
  return dl_iterate_phdr(on_stack, nullptr) != 0;
}

void* allocate_or_null(std::size_t size, std::align_val_t alignment) noexcept {
  if (limit != nullptr && !inside_cuda_runtime() && !limit->allows_one()) return nullptr;
  void* memory = nullptr;
  if (posix_memalign(&memory, static_cast<std::size_t>(std::max(alignment, usual)), size) != 0) return nullptr;
  bytes.fetch_add(static_cast<std::ptrdiff_t>(malloc_usable_size(memory)), std::memory_order_relaxed);
  return memory;
}

void* allocate(std::size_t size, std::align_val_t alignment) {
  void* memory = allocate_or_null(size, alignment);
  if (memory == nullptr) throw std::bad_alloc{};
  return memory;
}

void release(void* memory) noexcept {
  if (memory == nullptr) return;
  bytes.fetch_sub(static_cast<std::ptrdiff_t>(malloc_usable_size(memory)), std::memory_order_relaxed);
  std::free(memory);
}

}  // namespace

std::ptrdiff_t test::live_bytes() noexcept { return bytes.load(std::memory_order_relaxed); }

test::memory_limit::memory_limit(int allowed) noexcept : allowed_{allowed}, outer_{std::exchange(limit, this)} {}
test::memory_limit::~memory_limit() { limit = outer_; }

using std::align_val_t, std::nothrow_t, std::size_t;

void* operator new(size_t size) { return allocate(size, usual); }
void* operator new[](size_t size) { return allocate(size, usual); }
void* operator new(size_t size, align_val_t to) { return allocate(size, to); }
void* operator new[](size_t size, align_val_t to) { return allocate(size, to); }
void* operator new(size_t size, const nothrow_t&) noexcept { return allocate_or_null(size, usual); }
void* operator new[](size_t size, const nothrow_t&) noexcept { return allocate_or_null(size, usual); }
void* operator new(size_t size, align_val_t to, const nothrow_t&) noexcept { return allocate_or_null(size, to); }
void* operator new[](size_t size, align_val_t to, const nothrow_t&) noexcept { return allocate_or_null(size, to); }

void operator delete(void* memory) noexcept { release(memory); }
void operator delete[](void* memory) noexcept { release(memory); }
void operator delete(void* memory, size_t) noexcept { release(memory); }
void operator delete[](void* memory, size_t) noexcept { release(memory); }
void operator delete(void* memory, align_val_t) noexcept { release(memory); }
void operator delete[](void* memory, align_val_t) noexcept { release(memory); }
void operator delete(void* memory, size_t, align_val_t) noexcept { release(memory); }
void operator delete[](void* memory, size_t, align_val_t) noexcept { release(memory); }
void operator delete(void* memory, const nothrow_t&) noexcept { release(memory); }
void operator delete[](void* memory, const nothrow_t&) noexcept { release(memory); }
void operator delete(void* memory, align_val_t, const nothrow_t&) noexcept { release(memory); }
void operator delete[](void* memory, align_val_t, const nothrow_t&) noexcept { release(memory); }
