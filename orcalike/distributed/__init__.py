"""What the driver and the workers share: messages, the coordinator and the communicator."""
