- name: An uncorrectable error drains the GPU until a reset clears the count
  timeline:
    - set: {gpu: 1, ecc_errors_total.sram.uncorrected: 2}
    - read: 2
    - expect: {verdict: reset, findings: {ecc_uncorrectable: 1}, reason: "(serial SERIAL2): uncorrectable errors since the driver loaded: 2 in sram, since 20"}
    - wait: 7d
    - expect: {verdict: reset, findings: {ecc_uncorrectable: 1}}
    - reset_command: 1
    - read: 3
    - expect: healthy

- name: Corrected errors are watched, and at a high rate they drain. Going idle ends neither
  timeline:
    - rise: {gpu: 0, ecc_errors_total.dram.corrected: 2}
    - wait: 10m
    - expect: {verdict: watch, findings: {ecc_corrected_rising: 0}, reason: corrected errors in dram}
    - rise: {gpu: 0, ecc_errors_total.dram.corrected: 5000}
    - wait: 2m
    - rise: {gpu: 0, ecc_errors_total.dram.corrected: 0}
    - wait: 5h
    - expect: {verdict: drain, findings: {ecc_corrected_storm: 0, ecc_corrected_rising: 0}}
    - wait: 2d
    - expect: {verdict: drain, findings: {ecc_corrected_storm: 0}}
    - set: {gpu: 0, utilization_ratio.compute: 1}
    - wait: 11m
    - expect: {verdict: healthy, ended: {ecc_corrected_storm: quiet time}}

- name: A spike in a counter is no storm
  timeline:
    - set: {gpu: 0, ecc_errors_total.dram.corrected: 500000}
    - read
    - set: {gpu: 0, ecc_errors_total.dram.corrected: 0}
    - read: 8
    - expect: healthy

- name: A pending repair waits for a reset, and one that is done is no finding
  timeline:
    - set: {gpu: 2, repair_pending.row_remap: true, remapped_rows.uncorrected: 1}
    - read: 2
    - expect: {verdict: reset, findings: {repair_pending: 2}, reason: row_remap}
    - reboot
    - expect: {verdict: reset, findings: {repair_pending: 2}}
    - set: {gpu: 2, repair_pending.row_remap: false}
    - read: 2
    - expect: healthy

- name: A failed repair needs another card. One odd reading is no finding, and a value that is not read ends none
  timeline:
    - set: {gpu: 0, row_remap_failed: true}
    - read
    - set: {gpu: 0, row_remap_failed: false}
    - read
    - expect: healthy
    - set: {gpu: 0, row_remap_failed: true}
    - read: 2
    - expect: {verdict: replace, findings: {repair_failed: 0}, reason: could not be remapped}
    - set: {gpu: 0, row_remap_failed: null, gaps.remapped_rows: {reason: error}}
    - wait: 1h
    - expect: {verdict: replace, findings: {repair_failed: 0}}
    - stop
    - swap: 0
    - set: {gpu: 0, row_remap_failed: false, gaps.remapped_rows: null}
    - reboot
    - start
    - expect: healthy

- name: ECC that is about to go off is watched
  timeline:
    - set: {gpu: 3, ecc_enabled.pending: false}
    - read: 2
    - expect: {verdict: watch, findings: {ecc_disabled: 3}, reason: after the next reset}
    - set: {gpu: 3, ecc_enabled.pending: true}
    - read: 2
    - expect: healthy

- name: AMD pages that cannot be retired
  node: {model: mi300x}
  timeline:
    - set: {gpu: 3, bad_pages.retired: 5}
    - read: 2
    - expect: healthy
    - set: {gpu: 3, bad_pages.failed: 1}
    - read: 2
    - expect: {verdict: replace, findings: {repair_failed: 3}, reason: 1 bad pages could not be retired}

