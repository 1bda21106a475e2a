"""The five games of Young and Tian, "MinAtar: an Atari-inspired testbed for thorough and reproducible reinforcement
learning experiments", 2019."""
