# Eight busy H100s: a training pod, a Slurm job that waits for data, two pods that share a card,
# and someone's notebook.
extends: h100-idle
card:
  load: {pattern: training, period: 90, busy: 84}
  memory_used_mib: 19818
  utilization: 100
  memory_utilization: 11
  temperature: 59
  memory_temperature: 54
  power_watts: 631.95
  throttle: [power_cap]
gpus:
  0:
    processes:
      - &trainer {pid: 4100000, memory_mib: 19800, utilization: 100, namespace: research, pod: llm-pretrain-0, container: trainer}
  1:
    processes: [{<<: *trainer, pid: 4100001}]
  2:
    processes: [{<<: *trainer, pid: 4100002}]
  3:
    processes: [{<<: *trainer, pid: 4100003}]
  4:
    load: &starved {pattern: training, period: 11, busy: 7}
    processes:
      - &job {pid: 4100004, memory_mib: 19800, utilization: 100, slurm_job: "48213", user: vision-team}
  5:
    load: *starved
    processes: [{<<: *job, pid: 4100005}]
  6:
    load: {pattern: training, period: 60, busy: 60}
    processes:
      - {pid: 4100006, memory_mib: 14200, utilization: 70, name: vllm, namespace: serving, pod: chat-7d9f8-x2k4q, container: server}
      - {pid: 4100007, memory_mib: 5600, utilization: 30, name: tritonserver, namespace: search, pod: embed-5c6b7-m8w2z, container: server}
  7:
    load: {pattern: burst, period: 15, busy: 3}
    processes:
      - {pid: 4100008, memory_mib: 19800, utilization: 100, user: notebooks}
