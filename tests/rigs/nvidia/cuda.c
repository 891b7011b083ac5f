/* A stand-in for libcuda.so.1, checked against NVIDIA's cuda.h. A fault's key is `cuda/<function>`. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "scenario.h"

static CUresult enter(const char *function) {
    char key[64];
    snprintf(key, sizeof key, "cuda/%s", function);
    return scenario_enter(function, key);
}

#define ENTER() do { CUresult fault = enter(__func__); if (fault) return fault; } while (0)

static int number(const char *key_format, int first, int second) {
    unsigned long long value = 0;
    scenario_numbers(&value, 1, key_format, first, second);
    return value;
}

CUresult cuDriverGetVersion(int *version) { ENTER(); *version = number("libcuda", 0, 0) ?: number("cuda", 0, 0); return 0; }

CUresult cuInit(unsigned flags) {
    const char *names[] = {"CUDA_VISIBLE_DEVICES", "CUDA_MPS_PIPE_DIRECTORY", "CUDA_CACHE_PATH"};
    char line[VALUE_SIZE];
    for (int i = 0; i < 3; i++) {
        snprintf(line, sizeof line, "%s=%s", names[i], getenv(names[i]) ?: "");
        scenario_enter(line, "environment");
    }
    ENTER();
    return 0;
}

CUresult cuDeviceGetCount(int *count) { ENTER(); *count = number("count", 0, 0); return 0; }

/* CUDA's ordinals are not NVML's indexes. */
CUresult cuDeviceGet(CUdevice *device, int ordinal) { ENTER(); *device = number("count", 0, 0) - 1 - ordinal; return 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER();
    *value = number("%d/cuda/%d", device, attribute);
    return 0;
}

CUresult cuDeviceGetPCIBusId(char *out, int size, CUdevice device) {
    unsigned long long n[3];
    ENTER();
    scenario_numbers(n, 3, "%d/PciInfo", device);
    snprintf(out, size, "%04llX:%02llX:%02llX.0", n[0], n[1], n[2]);
    return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { ENTER(); *context = (CUcontext)context; return 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { ENTER(); return 0; }

CUresult cuMemGetInfo(size_t *free, size_t *total) { ENTER(); *total = 1 << 30, *free = 1 << 29; return 0; }

static __thread CUcontext current;
CUresult cuCtxSetCurrent(CUcontext context) { ENTER(); current = context; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = current; return 0; }
