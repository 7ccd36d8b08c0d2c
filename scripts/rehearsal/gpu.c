// Stands in for the CUDA runtime, the driver, cuBLAS and cuDNN of a node with eight H100s.
//
// Device memory is address space with nothing behind it, and kernels return at once. Everything above this library
// is real: PyTorch's argument checks, its choice of kernels, its allocator and its streams.
//
// A function here ignores the arguments past those that it names, which C's calling conventions allow.

#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudnn_graph.h>
#include <dlfcn.h>
#include <elf.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#define GPUS 8
#define CAPACITY (MEMORY_MIB << 20)
#define SHARED_MEMORY 232448
#define MAX_BLOCKS 65536

// The rehearsal sets this. It hears of each "wait" for the device, Triton "launch", "build" of a kernel, other
// "kernel" that is launched, and "context" that is opened.
void (*listener)(const char *kind, const char *name);

static int tell(const char *kind, const char *name) {
    if (listener) listener(kind, name);
    return 0;
}

// Each thread starts on GPU 0. Whatever needs a context opens one on the thread's device, if there is none yet.
static __thread int current_device;
static int has_context[GPUS];

static int open_context(int device) {
    char name[] = {'0' + device, 0};
    return __atomic_exchange_n(&has_context[device], 1, __ATOMIC_SEQ_CST) ? 0 : tell("context", name);
}

static int use_device(void) { return open_context(current_device); }

// The order of work on the streams, for timeline.py. The rehearsal adds the collectives and the compute.
enum { RECORD, WAIT, HOST_WAITS_FOR_STREAM, HOST_WAITS_FOR_EVENT, HOST_WAITS_FOR_DEVICE };
struct entry { int64_t kind, stream, subject; } *trace_entries;
size_t trace_length;
int tracing;

int trace(int64_t kind, int64_t stream, int64_t subject) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (!tracing) return 0;
    pthread_mutex_lock(&lock);
    if (trace_length % 65536 == 0) trace_entries = realloc(trace_entries, (trace_length + 65536) * sizeof *trace_entries);
    trace_entries[trace_length++] = (struct entry){kind, stream, subject};
    pthread_mutex_unlock(&lock);
    return 0;
}

static int finish_copies(void);
static int waited(const char *how) { use_device(); finish_copies(); return tell("wait", how); }

static void *new_handle(void) { return calloc(1, 64); }

// The headers declare these functions in full, so each is defined under another name and exported under its own.
#define EXPORT(name, ...) int own_##name(__VA_ARGS__) __asm__(#name); int own_##name(__VA_ARGS__)
#define IGNORED(name) EXPORT(name, void) { return 0; }
#define LAUNCHES(name) EXPORT(name, void) { use_device(); return tell("kernel", #name); }
#define MAKES(name) EXPORT(name, void **made) { *made = new_handle(); return use_device(); }
#define GIVES(name, value) EXPORT(name, int *result) { *result = (value); return 0; }
#define GIVES_SECOND(name, value) EXPORT(name, void *handle, int *result) { *result = (value); return 0; }

// Devices

static int attribute(int which) {
    switch (which) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return SHARED_MEMORY;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return SHARED_MEMORY + 1024;
        case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
        default: return 0;
    }
}

EXPORT(cudaGetDeviceProperties, struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "NVIDIA H100 80GB HBM3",
        .major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
        .multiProcessorCount = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        .totalGlobalMem = CAPACITY,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = SHARED_MEMORY,
        .sharedMemPerMultiprocessor = SHARED_MEMORY + 1024,
        .l2CacheSize = 50 << 20,
        .memoryBusWidth = 5120,
        .unifiedAddressing = 1,
    };
    return 0;
}

EXPORT(cudaDeviceGetAttribute, int *value, int which) { *value = attribute(which); return 0; }
EXPORT(cudaSetDevice, int device) { current_device = device; return use_device(); }
EXPORT(cudaDeviceGetStreamPriorityRange, int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }
GIVES(cudaGetDevice, current_device)
GIVES(cudaGetDeviceCount, GPUS)
GIVES(cudaDriverGetVersion, CUDA_VERSION)
GIVES(cudaDeviceCanAccessPeer, 0)
IGNORED(cudaGetLastError)
IGNORED(cudaPeekAtLastError)

// Streams and events

