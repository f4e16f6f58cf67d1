"""What `theory` and `decision` share: functions on a grid of parameters, and risks under the normal law."""
