"""Arm's Ethos-U NPUs, through the Vela compiler."""
