"""What the tests share: outside programs, a running exporter, scripted GPUs."""
