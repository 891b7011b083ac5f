/* A stand-in for libnvidia-ml.so.1. NVIDIA's header checks every signature and lays out every struct.
 *
 * A getter's key is `<device>/<name>[/<argument>...]`, and a missing key is NOT_SUPPORTED. A device is its NVML index;
 * MIG slot s of GPU g is device 100 * (g + 1) + s.
 */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <fcntl.h>
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#include "scenario.h"

static unsigned long long started_generation;
static int control_file = -1;

static int number_of(nvmlDevice_t device) { return (int)(uintptr_t)device - 1; }
static nvmlDevice_t device_numbered(int number) { return (nvmlDevice_t)(uintptr_t)(number + 1); }
static nvmlReturn_t status_of(int found) { return found == ABSENT ? NVML_ERROR_NOT_SUPPORTED : found; }

/* `lock` names a file that stands for the driver's one lock, which every process shares. A call holds it while it takes
 * its `call_microseconds`, and while it hangs, and then writes in the file its name and for how many seconds. */
static int take_lock(void) {
    char path[VALUE_SIZE];
    if (scenario_text(path, sizeof path, "lock")) return -1;
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT, 0644);
    flock(file, LOCK_EX);
    return file;
}

static double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Raising `generation` is a driver restart: the library must then be initialised again. */
static nvmlReturn_t enter(const char *call, int device) {
    char key[16] = "system";
    unsigned long long generation = 0, microseconds;
    if (device >= 0) snprintf(key, sizeof key, "%d", device < 100 ? device : device / 100 - 1);
    scenario_reload();
    int lock = take_lock();
    double locked_at = monotonic_seconds();
    int fault = scenario_enter(call, key);
    if (!scenario_numbers(&microseconds, 1, "call_microseconds")) usleep(microseconds);
    if (lock >= 0) {
        dprintf(lock, "%s %f\n", call, monotonic_seconds() - locked_at);
        close(lock);
    }
    scenario_numbers(&generation, 1, "generation");
    return generation != started_generation ? NVML_ERROR_UNINITIALIZED : fault;
}

