"""Who uses each GPU, as measured, and who was given it, as the kubelet says."""
