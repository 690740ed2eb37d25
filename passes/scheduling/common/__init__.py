"""What the GPU and CPU schedules share."""
