// A stand-in for CUDA's driver and runtime. Its memory is host memory, copies really happen, and
// kernels are logged and not run. Every function that is not here just succeeds: see stand_in.py.
//
// Each line of the log is: kind, card, stream, size, detail. events.py reads it.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <atomic>
#include <map>
#include <mutex>

namespace {

const int kCapability = atoi(getenv("STAND_IN_CAPABILITY"));  // such as 37
const int kCards = atoi(getenv("STAND_IN_CARDS"));
const bool kKepler = kCapability < 50;
const size_t kMemory = 12ull << 30;

struct Block {
  size_t start, size;
  int card;
  bool on_host;
};

// TensorFlow's threads outlive static destructors, so these are never destroyed.
std::mutex& lock = *new std::mutex;
auto& blocks = *new std::map<size_t, Block>;
auto& kernel_names = *new std::map<const void*, const char*>;
size_t used[8];
std::atomic<size_t> handles{0};
thread_local CUcontext context;

CUcontext context_of(int card) { return (CUcontext)(size_t)(0x1000 + 16 * card); }
int card() { return context ? ((size_t)context - 0x1000) / 16 : 0; }

template <class Handle>
CUresult create(Handle* handle) {
  *handle = (Handle)(16 * ++handles);
  return CUDA_SUCCESS;
}

template <class Place, class Value>
CUresult answer(Place* place, Value value) {
  if (place) *place = (Place)value;
  return CUDA_SUCCESS;
}

CUresult record(const char* kind, void* stream, size_t size, const char* detail = "-") {
  static int log = open(getenv("STAND_IN_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600);
  dprintf(log, "%s %d %zu %zu %.200s\n", kind, card(), (size_t)stream, size, detail);
  return CUDA_SUCCESS;
}

// Pages cost nothing until they are written to.
void* allocate(size_t size, bool on_host) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(0, size + 256, PROT_READ | PROT_WRITE, flags, -1, 0);
  std::lock_guard<std::mutex> held(lock);
  blocks[(size_t)start] = {(size_t)start, size, card(), on_host};
  if (!on_host) used[card()] += size;
  return start;
}

CUresult release(size_t start) {
  std::lock_guard<std::mutex> held(lock);
  auto found = blocks.find(start);
  if (found == blocks.end()) return CUDA_SUCCESS;
  if (!found->second.on_host) used[found->second.card] -= found->second.size;
  munmap((void*)start, found->second.size + 256);
  blocks.erase(found);
  return CUDA_SUCCESS;
}

// Its start is 0 for memory that the driver didn't give out.
Block block_at(size_t address) {
  std::lock_guard<std::mutex> held(lock);
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return {};
  Block block = (--after)->second;
  return address <= block.start + block.size ? block : Block{};
}

CUresult copy(const char* kind, size_t to, size_t from, size_t size, void* stream) {
  // A card moves pinned memory by itself. To time the host alone, large such copies are left out.
  static const bool is_free = getenv("STAND_IN_FREE_COPIES");
  bool known = block_at(to).start && block_at(from).start;
  if (!(is_free && known && size > 65536)) memmove((void*)to, (void*)from, size);
  return record(kind, stream, size, known ? "pinned" : "pageable");
}

const char* name_of(const void* kernel) {
  std::lock_guard<std::mutex> held(lock);
  auto found = kernel_names.find(kernel);
  return found == kernel_names.end() ? "unknown" : found->second;
}

#define ATTRIBUTE(name) CU_DEVICE_ATTRIBUTE_##name
int attribute(int which) {
  switch (which) {
    case ATTRIBUTE(MAX_THREADS_PER_BLOCK):
    case ATTRIBUTE(MAX_BLOCK_DIM_X):
    case ATTRIBUTE(MAX_BLOCK_DIM_Y): return 1024;
    case ATTRIBUTE(MAX_BLOCK_DIM_Z): return 64;
    case ATTRIBUTE(MAX_GRID_DIM_X): return 2147483647;
    case ATTRIBUTE(MAX_GRID_DIM_Y):
    case ATTRIBUTE(MAX_GRID_DIM_Z): return 65535;
    case ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK): return 49152;
    case ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN): return kKepler ? 49152 : 166912;
    case ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR): return 167936;
    case ATTRIBUTE(TOTAL_CONSTANT_MEMORY):
    case ATTRIBUTE(MAX_REGISTERS_PER_BLOCK):
    case ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR): return 65536;
    case ATTRIBUTE(WARP_SIZE):
    case ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR): return 32;
    case ATTRIBUTE(CLOCK_RATE): return 1410000;
    case ATTRIBUTE(MEMORY_CLOCK_RATE): return 1215000;
    case ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH): return 5120;
    case ATTRIBUTE(TEXTURE_ALIGNMENT): return 512;
    case ATTRIBUTE(MULTIPROCESSOR_COUNT): return kKepler ? 13 : 108;
    case ATTRIBUTE(L2_CACHE_SIZE): return kKepler ? 1572864 : 41943040;
    case ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR): return 2048;
    case ATTRIBUTE(ASYNC_ENGINE_COUNT): return 2;
    case ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR): return kCapability / 10;
    case ATTRIBUTE(COMPUTE_CAPABILITY_MINOR): return kCapability % 10;
    case ATTRIBUTE(UNIFIED_ADDRESSING):
    case ATTRIBUTE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED):
    case ATTRIBUTE(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED): return 1;
    default: return 0;
  }
}