#define CHECK(call) do { nvmlReturn_t status = (call); if (status) return status; } while (0)
#define ENTER(device) CHECK(enter(__func__, device))
/* Leaves the numbers under a key in `n`. */
#define LOOK_UP(count, key, ...) \
    unsigned long long n[count]; \
    ENTER(number_of(device)); \
    CHECK(status_of(scenario_numbers(n, count, "%d/" key, number_of(device), ##__VA_ARGS__)))

#define NUMBER(name, type) \
    nvmlReturn_t nvmlDeviceGet##name(nvmlDevice_t device, type *out) { LOOK_UP(1, #name); *out = n[0]; return 0; }
#define NUMBER_BY(name, argument_type, type) \
    nvmlReturn_t nvmlDeviceGet##name(nvmlDevice_t device, argument_type which, type *out) { \
        LOOK_UP(1, #name "/%d", which); *out = n[0]; return 0; }
#define PAIR(name, type) \
    nvmlReturn_t nvmlDeviceGet##name(nvmlDevice_t device, type *first, type *second) { \
        LOOK_UP(2, #name); *first = n[0]; *second = n[1]; return 0; }
#define TEXT(name) \
    nvmlReturn_t nvmlDeviceGet##name(nvmlDevice_t device, char *out, unsigned size) { \
        ENTER(number_of(device)); return status_of(scenario_text(out, size, "%d/" #name, number_of(device))); }

/* The library */

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    /* Like the real library, it holds a descriptor, leaks it when it fails, and prints. */
    control_file = open(getenv("STAND_IN_SCENARIO"), O_RDONLY);
    puts("stand-in NVML: noise on stdout");
    fflush(stdout);
    CHECK(scenario_enter(__func__, "init"));
    scenario_numbers(&started_generation, 1, "generation");
    return 0;
}

nvmlReturn_t nvmlShutdown(void) {
    scenario_enter(__func__, "shutdown");
    started_generation = 0;
    close(control_file);
    return 0;
}

const char *nvmlErrorString(nvmlReturn_t result) { return "stand-in error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned size) {
    ENTER(-1);
    return status_of(scenario_text(out, size, "driver"));
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *out, unsigned size) {
    ENTER(-1);
    return status_of(scenario_text(out, size, "library"));
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *out) {
    unsigned long long version;
    ENTER(-1);
    CHECK(status_of(scenario_numbers(&version, 1, "cuda")));
    *out = version;
    return 0;
}

/* Finding devices */

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *out) {
    unsigned long long count = 0;
    ENTER(-1);
    scenario_numbers(&count, 1, "count");
    *out = count;
    return 0;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    ENTER(index);
    *out = device_numbered(index);
    return 0;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *out) {
    unsigned domain, bus, slot;
    unsigned long long index;
    ENTER(-1);
    if (sscanf(address, "%x:%x:%x", &domain, &bus, &slot) != 3) return NVML_ERROR_INVALID_ARGUMENT;
    if (scenario_numbers(&index, 1, "at/%u/%u/%u", domain, bus, slot)) return NVML_ERROR_NOT_FOUND;
    return nvmlDeviceGetHandleByIndex_v2(index, out);
}

static nvmlReturn_t fill_pci(nvmlPciInfo_t *pci, const unsigned long long *n) {
    *pci = (nvmlPciInfo_t){.domain = n[0], .bus = n[1], .device = n[2]};
    snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, pci->domain, pci->bus, pci->device);
    return 0;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    LOOK_UP(3, "PciInfo");
    return fill_pci(pci, n);
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned slot, nvmlDevice_t *out) {
    unsigned long long id;
    int number = 100 * (number_of(device) + 1) + slot;
    ENTER(number);
    if (scenario_numbers(&id, 1, "%d/GpuInstanceId", number)) return NVML_ERROR_NOT_FOUND;
    *out = device_numbered(number);
    return 0;
}

/* Plain getters */

TEXT(Name) TEXT(UUID) TEXT(Serial) TEXT(VbiosVersion) TEXT(BoardPartNumber)
NUMBER(Index, unsigned) NUMBER(MinorNumber, unsigned) NUMBER(Architecture, nvmlDeviceArchitecture_t)
NUMBER(ModuleId, unsigned) NUMBER(FanSpeed, unsigned) NUMBER(PowerUsage, unsigned) NUMBER(EnforcedPowerLimit, unsigned)
NUMBER(TotalEnergyConsumption, unsigned long long) NUMBER(CurrentClocksThrottleReasons, unsigned long long)
NUMBER(CurrPcieLinkGeneration, unsigned) NUMBER(CurrPcieLinkWidth, unsigned) NUMBER(PcieReplayCounter, unsigned)
NUMBER(MaxPcieLinkGeneration, unsigned) NUMBER(MaxPcieLinkWidth, unsigned)
NUMBER(PowerManagementLimit, unsigned) NUMBER(PerformanceState, nvmlPstates_t)
NUMBER(PersistenceMode, nvmlEnableState_t) NUMBER(VirtualizationMode, nvmlGpuVirtualizationMode_t)
NUMBER(ComputeMode, nvmlComputeMode_t) NUMBER(MaxMigDeviceCount, unsigned) NUMBER(GpuInstanceId, unsigned)
NUMBER_BY(Temperature, nvmlTemperatureSensors_t, unsigned)
NUMBER_BY(TemperatureThreshold, nvmlTemperatureThresholds_t, unsigned)
NUMBER_BY(ClockInfo, nvmlClockType_t, unsigned) NUMBER_BY(MaxClockInfo, nvmlClockType_t, unsigned)
NUMBER_BY(NvLinkState, unsigned, nvmlEnableState_t)
NUMBER_BY(NvLinkRemoteDeviceType, unsigned, nvmlIntNvLinkDeviceType_t)
PAIR(CudaComputeCapability, int) PAIR(EccMode, nvmlEnableState_t) PAIR(MigMode, unsigned)
PAIR(EncoderUtilization, unsigned) PAIR(DecoderUtilization, unsigned)

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *out) {
    LOOK_UP(2, "UtilizationRates");
    *out = (nvmlUtilization_t){.gpu = n[0], .memory = n[1]};
    return 0;
}

/* The key holds total, reserved and used. The older call counts what is reserved as used. */
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *out) {
    LOOK_UP(3, "MemoryInfo");
    *out = (nvmlMemory_t){.total = n[0], .used = n[1] + n[2], .free = n[0] - n[1] - n[2]};
    return 0;
}

nvmlReturn_t nvmlDeviceGetMemoryErrorCounter(nvmlDevice_t device, nvmlMemoryErrorType_t severity,
                                             nvmlEccCounterType_t period, nvmlMemoryLocation_t location,
                                             unsigned long long *out) {
    LOOK_UP(1, "MemoryErrorCounter/%d/%d/%d", severity, period, location);
    *out = n[0];
    return 0;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t severity,
                                         nvmlEccCounterType_t period, unsigned long long *out) {
    LOOK_UP(1, "TotalEccErrors/%d/%d", severity, period);
    *out = n[0];
    return 0;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *corrected, unsigned *uncorrected,
                                       unsigned *pending, unsigned *failed) {
    LOOK_UP(4, "RemappedRows");
    *corrected = n[0], *uncorrected = n[1], *pending = n[2], *failed = n[3];
    return 0;
}

nvmlReturn_t nvmlDeviceValidateInforom(nvmlDevice_t device) { LOOK_UP(1, "ValidateInforom"); return 0; }

/* The key holds the 16 bytes of the cluster UUID, and then the clique. Without it both are zero, as on an HGX board. */
static void fill_domain(nvmlDevice_t device, unsigned char *cluster, unsigned *clique) {
    unsigned long long n[NVML_GPU_FABRIC_UUID_LEN + 1] = {0};
    scenario_numbers(n, NVML_GPU_FABRIC_UUID_LEN + 1, "%d/FabricDomain", number_of(device));
    for (int i = 0; i < NVML_GPU_FABRIC_UUID_LEN; i++) cluster[i] = n[i];
    *clique = n[NVML_GPU_FABRIC_UUID_LEN];
}

/* The key holds state, status, health summary, the newest version of the struct that the driver knows, and the mask. */
nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t device, nvmlGpuFabricInfo_t *out) {
    LOOK_UP(5, "GpuFabricInfo");
    out->state = n[0], out->status = n[1];
    fill_domain(device, out->clusterUuid, &out->cliqueId);
    return 0;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *pci) {
    LOOK_UP(3, "NvLinkRemotePciInfo/%u", link);
    return fill_pci(pci, n);
}

/* The key holds a pid and its bytes of memory for each process. A MIG instance's id may follow in `ProcessInstance`. */
#define PROCESSES(name) \
    nvmlReturn_t nvmlDeviceGet##name##_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) { \
        LOOK_UP(2 * MAX_PROCESSES, #name); \
        return list_processes(n, count, out); }
enum { MAX_PROCESSES = 16 };

static nvmlReturn_t list_processes(const unsigned long long *n, unsigned *count, nvmlProcessInfo_t *out) {
    unsigned room = *count;
    for (*count = 0; *count < MAX_PROCESSES && n[0]; ++*count, n += 2) {
        unsigned long long instance = 0xFFFFFFFF;
        scenario_numbers(&instance, 1, "ProcessInstance/%llu", n[0]);
        if (*count < room) out[*count] = (nvmlProcessInfo_t){n[0], n[1], instance, 0};
    }
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : 0;
}

PROCESSES(ComputeRunningProcesses) PROCESSES(GraphicsRunningProcesses) PROCESSES(MPSComputeRunningProcesses)

/* The key holds a pid, its percentage of the SMs and the sample's age in milliseconds, for each sample. The pids need
 * not be those of the lists above. Asked for the size, drivers give that of their buffer, even when idle
 * (NVIDIA/go-nvml#11). With `ProcessUtilizationQuirk` 1, that succeeds when there are no samples. With 2, the count
 * stays at the buffer's size (Syllo/nvtop#110). */
nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *out, unsigned *count,
                                             unsigned long long last_seen) {
    enum { BUFFER_SIZE = 100 };
    struct timespec now;
    unsigned long long quirk = 0;
    unsigned found = 0;
    LOOK_UP(3 * MAX_PROCESSES, "ProcessUtilization");
    scenario_numbers(&quirk, 1, "ProcessUtilizationQuirk");
    clock_gettime(CLOCK_REALTIME, &now);
    for (unsigned long long *sample = n; sample < n + 3 * MAX_PROCESSES && sample[0]; sample += 3) {
        unsigned long long taken = now.tv_sec * 1000000ULL + now.tv_nsec / 1000 - sample[2] * 1000;
        if (!sample[1] || taken <= last_seen) continue;
        if (out && found < *count) out[found] = (nvmlProcessUtilizationSample_t){sample[0], taken, sample[1]};
        found++;
    }
    if (!out && !found && quirk == 1) return *count = 0;
    if (!out || found > *count) return *count = BUFFER_SIZE, NVML_ERROR_INSUFFICIENT_SIZE;
    if (!found) return NVML_ERROR_NOT_FOUND;
    if (quirk != 2) *count = found;
    return 0;
}

