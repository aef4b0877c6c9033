# A cluster without GPUs, such as kind or minikube: every Linux node pretends to have eight H100s.
#
# Tested: on a real one-node cluster. Not tested: kind, minikube. There is no driver to upgrade.

demo: true
