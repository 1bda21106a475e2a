"""The throughput benchmark behind `tandemrl bench`."""