- name: On AMD a reset leaves the count, so the advice is to reboot or reload the driver
  node: {model: mi300x}
  timeline:
    - set: {gpu: 0, ecc_errors_total.umc.uncorrected: 1}
    - read: 2
    - reset_command: all
    - wait: 1h
    - expect: {verdict: reboot, findings: {ecc_uncorrectable: 0}}
    - pause: 10m
    - unbind: all
    - read
    - bind: all
    - resume
    - read: 2
    - expect: healthy

- name: An ack of AMD's count outlasts a reset
  node: {model: mi300x}
  timeline:
    - set: {gpu: 0, ecc_errors_total.xgmi_wafl.uncorrected: 1}
    - read: 2
    - ack
    - reset_command: all
    - read: 4
    - expect: healthy

- name: A pending page and a deferred error on AMD are only watched
  node: {model: mi300x, running: false}
  timeline:
    - set: {gpu: all, ecc_errors_total.umc.deferred: 0}
    - start
    - set: {gpu: 0, bad_pages.pending: 1}
    - set: {gpu: 1, ecc_errors_total.umc.deferred: 1}
    - read: 2
    - expect: {verdict: watch, findings: {repair_pending: 0, ecc_deferred: 1}}
    - set: {gpu: 0, bad_pages.pending: 0}
    - wait: 7h
    - expect: healthy

- name: A count that reads zero for a while and then returns has not grown
  node: {model: mi300x, running: false}
  timeline:
    - set: {gpu: all, ecc_errors_total.umc.corrected: 500000}
    - start
    - set: {gpu: 0, ecc_errors_total.umc.corrected: 0}
    - fail: {gpu: 1, reason: error}
    - read
    - answer: 1
    - set: {gpu: 1, ecc_errors_total.umc.corrected: 0}
    - read: 8
    - set: {gpu: all, ecc_errors_total.umc.corrected: 500000}
    - read: 4
    - expect: healthy

- name: An uncorrectable count that dips after a failed reading ends nothing
  timeline:
    - set: {gpu: 0, ecc_errors_total.dram.uncorrected: 3}
    - read: 2
    - fail: {gpu: 0, reason: error}
    - read
    - answer: 0
    - set: {gpu: 0, ecc_errors_total.dram.uncorrected: 0}
    - read: 4
    - expect: {verdict: reset, findings: {ecc_uncorrectable: 0}}

- name: NVIDIA's own RMA thresholds
  timeline:
    - set: {gpu: 0, sram_threshold_exceeded: true}
    - set: {gpu: 1, memory_unrepairable: true}
    - set: {gpu: 2, inforom_corrupt: true}
    - read: 2
    - expect: {verdict: replace, findings: {repair_failed: [0, 1], inforom_corrupt: 2}}
    - set: {gpu: 0, sram_threshold_exceeded: null}
    - set: {gpu: 2, inforom_corrupt: false}
    - wait: 1h
    - expect: {verdict: replace, findings: {repair_failed: [0, 1]}}

- name: Memory in use with no process is watched, where processes can be seen and the memory is the GPU's own
  timeline:
    - set: {gpu: all, memory.used_bytes: 62914560000}
    - set: {gpu: 1, lists_every_process: false}
    - set: {gpu: 2, identity.model: NVIDIA GH200 480GB}
    - set: {gpu: 3, processes: [{pid: 7, memory_bytes: 62914560000}]}
    - wait: 4m
    - expect: healthy
    - wait: 2m
    - expect: {verdict: watch, findings: {memory_leaked: 0}, reason: 60000 MiB}
    - set: {gpu: 0, memory.used_bytes: 0}
    - read: 2
    - expect: healthy

- name: A GPU whose error counts cannot be read is not healthy, unless it has none or the site does not ask
  timeline:
    - set: {gpu: 0, gaps.ecc: {reason: error, detail: NVML gave 999}}
    - read
    - expect: {verdict: unknown, reason: "cannot be checked for ecc_uncorrectable: NVML gave 999"}
    - config: {health: {actions: {ecc_uncorrectable: none}}}
    - read
    - expect: healthy
    - config: {}
    - set: {gpu: 0, gaps.ecc: {reason: unsupported}}
    - read
    - expect: healthy
