"""Many scrapes of a real exporter on loopback, while simulated faults come and go."""
