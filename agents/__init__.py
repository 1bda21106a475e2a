"""The agents, one file each, and the networks, replay memory and schedules that they share."""