/* The key holds the value and then its type. */
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
    nvmlReturn_t fault = enter(__func__, number_of(device));
    /* For a lost GPU the call succeeds, and each entry carries the error. */
    if (fault && fault != NVML_ERROR_GPU_IS_LOST) return fault;
    unsigned long long failing = -1;
    scenario_numbers(&failing, 1, "%d/field_that_fails_its_batch", number_of(device));
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        if (field->fieldId == failing) return NVML_ERROR_UNKNOWN;
        unsigned long long n[2];
        int found = scenario_numbers(n, 2, "%d/field/%u/%u", number_of(device), field->fieldId, field->scopeId);
        /* Junk, as a driver may leave in the rest of the union, catches a reader of the wrong member. */
        memset(&field->value, 0x5a, sizeof field->value);
        if ((field->nvmlReturn = fault ? fault : status_of(found))) continue;
        switch (field->valueType = n[1]) {
        case NVML_VALUE_TYPE_UNSIGNED_INT: field->value.uiVal = n[0]; break;
        case NVML_VALUE_TYPE_SIGNED_INT: field->value.siVal = n[0]; break;
        default: field->value.ullVal = n[0];
        }
    }
    return 0;
}

/* Events. `xids` is how many a GPU has had, and `xid/<n>` the code of each. A set gets those after it registers. */

