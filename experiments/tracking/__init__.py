"""Mirrors run folders and studies into MLflow. A training process imports only `sidecar` and `store`."""
