// The few calls of the CUDA driver whose answers Triton's launcher reads. All others are generated, and return 0.
#include <stdint.h>
#include <string.h>

struct { unsigned grid[3], stream, arguments[10]; } launches[4];
int count;

int cuPointerGetAttribute(void** out, int attribute, void* pointer) { return *out = pointer, 0; }
int cuDeviceGetAttribute(int* out, int attribute, int device) { return *out = 227 * 1024, 0; }
int cuFuncGetAttribute(int* out, int attribute, void* function) { return *out = attribute ? 0 : 1024, 0; }
int cuCtxGetCurrent(void** out) { return *out = &count, 0; }
int cuModuleLoadData(void** out, void* image) { return *out = &count, 0; }

// A function's handle is the number of its arguments to write down. The launcher's array ends after the kernel's last.
int cuModuleGetFunction(void** out, void* module, char* name) {
  return *out = (void*)(intptr_t)(strcmp(name, "product") ? 2 : 10), 0;
}

int cuLaunchKernelEx(unsigned* config, void* function, unsigned** arguments, void** extra) {
  memcpy(launches[count % 4].grid, config, 3 * sizeof(unsigned));
  launches[count % 4].stream = config[8];
  for (int i = 0; i < 10; i++) launches[count % 4].arguments[i] = i < (intptr_t)function ? *arguments[i] : 0;
  return count++, 0;
}
