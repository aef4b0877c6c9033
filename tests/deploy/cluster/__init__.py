"""Tests on a real image, kubelet and systemd. A package, so that its fixtures end with it."""
