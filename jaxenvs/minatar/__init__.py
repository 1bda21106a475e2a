"""The five MinAtar games.

Young and Tian, "MinAtar: an Atari-inspired testbed for thorough and reproducible reinforcement learning experiments",
2019.
"""