MAKES(cudaStreamCreate)
MAKES(cudaStreamCreateWithFlags)
MAKES(cudaStreamCreateWithPriority)
MAKES(cudaEventCreate)
MAKES(cudaEventCreateWithFlags)
GIVES_SECOND(cudaStreamIsCapturing, cudaStreamCaptureStatusNone)
GIVES_SECOND(cudaStreamGetCaptureInfo, cudaStreamCaptureStatusNone)
GIVES_SECOND(cudaStreamGetPriority, 0)
IGNORED(cudaStreamDestroy)
EXPORT(cudaStreamWaitEvent, int64_t stream, int64_t event) { use_device(); return trace(WAIT, stream, event); }
EXPORT(cudaEventRecord, int64_t event, int64_t stream) { use_device(); return trace(RECORD, stream, event); }
EXPORT(cudaEventRecordWithFlags, int64_t event, int64_t stream) { return own_cudaEventRecord(event, stream); }
IGNORED(cudaThreadExchangeStreamCaptureMode)
EXPORT(cudaEventDestroy, void *event) { free(event); return 0; }
// So long that a benchmark is content with few repeats.
EXPORT(cudaEventElapsedTime, float *milliseconds) { *milliseconds = 100; return 0; }
EXPORT(cudaStreamQuery, void) { use_device(); return finish_copies(); }
EXPORT(cudaEventQuery, void) { use_device(); return finish_copies(); }
EXPORT(cudaDeviceSynchronize, void) { trace(HOST_WAITS_FOR_DEVICE, 0, 0); return waited("cudaDeviceSynchronize"); }

EXPORT(cudaStreamSynchronize, int64_t stream) {
    trace(HOST_WAITS_FOR_STREAM, stream, 0);
    return waited("cudaStreamSynchronize");
}

EXPORT(cudaEventSynchronize, int64_t event) {
    trace(HOST_WAITS_FOR_EVENT, 0, event);
    return waited("cudaEventSynchronize");
}

// Memory

static struct block { char *start; size_t size; enum cudaMemoryType type; } blocks[MAX_BLOCKS];
static struct block copies[MAX_BLOCKS];  // to pinned memory, and not yet waited for
static size_t block_count, copy_count, in_use;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void remember(void *start, size_t size, enum cudaMemoryType type) {
    pthread_mutex_lock(&lock);
    if (block_count == MAX_BLOCKS) abort();
    blocks[block_count++] = (struct block){start, size, type};
    pthread_mutex_unlock(&lock);
}

