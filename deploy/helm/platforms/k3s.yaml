# k3s, with the driver and the NVIDIA Container Toolkit installed on the host. k3s finds the toolkit
# when it starts, and offers it as this runtime class. It labels no GPU node, so run Node Feature
# Discovery, or: kubectl label node NAME nvidia.com/gpu.present=true
#
# Tested: the Kubernetes API server accepts the result, and on a real kubelet the release file stops
# the NVML worker. Not tested: k3s, its runtime, any GPU.
#
# Driver upgrades: create /run/gpu-node-exporter/release on the node, upgrade, remove the file, and
# delete the node's exporter pod, which still has the old NVML library mounted. A reboot does it all.

runtimeClassName: nvidia
