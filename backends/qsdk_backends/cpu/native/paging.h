// Has the system read mapped experts from their file all at once, and not a few pages at each fault.
#pragma once
#if !defined(_WIN32)
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#endif

#include "abi.h"

namespace qsdk {
namespace {

#if defined(_WIN32)
// Its count of faults does not tell those that read from a disk.
inline bool is_paging() { return false; }
inline void page_in(const Projection&, int64_t) {}
#else
// Whether this process has lately had to read from a disk. Asking for pages that are there already takes time too.
inline bool is_paging() {
  constexpr int LINGERS = 64;  // calls
  static thread_local int64_t reads = 0, left = 0;
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  left = usage.ru_inblock + usage.ru_majflt != reads ? LINGERS : left - (left > 0);
  reads = usage.ru_inblock + usage.ru_majflt;
  return left;
}

// It does not wait for them.
inline void page_in(const Projection& stack, int64_t expert) {
  const uintptr_t PAGE = sysconf(_SC_PAGESIZE);
  constexpr uintptr_t PIECE = 128 << 10;  // Linux may cut a request to this
  for (int part = 0; part < PARTS; part++) {
    const uintptr_t size = stack.stack.strides[part], first = (uintptr_t)stack.call.tensors[part] + expert * size;
    for (uintptr_t at = first / PAGE * PAGE; size && at < first + size; at += PIECE)
      madvise((void*)at, first + size - at < PIECE ? first + size - at : PIECE, MADV_WILLNEED);
  }
}
#endif

}  // namespace
}  // namespace qsdk