typedef struct { nvmlDevice_t device; unsigned long long next; } event_set;

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *out) { *out = calloc(1, sizeof(event_set)); return 0; }
nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) { free(set); return 0; }

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    ENTER(number_of(device));
    *(event_set *)set = (event_set){device, 0};
    scenario_numbers(&((event_set *)set)->next, 1, "%d/xids", number_of(device));
    return types == nvmlEventTypeXidCriticalError ? 0 : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t opaque, nvmlEventData_t *out, unsigned milliseconds) {
    event_set *set = (event_set *)opaque;
    ENTER(number_of(set->device));
    *out = (nvmlEventData_t){.device = set->device, .eventType = nvmlEventTypeXidCriticalError};
    int found = scenario_numbers(&out->eventData, 1, "%d/xid/%llu", number_of(set->device), set->next);
    if (found != ABSENT) return set->next += !found, found;
    if (milliseconds) usleep(milliseconds * 1000);
    return NVML_ERROR_TIMEOUT;
}

/* What an old driver has no symbol for */
#ifndef OLD_DRIVER

#define VERSION_IS(out, wanted) if ((out)->version != (wanted)) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH

NUMBER(CurrentClocksEventReasons, unsigned long long)

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *out) {
    VERSION_IS(out, nvmlMemory_v2);
    LOOK_UP(3, "MemoryInfo");
    out->total = n[0], out->reserved = n[1], out->used = n[2], out->free = n[0] - n[1] - n[2];
    return 0;
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *out) {
    VERSION_IS(out, nvmlTemperature_v1);
    LOOK_UP(1, "Temperature/%d", out->sensorType);
    out->temperature = n[0];
    return 0;
}

nvmlReturn_t nvmlDeviceGetMarginTemperature(nvmlDevice_t device, nvmlMarginTemperature_t *out) {
    VERSION_IS(out, nvmlMarginTemperature_v1);
    LOOK_UP(1, "MarginTemperature");
    out->marginTemperature = n[0];
    return 0;
}