cudaError_t runtime(CUresult result) { return (cudaError_t)result; }

thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} next_launch;

}  // namespace

extern "C" {

// Cards and contexts.

CUresult cuInit(unsigned) { return kCards ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return answer(version, kKepler ? 11040 : 12090); }
CUresult cuDeviceGetCount(int* count) { return answer(count, kCards); }
CUresult cuDeviceGet(CUdevice* device, int number) { return answer(device, number); }
CUresult cuDeviceTotalMem(size_t* size, CUdevice) { return answer(size, kMemory); }
CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return answer(can, 0); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer(value, attribute(which));
}
CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice) {
  *major = kCapability / 10;
  return answer(minor, kCapability % 10);
}
CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  snprintf(name, room, "%s", getenv("STAND_IN_NAME"));
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char* id, int room, CUdevice device) {
  snprintf(id, room, "0000:7%d:00.0", device);
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 0);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* made, CUdevice device) {
  CUcontext before = context;
  *made = context = context_of(device);
  record("context", 0, 0);
  return answer(&context, before);
}
CUresult cuCtxSetCurrent(CUcontext given) { return answer(&context, given); }
CUresult cuCtxGetCurrent(CUcontext* current) { return answer(current, context); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, card()); }
CUresult cuCtxGetStreamPriorityRange(int* least, int* most) {
  *least = 0;
  return answer(most, -1);
}
CUresult cuGetErrorName(CUresult, const char** text) { return answer(text, "STAND_IN_ERROR"); }
CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, "stand-in error"); }

// Memory.

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *free = kMemory - used[card()];
  return answer(total, kMemory);
}
CUresult cuMemAlloc(CUdeviceptr* start, size_t size) {
  if (size + used[card()] > kMemory) return CUDA_ERROR_OUT_OF_MEMORY;
  return answer(start, allocate(size, false));
}
CUresult cuMemHostAlloc(void** start, size_t size, unsigned) {
  return answer(start, allocate(size, true));
}
CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  return answer(start, allocate(size, false));
}
CUresult cuMemFree(CUdeviceptr start) { return release(start); }
CUresult cuMemFreeHost(void* start) { return release((size_t)start); }
CUresult cuMemAddressFree(CUdeviceptr start, size_t) { return release(start); }
CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return answer(size, 2 << 20);
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t, const CUmemAllocationProp*,
                     unsigned long long) {
  return create(handle);
}
CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  answer(start, block_at(address).start);
  return answer(size, block_at(address).size);
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  Block block = block_at(address);
  if (!block.start) return CUDA_ERROR_INVALID_VALUE;
  switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return answer((CUcontext*)value, context_of(block.card));
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return answer((int*)value, block.card);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return answer((bool*)value, false);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return answer((int*)value, block.on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    default: return CUDA_SUCCESS;
  }
}
CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char value, size_t count, CUstream) {
  memset((void*)start, value, count);
  return CUDA_SUCCESS;
}
CUresult cuMemsetD32Async(CUdeviceptr start, unsigned value, size_t count, CUstream) {
  for (size_t i = 0; i < count; i++) ((unsigned*)start)[i] = value;
  return CUDA_SUCCESS;
}

