"""What the stages run on: queues, worker processes and the device. Nothing here knows a job or a sample."""