nvmlReturn_t nvmlDeviceGetRepairStatus(nvmlDevice_t device, nvmlRepairStatus_t *out) {
    VERSION_IS(out, nvmlRepairStatus_v1);
    LOOK_UP(2, "RepairStatus");
    out->bChannelRepairPending = n[0], out->bTpcRepairPending = n[1];
    return 0;
}

nvmlReturn_t nvmlDeviceGetSramEccErrorStatus(nvmlDevice_t device, nvmlEccSramErrorStatus_t *out) {
    VERSION_IS(out, nvmlEccSramErrorStatus_v1);
    LOOK_UP(1, "SramEccErrorStatus");
    out->bThresholdExceeded = n[0];
    return 0;
}

/* The header's struct is only the flag. pynvml and DCGM put a version before it, and the stand-in follows them. */
nvmlReturn_t nvmlDeviceGetUnrepairableMemoryFlag_v1(nvmlDevice_t device, nvmlUnrepairableMemoryStatus_v1_t *status) {
    struct { unsigned version, flag; } *out = (void *)status;
    VERSION_IS(out, sizeof *out | 1 << 24);
    LOOK_UP(1, "UnrepairableMemoryFlag");
    out->flag = n[0];
    return 0;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *out) {
    LOOK_UP(5, "GpuFabricInfo");
    if (out->version == nvmlGpuFabricInfo_v2) {
        nvmlGpuFabricInfo_v2_t *older = (void *)out;
        older->state = n[0], older->status = n[1], older->healthMask = n[4];
        fill_domain(device, older->clusterUuid, &older->cliqueId);
        return 0;
    }
    if (n[3] < 3) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    VERSION_IS(out, nvmlGpuFabricInfo_v3);
    out->state = n[0], out->status = n[1], out->healthSummary = n[2], out->healthMask = n[4];
    fill_domain(device, out->clusterUuid, &out->cliqueId);
    return 0;
}

typedef struct { nvmlDevice_t device; double seconds; } sample;

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *out) {
    LOOK_UP(1, "GpmSupport");
    out->isSupportedDevice = n[0];
    return 0;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *out) { *out = calloc(1, sizeof(sample)); return 0; }
nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t taken) { free(taken); return 0; }

static nvmlReturn_t take_sample(nvmlDevice_t device, nvmlGpmSample_t into) {
    *(sample *)into = (sample){device, monotonic_seconds()};
    return 0;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t into) {
    LOOK_UP(1, "GpmSupport");
    return n[0] ? take_sample(device, into) : NVML_ERROR_NOT_SUPPORTED;
}

/* It takes the card's handle, and the id of a GPU instance. The metrics are keys of that instance's first slot. */
nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned instance, nvmlGpmSample_t into) {
    LOOK_UP(1, "GpmSupport");
    if (!n[0]) return NVML_ERROR_NOT_SUPPORTED;
    for (int first = 100 * (number_of(device) + 1), slot = first; slot < first + 8; slot++) {
        unsigned long long id;
        if (scenario_numbers(&id, 1, "%d/GpuInstanceId", slot) || id != instance) continue;
        int refusal = scenario_numbers(&id, 1, "%d/GpmSample", slot);
        return refusal > 0 ? refusal : take_sample(device_numbered(slot), into);
    }
    return NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    sample *older = (void *)request->sample1, *newer = (void *)request->sample2;
    VERSION_IS(request, NVML_GPM_METRICS_GET_VERSION);
    if (older->device != newer->device) return NVML_ERROR_INVALID_ARGUMENT;
    if (!older->seconds || newer->seconds - older->seconds <= 0.1) return NVML_ERROR_INVALID_ARGUMENT;
    for (nvmlGpmMetric_t *metric = request->metrics; metric < request->metrics + request->numMetrics; metric++) {
        char text[VALUE_SIZE] = "0";
        int found = scenario_text(text, sizeof text, "%d/gpm/%u", number_of(newer->device), metric->metricId);
        metric->nvmlReturn = status_of(found);
        metric->value = atof(text);
    }
    return 0;
}

#endif
