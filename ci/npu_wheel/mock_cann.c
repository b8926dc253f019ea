// Just enough of CANN for the real torch-npu wheel to start, copy tensors and launch one operator. Device memory is
// host memory, and nothing is computed. ci/npu_wheel_check makes every other function that the wheel links a no-op.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static int handle;  // stands for every context, stream, tensor and executor
int mock_launches;

const char* aclrtGetSocName(void) { return "Ascend910B1"; }
const char* aclGetRecentErrMsg(void) { return ""; }
int aclrtGetDeviceCount(uint32_t* count) { return *count = 1, 0; }
int aclrtGetDevice(int32_t* device) { return *device = 0; }
int aclrtGetSysParamOpt(int option, int64_t* value) { return *value = 0; }
int aclrtGetMemInfo(int kind, size_t* available, size_t* total) { return *available = *total = 1UL << 33, 0; }
int aclrtGetCurrentContext(void** context) { return *context = &handle, 0; }
int aclrtCreateStream(void** stream) { return *stream = &handle, 0; }
int aclrtCreateStreamWithConfig(void** stream, uint32_t priority, uint32_t flags) { return aclrtCreateStream(stream); }

int aclrtMallocHost(void** memory, size_t size) { return posix_memalign(memory, 512, size); }
int aclrtMalloc(void** memory, size_t size, int policy) { return aclrtMallocHost(memory, size); }
int aclrtMallocAlign32(void** memory, size_t size, int policy) { return aclrtMallocHost(memory, size); }
int aclrtFree(void* memory) { return free(memory), 0; }
int aclrtFreeHost(void* memory) { return free(memory), 0; }
int aclrtMemcpy(void* to, size_t room, const void* from, size_t size, int kind) { return memmove(to, from, size), 0; }
int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size, int kind, void* stream) {
  return aclrtMemcpy(to, room, from, size, kind);
}

// Every operator that is not mocked ends here. As a no-op, it would pass uninitialized memory off as a result.
int aclopCompileAndExecute() { return 1; }

void* aclCreateTensor() { return &handle; }
int aclnnWeightQuantBatchMatmulV2GetWorkspaceSize(void* x, void* weight, void* scale, void* offset, void* quant_scale,
                                                  void* quant_offset, void* bias, int group_size, void* y,
                                                  uint64_t* workspace, void** executor) {
  return *executor = &handle, *workspace = 0;
}
int aclnnWeightQuantBatchMatmulV2() { return mock_launches++, 0; }
