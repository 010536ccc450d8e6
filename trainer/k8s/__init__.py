"""Kubernetes manifests, monitoring, and the process that a training pod runs."""
