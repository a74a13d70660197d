// A libcuda.so.1 that runs nothing, and refuses what the driver would refuse. Triton's own launcher links to it.
// Tests set the card's limits, and read the counts, through the variables named stub_*.
#define _GNU_SOURCE
#include <elf.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

#define DEFAULT_SHARED_BYTES (48 << 10)  // A kernel must ask for any more.
#define MOST_THREADS 1024
#define FIRST_DEVICE_ADDRESS (1ull << 56)  // as in simulated_card.py

int stub_shared_bytes, stub_launches;

struct CUmod_st { const char *image; size_t size; };
struct CUfunc_st { int shared_bytes; };

static struct Pinned { CUdeviceptr address; struct Pinned *next; } *pinned;
static __thread CUcontext current;
static __thread const char *cause = "no error";

static CUresult refuse(CUresult error, const char *why) { cause = why; return error; }

CUresult cuGetErrorString(CUresult error, const char **text) { *text = cause; return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) { *device = number; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = current; return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)&stub_launches;  // Any address will do.
  return CUDA_SUCCESS;
}

// Triton's module needs these names to load, but the back end calls none of them.
#define NOT_MODELLED { return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stub does not model this call"); }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) NOT_MODELLED
CUresult cuCtxSetLimit(CUlimit limit, size_t value) NOT_MODELLED

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  int is_shared = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ||
                  attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
  *value = is_shared ? stub_shared_bytes : 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  const Elf64_Ehdr *header = image;
  if (memcmp(header->e_ident, ELFMAG, SELFMAG) || header->e_machine != EM_CUDA)
    return refuse(CUDA_ERROR_INVALID_IMAGE, "the image is no cubin");
  *module = malloc(sizeof **module);
  **module = (struct CUmod_st){image, header->e_shoff};  // The names come before the table of sections.
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  if (!memmem(module->image, module->size, name, strlen(name) + 1))
    return refuse(CUDA_ERROR_NOT_FOUND, "the cubin has no such kernel");
  *function = malloc(sizeof **function);
  (*function)->shared_bytes = DEFAULT_SHARED_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) NOT_MODELLED
  function->shared_bytes = value;
  return CUDA_SUCCESS;
}

void stub_pin(CUdeviceptr address) {
  struct Pinned *added = malloc(sizeof *added);
  *added = (struct Pinned){address, pinned};
  pinned = added;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  int is_reachable = address >= FIRST_DEVICE_ADDRESS;
  for (struct Pinned *each = pinned; each && !is_reachable; each = each->next) is_reachable = each->address == address;
  if (!is_reachable) return refuse(CUDA_ERROR_INVALID_VALUE, "the address is the host's");
  *(CUdeviceptr *)value = address;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **parameters, void **extra) {
  if (!current) return refuse(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
  if (launch->gridDimX >> 31 || launch->gridDimY >> 16 || launch->gridDimZ >> 16)
    return refuse(CUDA_ERROR_INVALID_VALUE, "the grid is too large");
  if (launch->blockDimX > MOST_THREADS) return refuse(CUDA_ERROR_INVALID_VALUE, "a program has too many threads");
  if (launch->sharedMemBytes > (unsigned)function->shared_bytes)
    return refuse(CUDA_ERROR_INVALID_VALUE, "a program has too much shared memory");
  stub_launches++;
  return CUDA_SUCCESS;
}
