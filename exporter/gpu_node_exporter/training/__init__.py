"""What runs inside a training job, and the collector that serves its step times."""
