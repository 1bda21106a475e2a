"""Copying run folders and studies to MLflow. A training process imports only `sidecar` and `store`."""
