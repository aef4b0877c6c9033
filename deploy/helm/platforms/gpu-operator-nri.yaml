# NVIDIA GPU Operator with its NRI plugin (cdi.nriPluginEnabled), which removes the `nvidia` runtime
# class. Install in the Operator's namespace, or in one that the toolkit's
# NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES lists: the plugin serves no other.
#
# Tested: the Kubernetes API server accepts the result. Not tested: the Operator, NRI, any GPU.

podAnnotations:
  nvidia.cdi.k8s.io/container.exporter: management.nvidia.com/gpu=all

# Driver upgrades and MIG changes: the Operator takes the pod off the node through this label.
# gpu-operator.yaml says what to select before Operator 26.7.
nodeSelector:
  nvidia.com/gpu.deploy.client: "true"
