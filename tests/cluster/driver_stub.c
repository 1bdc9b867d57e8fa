// Stands in for NVIDIA's driver. As libnvidia-ml.so.1 it shows two GPUs to the real bindings, Dask and Dask-CUDA.
// As libcuda.so.1 it says who tried to start CUDA, and refuses: no context can be made on these GPUs.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, NO_DEVICE = 100, COUNT = 2 };
typedef size_t Handle;  // the index, plus one
enum { INSTANCE = COUNT + 1 };  // With STUB_MIG=1, GPU 0 has this MIG instance, and only its memory may be asked for.

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "580.1"), OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = setting("STUB_CUDA", 13000), OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = COUNT, OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *gpu) { return *gpu = index + 1, index < COUNT ? OK : INVALID; }
int nvmlDeviceGetUUID(Handle gpu, char *text, unsigned size) {
    if (gpu == INSTANCE) return snprintf(text, size, "MIG-stub-1-d72c"), OK;
    return snprintf(text, size, "GPU-stub-%zu-d72c", gpu), OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *gpu) {
    char whole[80];
    for (*gpu = 1; *gpu <= COUNT + setting("STUB_MIG", 0); ++*gpu)
        if (nvmlDeviceGetUUID(*gpu, whole, sizeof whole), !strcmp(uuid, whole)) return OK;
    return NOT_FOUND;
}
int nvmlDeviceGetMaxMigDeviceCount(Handle gpu, unsigned *count) { return *count = 7 * setting("STUB_MIG", 0), OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Handle gpu, unsigned index, Handle *instance) {
    return *instance = INSTANCE, gpu == 1 && index == 0 ? OK : NOT_FOUND;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle instance, Handle *gpu) { return *gpu = 1, OK; }
int nvmlDeviceIsMigDeviceHandle(Handle gpu, unsigned *is_mig) { return *is_mig = gpu == INSTANCE, OK; }
int nvmlDeviceGetIndex(Handle gpu, unsigned *index) { return *index = gpu - 1, OK; }
int nvmlDeviceGetName(Handle gpu, char *text, unsigned size) { return snprintf(text, size, "Stub GPU"), OK; }
int nvmlDeviceGetMemoryInfo(Handle gpu, unsigned long long *total_free_used) {
    if (gpu == INSTANCE) return total_free_used[0] = total_free_used[1] = 10000000000, OK;
    if (setting("STUB_MIG", 0)) return NO_PERMISSION;
    return total_free_used[0] = total_free_used[1] = 80000000000, OK;
}
int nvmlDeviceGetCudaComputeCapability(Handle gpu, int *major, int *minor) { return *major = 9, *minor = 0, OK; }
int nvmlDeviceGetCpuAffinity(Handle gpu, unsigned words, unsigned long *mask) { return memset(mask, 255, 8 * words), OK; }
int nvmlDeviceGetComputeRunningProcesses_v2(Handle gpu, unsigned *count, void *processes) { return *count = 0, OK; }
int nvmlDeviceGetUtilizationRates(Handle gpu, void *rates) { return UNSUPPORTED; }
int nvmlDeviceGetMigMode(Handle gpu, unsigned *current, unsigned *pending) { return UNSUPPORTED; }

int cuInit(unsigned flags) {
    return fprintf(stderr, "cuInit in process %d with devices %s\n", getpid(), getenv("CUDA_VISIBLE_DEVICES")), NO_DEVICE;
}
int cuDriverGetVersion(int *version) { return nvmlSystemGetCudaDriverVersion(version); }
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    *function = !strcmp(name, "cuInit") ? (void *)cuInit : NULL;
    if (!strcmp(name, "cuDriverGetVersion")) *function = (void *)cuDriverGetVersion;
    if (!strcmp(name, "cuGetProcAddress")) *function = (void *)cuGetProcAddress_v2;
    if (status) *status = !*function;
    return OK;
}
