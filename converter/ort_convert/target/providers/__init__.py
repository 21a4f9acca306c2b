"""What an execution provider would take of a model, estimated without a device."""
