from exporter.collectors.family import Subject, per_gpu


class ThermalCollector(Subject):
    """Heat and power, and the clocks that they hold down."""

    title = "Temperature, power and clocks"
    families = (
        per_gpu(
            "gpu_temperature_celsius",
            "Temperature at a sensor: core (NVIDIA's GPU, AMD's edge), hotspot or memory. MI300 has no core sensor.",
            lambda gpu: gpu.temperature_celsius,
            by=("sensor",),
        ),
        per_gpu(
            "gpu_temperature_limit_celsius",
            "A sensor's limit: max_operating, slowdown or shutdown (NVML TemperatureThreshold; hwmon crit, emergency).",
            lambda gpu: gpu.temperature_limit_celsius,
            by=("sensor", "limit"),
        ),
        per_gpu(
            "gpu_temperature_margin_celsius",
            "Degrees left before the maximum operating temperature. It falls as the GPU heats (NVIDIA's T.Limit).",
            lambda gpu: gpu.temperature_margin_celsius,
        ),
        per_gpu(
            "gpu_temperature_margin_limit_celsius",
            "The margin at which a limit is reached. Compare it with the margin, never with a temperature (NVIDIA).",
            lambda gpu: gpu.temperature_margin_limit_celsius,
            by=("limit",),
        ),
        per_gpu(
            "gpu_fan_speed_ratio", "The fan speed asked for, against its maximum.", lambda gpu: gpu.fan_speed_ratio
        ),
        per_gpu("gpu_power_watts", "Power drawn (NVML PowerUsage; amdgpu socket power).", lambda gpu: gpu.power_watts),
        per_gpu(
            "gpu_power_limit_watts",
            "The power cap in force (NVML EnforcedPowerLimit; hwmon power1_cap).",
            lambda gpu: gpu.power_limit_watts,
        ),
        per_gpu(
            "gpu_energy_joules_total",
            "Energy used since the driver loaded (NVML TotalEnergyConsumption; amdgpu energy_accumulator).",
            lambda gpu: gpu.energy_joules_total,
        ),
        per_gpu(
            "gpu_clock_hertz",
            "A clock's present speed: graphics, memory, and on NVIDIA sm and video. AMD's graphics is the first die's.",
            lambda gpu: gpu.clock_hertz,
            by=("clock",),
        ),
        per_gpu("gpu_clock_max_hertz", "A clock's top speed (NVIDIA).", lambda gpu: gpu.clock_max_hertz, by=("clock",)),
        per_gpu(
            "gpu_throttle_active",
            "1 if this reason holds the clocks down: now on NVIDIA, at any time since the previous reading on AMD. "
            "idle and power_cap are ordinary.",
            lambda gpu: gpu.throttle_active,
            by=("reason",),
        ),
        per_gpu(
            "gpu_throttle_seconds_total",
            "Time for which this reason has held the clocks down. NVIDIA's driver counts it. On AMD the exporter adds "
            "it up from the residency ticks, from its second reading on.",
            lambda gpu: gpu.throttle_seconds_total,
            by=("reason",),
        ),
        per_gpu(
            "gpu_throttle_ticks_total",
            "Firmware ticks in which this reason held the clocks down (amdgpu residency_acc).",
            lambda gpu: gpu.throttle_ticks_total,
            by=("reason",),
        ),
        per_gpu(
            "gpu_firmware_ticks_total",
            "All firmware ticks, to divide the throttled ones by (amdgpu accumulation_counter).",
            lambda gpu: gpu.firmware_ticks_total,
        ),
    )