// Copies. Those without a stream also wait for the card.

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return copy("upload", to, (size_t)from, size, stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy("download", (size_t)to, from, size, stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  bool crosses = block_at(to).card != block_at(from).card;
  return copy(crosses ? "peer" : "copy", to, from, size, stream);
}
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t size,
                           CUstream stream) {
  return copy("peer", to, from, size, stream);
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  cuMemcpyHtoDAsync(to, from, size, 0);
  return cuCtxSynchronize();
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  cuMemcpyDtoHAsync(to, from, size, 0);
  return cuCtxSynchronize();
}
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return cuMemcpyDtoDAsync(to, from, size, 0);
}

// Streams and events. All work is done by the time that it is issued.

CUresult cuCtxSynchronize() { return record("sync", 0, 0); }
CUresult cuStreamSynchronize(CUstream stream) { return record("sync", stream, 0); }
CUresult cuEventSynchronize(CUevent) { return record("sync", 0, 0); }
CUresult cuStreamCreate(CUstream* stream, unsigned) { return create(stream); }
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) { return create(stream); }
CUresult cuEventCreate(CUevent* event, unsigned) { return create(event); }
CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) {
  return answer(milliseconds, 1);
}
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuLaunchHostFunc(CUstream, CUhostFn function, void* data) {
  function(data);
  return CUDA_SUCCESS;
}
CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback function, void* data, unsigned) {
  function(stream, CUDA_SUCCESS, data);
  return CUDA_SUCCESS;
}

