"""One file per algorithm, with the replay memory and networks that they share."""
