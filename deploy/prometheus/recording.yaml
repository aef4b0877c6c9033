# Recording rules for gpu-node-exporter. docs/alerts.md says what each one holds.
#
# A rule reads only rules above it in its own group, so that it sees this evaluation's results.
groups:
  - name: gpu-node-exporter.fleet
    rules:
      - record: job:gpu_up:count
        expr: count by (job) (gpu_up)
      - record: job:gpu_up:sum
        expr: sum by (job) (gpu_up)
      # Busy and observed time stay apart, so that their ratio is right over any set of jobs.
      - record: job:gpu_busy_seconds:rate5m
        expr: sum by (job) (rate(gpu_busy_seconds_total[5m]))
      - record: job:gpu_observed_seconds:rate5m
        expr: sum by (job) (rate(gpu_observed_seconds_total[5m]))
      - record: instance:gpu_idle:count
        expr: |
          sum by (job, instance, node) (
            rate(gpu_busy_seconds_total[5m]) / (rate(gpu_observed_seconds_total[5m]) > 0)
              < bool 0.01 # threshold: gpuIdleRatio
          )
      - record: job:gpu_idle:count
        expr: sum by (job) (instance:gpu_idle:count)
      - record: job:gpu_sm_active_ratio:avg
        expr: avg by (job) (gpu_sm_active_ratio)
      - record: job:gpu_tensor_active_ratio:avg
        expr: avg by (job) (gpu_tensor_active_ratio)
      - record: job:gpu_memory_used_bytes:sum
        expr: sum by (job) (gpu_memory_used_bytes)
      - record: job:gpu_memory_total_bytes:sum
        expr: sum by (job) (gpu_memory_total_bytes)
      - record: job:gpu_power_watts:sum
        expr: sum by (job) (gpu_power_watts)
      - record: job:gpu_power_limit_watts:sum
        expr: sum by (job) (gpu_power_limit_watts)
      - record: job:gpu_temperature_celsius:max
        expr: max by (job) (gpu_temperature_celsius)
      - record: job:gpu_temperature_margin_celsius:min
        expr: min by (job) (gpu_temperature_margin_celsius)
      - record: job_reason:gpu_throttle_active:sum
        expr: |
          sum by (job, reason) (
            gpu_throttle_active{reason=~"power_cap|sw_thermal|hw_thermal|power_brake"}
          )
      # Each of these reads a series for every GPU to find a few: too slow for a dashboard.
      - record: gpu:gpu_problem:info
        expr: |
          group by (job, instance, node, gpu, problem) (
            label_replace(gpu_ecc_errors_total{type="uncorrected"} > 0,
              "problem", "uncorrectable ECC errors", "", "")
            or label_replace(gpu_row_remap_failed == 1, "problem", "row remap failed", "", "")
            or label_replace(gpu_row_remap_pending == 1 or gpu_retired_pages_pending == 1,
              "problem", "memory repair pending", "", "")
            or label_replace(gpu_fabric_healthy == 0, "problem", "fabric unhealthy", "", "")
          )

  # A slice is what can be handed out: a whole GPU, or a MIG instance (gpu_instance is set).
  # Series that end in `gpus` count whole cards, so they add up across MIG and time-slicing.
  - name: gpu-node-exporter.workloads
    rules:
      # A MIG instance counts for its share of the card's memory.
      - record: slice:gpu_size:gpus
        expr: |
          group by (job, instance, node, gpu) (gpu_up)
          or max by (job, instance, node, gpu, gpu_instance) (gpu_mig_memory_total_bytes)
            / on (job, instance, gpu) group_left () gpu_memory_total_bytes

      # Before Hopper, MIG instances report no activity, but an empty one is surely idle.
      - record: slice:gpu_busy:ratio_rate5m
        expr: |
          max by (job, instance, node, gpu) (
            rate(gpu_busy_seconds_total[5m]) / (rate(gpu_observed_seconds_total[5m]) > 0)
          )
          or max by (job, instance, node, gpu, gpu_instance) (
            avg_over_time(gpu_mig_sm_active_ratio[5m])
          )
          or 0 * max by (job, instance, node, gpu, gpu_instance) (
            gpu_mig_memory_used_bytes / gpu_mig_memory_total_bytes < 0.01
            unless on (job, instance, gpu, gpu_instance) gpu_workload_memory_used_bytes
          )

      - record: workload:gpu_busy:ratio_rate5m
        expr: |
          sum by (job, instance, node, gpu, gpu_instance, namespace, pod, slurm_job, user) (
            rate(gpu_workload_busy_seconds_total[5m])
          )

      # Slurm doesn't tell us what it allocated, so a job counts from its first GPU process.
      # Some drivers give a process's utilization and not its memory.
      - record: workload:gpu_allocated:info
        expr: |
          group by (job, instance, node, gpu, gpu_instance, namespace, pod) (gpu_allocation_info)
          or group by (job, instance, node, gpu, gpu_instance, slurm_job, user) (
            gpu_workload_memory_used_bytes{slurm_job!=""}
            or gpu_workload_utilization_ratio{slurm_job!=""}
          )

      # Who pays for a slice: those it was allocated to, or else whoever has a process on it.
      - record: workload:gpu_held:info
        expr: |
          workload:gpu_allocated:info
          or on (job, instance, gpu, gpu_instance)
            group by (job, instance, node, gpu, gpu_instance, namespace, pod, slurm_job, user) (
              gpu_workload_memory_used_bytes or gpu_workload_utilization_ratio
            )

      # Those who share a slice hold equal parts of it.
      - record: workload:gpu_held:gpus
        expr: |
          workload:gpu_held:info * on (job, instance, gpu, gpu_instance) group_left () (
            slice:gpu_size:gpus / on (job, instance, gpu, gpu_instance)
              count by (job, instance, gpu, gpu_instance) (workload:gpu_held:info)
          )

      - record: workload:gpu_working:ratio_rate5m
        expr: |
          workload:gpu_busy:ratio_rate5m >= 0.01 # threshold: gpuIdleRatio

      # Idle takes evidence: the slice is idle, or its work is that of its other holders. Work by
      # anyone else (an MPS server, an unidentified process) may be done for this holder.
      - record: workload:gpu_allocated_idle:gpus
        expr: |
          workload:gpu_held:gpus and workload:gpu_allocated:info
          and on (job, instance, gpu, gpu_instance) (
            slice:gpu_busy:ratio_rate5m < 0.01 # threshold: gpuIdleRatio
            or workload:gpu_working:ratio_rate5m
          )
          unless workload:gpu_working:ratio_rate5m
          unless on (job, instance, gpu, gpu_instance) (
            workload:gpu_working:ratio_rate5m unless workload:gpu_allocated:info
          )

      # A user's own process is always outside. A pod or an unidentified process can be judged
      # only where the kubelet answers, and the latter only on a slice that nobody was given.
      - record: workload:gpu_unscheduled_memory_used_bytes:sum
        expr: |
          sum by (job, instance, node, gpu, gpu_instance, namespace, pod, user) (
            gpu_workload_memory_used_bytes{slurm_job="", user!=""}
            or (
              gpu_workload_memory_used_bytes{slurm_job="", pod!=""}
                unless on (job, instance, gpu, gpu_instance, namespace, pod) gpu_allocation_info
              or gpu_workload_memory_used_bytes{slurm_job="", pod=""}
                unless on (job, instance, gpu, gpu_instance) gpu_allocation_info
            ) and on (job, instance) gpu_exporter_collector_success{collector="allocations"} == 1
          )

      # An account is a namespace, a Slurm job with its user, or a user. Summed over time, these
      # give GPU-hours and watt-hours.
      - record: account:gpu_held:gpus
        expr: sum by (job, namespace, slurm_job, user) (workload:gpu_held:gpus)
      - record: account:gpu_allocated_idle:gpus
        expr: sum by (job, namespace, slurm_job, user) (workload:gpu_allocated_idle:gpus)
      - record: account:gpu_busy:gpus
        expr: |
          sum by (job, namespace, slurm_job, user) (
            workload:gpu_busy:ratio_rate5m
              * on (job, instance, gpu, gpu_instance) group_left () slice:gpu_size:gpus
          )
      - record: account:gpu_energy_joules:rate5m
        expr: |
          sum by (job, namespace, slurm_job, user) (rate(gpu_workload_energy_joules_total[5m]))