static struct block find(const void *address, int forget) {
    struct block found = {.type = cudaMemoryTypeUnregistered};
    pthread_mutex_lock(&lock);
    for (struct block *block = blocks; block < blocks + block_count; block++) {
        if ((size_t)((const char *)address - block->start) < block->size) {
            found = *block;
            if (forget) *block = blocks[--block_count];
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

// Every value that comes from the device is zero. Until the host has waited for a copy, it reads NaN in its place.
static void start_copy(void *to, size_t size) {
    pthread_mutex_lock(&lock);
    if (copy_count == MAX_BLOCKS) abort();
    copies[copy_count++] = (struct block){memset(to, 0xff, size), size};
    pthread_mutex_unlock(&lock);
}

static int finish_copies(void) {
    pthread_mutex_lock(&lock);
    for (; copy_count; copy_count--) memset(copies[copy_count - 1].start, 0, copies[copy_count - 1].size);
    pthread_mutex_unlock(&lock);
    return 0;
}

// The host cannot touch a device's memory, here as there.
static int map(void **start, size_t size, enum cudaMemoryType type) {
    use_device();
    int access = type == cudaMemoryTypeDevice ? PROT_NONE : PROT_READ | PROT_WRITE;
    *start = mmap(NULL, size ? size : 1, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*start == MAP_FAILED) return cudaErrorMemoryAllocation;
    remember(*start, size, type);
    return 0;
}

static size_t unmap(void *start) {
    struct block block = find(start, 1);
    if (block.size) munmap(block.start, block.size);
    return block.size;
}

static void give_back(size_t size) { __atomic_sub_fetch(&in_use, size, __ATOMIC_SEQ_CST); }

static int take(size_t size) {
    if (__atomic_add_fetch(&in_use, size, __ATOMIC_SEQ_CST) <= CAPACITY) return 1;
    give_back(size);
    return 0;
}

EXPORT(cudaMalloc, void **start, size_t size) {
    return take(size) ? map(start, size, cudaMemoryTypeDevice) : cudaErrorMemoryAllocation;
}

EXPORT(cudaFree, void *start) { give_back(unmap(start)); return 0; }
EXPORT(cudaHostAlloc, void **start, size_t size) { return map(start, size, cudaMemoryTypeHost); }
EXPORT(cudaFreeHost, void *start) { finish_copies(); unmap(start); return 0; }
EXPORT(cudaHostUnregister, void *start) { finish_copies(); find(start, 1); return use_device(); }
EXPORT(cudaMemGetInfo, size_t *left, size_t *total) { *left = CAPACITY - in_use; *total = CAPACITY; return use_device(); }
IGNORED(cudaMemset)
LAUNCHES(cudaMemsetAsync)

static int is_file_on_disk(const void *address) {
    char line[4352], path[4096];
    size_t start, stop;
    struct statfs system;
    int found = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) {
        if (sscanf(line, "%zx-%zx %*s %*s %*s %*s %4095[^\n]", &start, &stop, path) < 3) continue;
        if ((size_t)address - start < stop - start) found = !statfs(path, &system) && system.f_type != TMPFS_MAGIC;
    }
    fclose(maps);
    return found;
}

// Linux refuses to pin the pages of a file that it has to write back.
EXPORT(cudaHostRegister, void *start, size_t size) {
    if (is_file_on_disk(start)) return cudaErrorInvalidValue;
    remember(start, size, cudaMemoryTypeHost);
    return use_device();
}

EXPORT(cudaPointerGetAttributes, struct cudaPointerAttributes *attributes, void *address) {
    *attributes = (struct cudaPointerAttributes){find(address, 0).type, current_device, address, address};
    return 0;
}

EXPORT(cudaMemcpyAsync, void *to, const void *from, size_t size) {
    enum cudaMemoryType target = find(to, 0).type, source = find(from, 0).type;
    use_device();
    tell("kernel", "cudaMemcpyAsync");
    if (target != cudaMemoryTypeDevice) {
        if (source == cudaMemoryTypeDevice) start_copy(to, size);
        else memmove(to, from, size);
    }
    if (target == cudaMemoryTypeUnregistered) return waited("a copy to pageable memory");
    return source == cudaMemoryTypeUnregistered ? waited("a copy from pageable memory") : 0;
}

EXPORT(cudaMemcpy, void *to, const void *from, size_t size) {
    own_cudaMemcpyAsync(to, from, size);
    return waited("cudaMemcpy");
}

// Kernels

static __thread struct { dim3 grid, block; size_t shared; void *stream; } configuration;

EXPORT(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, void *stream) {
    configuration = (typeof(configuration)){grid, block, shared, stream};
    return 0;
}

EXPORT(__cudaPopCallConfiguration, dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *grid = configuration.grid, *block = configuration.block;
    *shared = configuration.shared, *stream = configuration.stream;
    return 0;
}

EXPORT(cudaFuncGetAttributes, struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
    return 0;
}

MAKES(__cudaGetKernel)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 1)
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
IGNORED(cudaFuncSetAttribute)

// cuBLAS

EXPORT(cublasLtMatmulAlgoGetHeuristic, void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

MAKES(cublasCreate_v2)
MAKES(cublasLtMatmulDescCreate)
MAKES(cublasLtMatmulPreferenceCreate)
MAKES(cublasLtMatrixLayoutCreate)
GIVES_SECOND(cublasGetMathMode, 0)
GIVES_SECOND(cublasGetPointerMode_v2, 0)
IGNORED(cublasDestroy_v2)
IGNORED(cublasSetMathMode)
IGNORED(cublasSetPointerMode_v2)
IGNORED(cublasSetStream_v2)
IGNORED(cublasSetWorkspace_v2)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasStrsm_v2)
LAUNCHES(cublasStrsmBatched)
LAUNCHES(cublasLtMatmul)
IGNORED(cublasLtMatmulDescSetAttribute)
IGNORED(cublasLtMatmulDescDestroy)
IGNORED(cublasLtMatmulPreferenceSetAttribute)
IGNORED(cublasLtMatmulPreferenceDestroy)
IGNORED(cublasLtMatrixLayoutSetAttribute)
IGNORED(cublasLtMatrixLayoutDestroy)

// cuDNN's back end. Its front end, which is inside PyTorch and checks each graph, is real.

MAKES(cudnnCreate)
IGNORED(cudnnDestroy)
IGNORED(cudnnSetStream)
IGNORED(cudnnBackendSetAttribute)
IGNORED(cudnnBackendFinalize)
LAUNCHES(cudnnBackendExecute)
IGNORED(cudnnBackendDestroyDescriptor)

EXPORT(cudnnBackendCreateDescriptor, int kind, void **descriptor) {
    if (kind == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) tell("build", "a cuDNN graph");
    *descriptor = blocks;
    return 0;
}

// Every graph has one engine, with no knobs, notes or workspace.
EXPORT(cudnnBackendGetAttribute, void *descriptor, int which, int type, int64_t wanted, int64_t *count, void *values) {
    int single = type == CUDNN_TYPE_INT64 || which == CUDNN_ATTR_ENGINEHEUR_RESULTS || which == CUDNN_ATTR_ENGINECFG_ENGINE;
    if (count) *count = single;
    if (values && wanted) memset(values, 0, type == CUDNN_TYPE_INT64 ? 8 : type == CUDNN_TYPE_INT32 ? 4 : 0);
    return 0;
}

// The driver, for Triton and for the allocator's expandable segments

static int unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

EXPORT(cudaGetDriverEntryPointByVersion, const char *name, void **function, unsigned version, unsigned long long flags,
                                     int *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: unsupported;
    if (status) *status = cudaDriverEntryPointSuccess;
    return 0;
}

EXPORT(cuGetErrorString, int error, const char **text) { *text = "not in the rehearsal's gpu.c"; return 0; }
EXPORT(cuDeviceGet, int *device, int index) { *device = index; return 0; }
EXPORT(cuDeviceGetAttribute, int *value, int which) { *value = attribute(which); return 0; }
EXPORT(cuDevicePrimaryCtxGetState, int device, unsigned *flags, int *active) { *flags = 0; *active = has_context[device]; return 0; }
EXPORT(cuDevicePrimaryCtxRetain, void **context, int device) { *context = blocks; return open_context(device); }
EXPORT(cuCtxGetCurrent, void **context) { *context = blocks; return 0; }
EXPORT(cuCtxGetDevice, int *device) { *device = current_device; return 0; }
IGNORED(cuInit)
GIVES_SECOND(cuStreamIsCapturing, CU_STREAM_CAPTURE_STATUS_NONE)
GIVES(cuDriverGetVersion, CUDA_VERSION)
IGNORED(cuCtxSetCurrent)
EXPORT(cuCtxGetLimit, size_t *limit) { *limit = 0; return 0; }
IGNORED(cuCtxSetLimit)
IGNORED(cuModuleUnload)
// NVRTC, which compiles a few of PyTorch's operators at their first use, asks for the driver's private tables.
EXPORT(cuGetExportTable, const void **table) { *table = NULL; return CUDA_ERROR_NOT_SUPPORTED; }
EXPORT(cuModuleGetFunction, char **function, void *module, const char *name) { *function = strdup(name); return 0; }
IGNORED(cuFuncSetAttribute)
IGNORED(cuFuncSetCacheConfig)
IGNORED(cuTensorMapEncodeTiled)

EXPORT(cuFuncGetAttribute, int *value, int which) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return 0;
}

