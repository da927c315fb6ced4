"""`atoll demo`: several peers on this machine train a small transformer with DiLoCo."""