// Kernels. A function's handle is its name, and a launch's size is its number of threads.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  // What ptxas made is an ELF file, or several in a fat binary. The rest is PTX for the driver.
  unsigned magic = *(const unsigned*)image;
  bool assembled = magic == 0x464c457f || magic == 0xba55ed50;
  record("module", 0, 0, assembled ? "assembled" : "ptx");
  return create(module);
}
CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return cuModuleLoadData(module, image);
}
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  for (unsigned i = 0; i < count; i++) {
    if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES) values[i] = 0;
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) values[i] = 0;
  }
  return cuModuleLoadData(module, image);
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return answer(function, strdup(name));
}
CUresult cuModuleGetGlobal(CUdeviceptr* start, size_t* size, CUmodule, const char*) {
  answer(size, 1 << 18);  // more than any constant that the tests compile
  return answer(start, allocate(1 << 18, false));
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer(value, 1024);
  return answer(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, CUfunction, int, size_t) {
  return answer(count, 2);
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, CUfunction, int, size_t,
                                                              unsigned) {
  return answer(count, 2);
}
CUresult cuLaunchKernel(CUfunction function, unsigned a, unsigned b, unsigned c, unsigned x,
                        unsigned y, unsigned z, unsigned, CUstream stream, void**, void**) {
  return record("kernel", stream, (size_t)a * b * c * x * y * z, (const char*)function);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* at, CUfunction function, void**, void**) {
  return cuLaunchKernel(function, at->gridDimX, at->gridDimY, at->gridDimZ, at->blockDimX,
                        at->blockDimY, at->blockDimZ, 0, at->hStream, 0, 0);
}

// The runtime, which TensorFlow's own kernels are launched through.

void** __cudaRegisterFatBinary(void*) { return (void**)calloc(1, 64); }
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  std::lock_guard<std::mutex> held(lock);
  kernel_names[kernel] = name;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  next_launch = {grid, block, shared, stream};
  return 0;
}
int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared = next_launch.shared;
  return answer(stream, next_launch.stream);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t,
                             cudaStream_t stream) {
  return runtime(cuLaunchKernel((CUfunction)name_of(kernel), grid.x, grid.y, grid.z, block.x,
                                block.y, block.z, 0, stream, 0, 0));
}
cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* kernel) {
  return runtime(answer(function, name_of(kernel)));
}
cudaError_t cudaGetDeviceCount(int* count) { return runtime(answer(count, kCards)); }
cudaError_t cudaGetDevice(int* device) { return runtime(answer(device, card())); }
cudaError_t cudaSetDevice(int device) { return runtime(answer(&context, context_of(device))); }
cudaError_t cudaRuntimeGetVersion(int* version) { return runtime(answer(version, CUDART_VERSION)); }
cudaError_t cudaDriverGetVersion(int* version) { return runtime(cuDriverGetVersion(version)); }
cudaError_t cudaDeviceSynchronize() { return runtime(cuCtxSynchronize()); }
cudaError_t cudaStreamSynchronize(cudaStream_t on) { return runtime(cuStreamSynchronize(on)); }
cudaError_t cudaMalloc(void** start, size_t size) {
  return runtime(cuMemAlloc((CUdeviceptr*)start, size));
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return runtime(answer(value, attribute(which)));
}
const char* cudaGetErrorString(cudaError_t) { return "stand-in error"; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* about, int) {
  memset(about, 0, sizeof *about);
  cuDeviceGetName(about->name, sizeof about->name, 0);
  about->totalGlobalMem = kMemory;
  about->major = kCapability / 10;
  about->minor = kCapability % 10;
  about->multiProcessorCount = attribute(ATTRIBUTE(MULTIPROCESSOR_COUNT));
  about->maxThreadsPerBlock = attribute(ATTRIBUTE(MAX_THREADS_PER_BLOCK));
  about->maxThreadsPerMultiProcessor = attribute(ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR));
  about->warpSize = attribute(ATTRIBUTE(WARP_SIZE));
  about->sharedMemPerBlock = attribute(ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK));
  about->sharedMemPerMultiprocessor = attribute(ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR));
  about->regsPerBlock = about->regsPerMultiprocessor = 65536;
  about->clockRate = attribute(ATTRIBUTE(CLOCK_RATE));
  about->memoryClockRate = attribute(ATTRIBUTE(MEMORY_CLOCK_RATE));
  about->memoryBusWidth = attribute(ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH));
  about->l2CacheSize = attribute(ATTRIBUTE(L2_CACHE_SIZE));
  for (int axis = 0; axis < 3; axis++) {
    about->maxThreadsDim[axis] = attribute(ATTRIBUTE(MAX_BLOCK_DIM_X) + axis);
    about->maxGridSize[axis] = attribute(ATTRIBUTE(MAX_GRID_DIM_X) + axis);
  }
  return cudaSuccess;
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* about, const void*) {
  memset(about, 0, 56);  // the fields that every version of the struct has
  about->maxThreadsPerBlock = 1024;
  about->numRegs = 32;
  about->ptxVersion = about->binaryVersion = kKepler ? 35 : kCapability;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* count, const void*, int, size_t) {
  return runtime(answer(count, 2));
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int,
                                                                   size_t, unsigned) {
  return runtime(answer(count, 2));
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind way,
                            cudaStream_t stream) {
  bool up = way == cudaMemcpyHostToDevice, down = way == cudaMemcpyDeviceToHost;
  const char* kind = up ? "upload" : down ? "download" : "copy";
  return runtime(copy(kind, (size_t)to, (size_t)from, size, stream));
}
cudaError_t cudaMemsetAsync(void* start, int value, size_t count, cudaStream_t stream) {
  return runtime(cuMemsetD8Async((CUdeviceptr)start, value, count, stream));
}

// Just enough of the libraries for TensorFlow to start. They compute nothing.

size_t cudnnGetVersion() { return CUDART_VERSION < 12000 ? 8700 : 91900; }
int cudnnGetProperty(int which, int* value) {
  const int older[] = {8, 7, 0}, newer[] = {9, 19, 0};
  return answer(value, (CUDART_VERSION < 12000 ? older : newer)[which]);
}
int cublasGetProperty(int which, int* value) {
  return answer(value, which == 0 ? CUDART_VERSION / 1000 : 9);
}
int cudnnCreate(void** handle) { return create(handle); }
int cublasCreate_v2(void** handle) { return create(handle); }
int cublasLtCreate(void** handle) { return create(handle); }
const char* nvmlErrorString(int) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char* version, unsigned room) {
  snprintf(version, room, "%s", getenv("STAND_IN_DRIVER"));
  return 0;
}

}  // extern "C"