// The architecture is in the lowest byte of a cubin's flags, or from version 8 of its ABI in the next.
EXPORT(cuModuleLoadData, void **module, const Elf64_Ehdr *cubin) {
    if (memcmp(cubin->e_ident, ELFMAG, SELFMAG) || cubin->e_machine != EM_CUDA) return CUDA_ERROR_INVALID_IMAGE;
    int architecture = cubin->e_flags >> (cubin->e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff;
    *module = new_handle();
    return architecture == 90 ? tell("build", "an sm_90 cubin") : CUDA_ERROR_NO_BINARY_FOR_GPU;
}

EXPORT(cuModuleLoad, void **module, const char *path) {
    Elf64_Ehdr header;
    FILE *file = fopen(path, "rb");
    size_t complete = file && fread(&header, sizeof header, 1, file);
    if (file) fclose(file);
    return complete ? own_cuModuleLoadData(module, &header) : CUDA_ERROR_FILE_NOT_FOUND;
}

EXPORT(cuLaunchKernel, const char *function) { use_device(); return tell("launch", function); }
EXPORT(cuLaunchKernelEx, void *launch, const char *function) { return own_cuLaunchKernel(function); }

EXPORT(cuPointerGetAttribute, void **value, int which, void *address) {
    *value = address;
    return find(address, 0).type == cudaMemoryTypeUnregistered ? CUDA_ERROR_INVALID_VALUE : 0;
}

EXPORT(cuMemGetAllocationGranularity, size_t *size) { *size = 2 << 20; return 0; }
EXPORT(cuMemAddressReserve, void **start, size_t size) { return map(start, size, cudaMemoryTypeDevice); }
EXPORT(cuMemAddressFree, void *start) { unmap(start); return 0; }
EXPORT(cuMemCreate, size_t *handle, size_t size) { *handle = size; return take(size) ? 0 : CUDA_ERROR_OUT_OF_MEMORY; }
EXPORT(cuMemRelease, size_t handle) { give_back(handle); return 0; }
IGNORED(cuMemMap)
IGNORED(cuMemUnmap)
IGNORED(cuMemSetAccess)

// NVML, which the allocator asks about multi-node NVLink, and about other processes when memory runs out

EXPORT(nvmlDeviceGetHandleByPciBusId_v2, const char *bus, void **device) { *device = blocks; return 0; }
GIVES(nvmlDeviceGetCount_v2, GPUS)
GIVES_SECOND(nvmlDeviceGetComputeRunningProcesses, 0)
IGNORED(nvmlInit)
IGNORED(nvmlInit_v2)
IGNORED(nvmlDeviceGetGpuFabricInfoV)
IGNORED(nvmlDeviceGetNvLinkRemoteDeviceType)
IGNORED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
GIVES(nvmlSystemGetCudaDriverVersion_v2, CUDA_VERSION)
