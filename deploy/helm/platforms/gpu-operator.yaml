# NVIDIA GPU Operator, without its NRI plugin.
#
# Tested: the Kubernetes API server accepts the result, and on a real kubelet the pod leaves and
# returns as the label below changes. Not tested: the Operator itself, its runtime, any GPU.

runtimeClassName: nvidia

# Driver upgrades and MIG changes: Operator 26.7 and later changes this label, waits for the pods
# that select it to leave, and then restores it. It looks at nodeSelector only, not at affinity.
#
# Earlier Operators don't set it, so no pod would start. There, set it to null and select
# nvidia.com/gpu.deploy.dcgm-exporter: "true", which they pause too, but without waiting for our pod.
nodeSelector:
  nvidia.com/gpu.deploy.client: "true"
