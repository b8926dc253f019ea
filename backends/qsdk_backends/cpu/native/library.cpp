// The C interface. Compiled for the baseline processor, so it may safely ask what else there is.
#include <string.h>

#include "abi.h"
#include "experts.h"
#include "processor.h"
#include "threads.h"

#if defined(_WIN32)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace qsdk {

// build.py defines QSDK_ISAS, best first: ISA(its name, and which one each of its parts is compiled for).
#define ISA(NAME, MATRIX, BYTES, HALVES, FLOATS, DECODER)                     \
  Kernels MATRIX##_matrix, BYTES##_bytes, HALVES##_halves, FLOATS##_floats; \
  Passes DECODER##_decoder;
QSDK_ISAS
#undef ISA

Status none_matrix(const Call*, int) { return UNSUITED; }
Status none_bytes(const Call*, int) { return UNSUITED; }
Status none_halves(const Call*, int) { return UNSUITED; }

namespace {

struct Isa {
  const char* name;
  Kernels *matrix, *bytes, *halves, *floats;
  Passes* decoder;
};

const Processor has;

struct Isas {
  Isa list[16] = {};

  Isas() {
    int count = 0;
#define ISA(NAME, MATRIX, BYTES, HALVES, FLOATS, DECODER) \
  if (has.NAME)                                         \
    list[count++] = {#NAME, MATRIX##_matrix, BYTES##_bytes, HALVES##_halves, FLOATS##_floats, DECODER##_decoder};
    QSDK_ISAS
  }
};

const Isas isas;

// Whether one job can take both products, with x converted once.
bool alike(const Call& a, const Call& b) {
  const auto *table = a.tensors[TABLE], *other = b.tensors[TABLE];
  return !a.codebooks && !b.codebooks && a.bits == b.bits && a.group_size == b.group_size &&
         a.int8_inputs == b.int8_inputs && a.zero_point == b.zero_point && !a.tensors[ZEROS] == !b.tensors[ZEROS] &&
         !a.tensors[OFFSETS] == !b.tensors[OFFSETS] && a.float_codes == b.float_codes && a.points == b.points &&
         !a.tensors[PERMUTATION] && !b.tensors[PERMUTATION] &&
         (table && other ? !memcmp(table, other, sizeof(float) << a.bits) : table == other);
}

// The first part that suits takes the call.
Status run_alike(const Call* calls, int count) {
  const Isa& isa = isas.list[calls->isa];
  Status status = UNSUITED;
  if (calls->operation == PRODUCT || calls->operation == BACKWARD) {
    status = isa.matrix(calls, 1);
    if (status == UNSUITED && (status = isa.bytes(calls, count)) != UNSUITED) return status;
    if (status == UNSUITED && !calls->invariant) status = isa.halves(calls, 1);
  }
  if (status == UNSUITED) status = isa.floats(calls, 1);
  return status || count == 1 ? status : run_alike(calls + 1, count - 1);
}

bool has_memory(const Call& call) {
  for (int part = 0; part < PARTS; part++)
    if ((call.present >> part & 1) && !call.tensors[part]) return false;
  return call.x && call.out;
}

Status run_pass(const Pass& pass) {
  struct Task {
    const Pass& pass;
    Status status;
  } task = {pass, OK};
  auto lead = [](void* context, int64_t) {
    Task& task = *(Task*)context;
    task.status = isas.list[task.pass.call.isa].decoder(task.pass);
  };
  pass.call.threads > 1 ? with_team(pass.call.threads, lead, &task) : lead(&task, 0);
  return task.status;
}

}  // namespace

Status run_products(const Call* calls, int count) {
  for (const Call* call = calls; call < calls + count; call++) {
    if (!has_memory(*call)) return NULL_TENSOR;
    if (auto* permutation = (const uint32_t*)call->tensors[PERMUTATION]) {
      uint32_t outside = 0;
      for (int64_t i = 0; i < call->k; i++) outside |= permutation[i] >= uint32_t(call->k);
      if (outside) return BAD_PERMUTATION;
    }
  }
  for (int done = 0, taken; done < count; done += taken) {
    for (taken = 1; done + taken < count && alike(calls[done], calls[done + taken]);) taken++;
    if (const Status status = run_alike(calls + done, taken)) return status;
  }
  return OK;
}

Status run_experts(const Call* calls, const Stack* stacks, int count, Kernels* multiply) {
  for (const Call* call = calls; call < calls + count; call++)
    if (!has_memory(*call)) return NULL_TENSOR;
  return stacks->chosen ? Routed(calls, stacks, count, multiply).run() : NULL_TENSOR;
}

void run_on_threads(int64_t threads, Body* body, void* context) {
  if (threads == 1) return body(context, 0);
  led ? led->share(body, context) : on_helpers(threads, body, context);
}

void expect(Due due) {
  if (led) led->upcoming = due;
}

bool has_vbmi() { return has.vbmi; }

EXPORT int qsdk_abi_version() { return ABI_VERSION; }

#if defined(QSDK_EMULATED)
EXPORT void qsdk_emulated() {}
#endif

EXPORT const char* qsdk_isa_name(int index) { return isas.list[index].name; }

EXPORT void qsdk_use_threads(TorchParallelFor* torch_loop, GompParallel* gomp_loop) {
  torch_parallel_for = torch_loop;
  gomp_parallel = gomp_loop;
  if (!torch_loop && !gomp_loop) in_forked_child([] { pool = Pool(); });  // which has none of its threads
}

EXPORT int qsdk_run(const char* bytes) {
  Call call;
  memcpy(&call, bytes, sizeof call);
  if (call.operation == DECODE || call.operation >= WRITE_CACHE)
    return has_memory(call) ? run_pass(*(const Pass*)bytes) : NULL_TENSOR;
  if (call.operation != EXPERTS) return run_products(&call, 1);
  Stack stack;
  memcpy(&stack, bytes + sizeof call, sizeof stack);
  return run_experts(&call, &stack, 1, run_products);
}

}  // namespace qsdk
