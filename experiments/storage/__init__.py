"""What tandemrl keeps on disk: run folders, study folders, metrics and model files."""
