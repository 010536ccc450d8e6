"""Kubernetes manifests, alert rules and the dashboard."""
