// Runs the cpu library's calls in another process, so that an Arm build can be tested under qemu from x86.
// A request is a Call, then a count of buffers, then each as address, size and bytes. The last is the result.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <type_traits>

#include "abi.h"

extern "C" int qsdk_run(const void* call);
extern "C" const char* qsdk_isa_name(int index);

static void receive(void* to, size_t size) {
  if (size && fread(to, size, 1, stdin) != 1) exit(0);
}

int main() {
  for (int i = 0; qsdk_isa_name(i); i++) printf("%s ", qsdk_isa_name(i));
  printf("\n");
  constexpr size_t PAGE = 65536;
  for (fflush(stdout);; fflush(stdout)) {
    qsdk::Call call;
    uint64_t count;
    receive(&call, sizeof call);
    receive(&count, sizeof count);
    const qsdk::Call original = call;
    struct {
      char *region, *data;
      size_t length;
      uint64_t address, size;
    } buffers[16];
    for (uint64_t i = 0; i < count; i++) {
      auto& b = buffers[i];
      receive(&b.address, 8), receive(&b.size, 8);
      // Each buffer ends at a forbidden page, so that reading or writing past it is a crash.
      b.length = (b.size / PAGE + 2) * PAGE;
      b.region = (char*)mmap(nullptr, b.length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      mprotect(b.region + b.length - PAGE, PAGE, PROT_NONE);
      b.data = b.region + b.length - PAGE - b.size;
      receive(b.data, b.size);
      auto move = [&](const void* theirs, auto& ours) {
        if ((uint64_t)theirs == b.address) ours = (std::remove_reference_t<decltype(ours)>)b.data;
      };
      move(original.x, call.x), move(original.bias, call.bias), move(original.out, call.out);
      move(original.points, call.points);
      for (int part = 0; part < qsdk::PARTS; part++) move(original.tensors[part], call.tensors[part]);
    }
    const int status = qsdk_run(&call);
    fputc(status, stdout);
    fwrite(buffers[count - 1].data, buffers[count - 1].size, 1, stdout);
    for (uint64_t i = 0; i < count; i++) munmap(buffers[i].region, buffers[i].length);
  }
}
